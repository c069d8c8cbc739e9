"""The drafter's shape: from its own config where that can be had, and else from the model that it drafts for."""

import os
from typing import Any

from msgspec import Struct, structs

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.model import DenseMlp, GroupedAttention, LayerGroup, Model
from dryserve.catalog.precision import resolve_kv_dtype
from dryserve.catalog.sources import find_config
from dryserve.cost.drafter import Drafter
from dryserve.deployment.replica import Replica
from dryserve.errors import InputError

_EAGLE3_VOCAB = 32_000
_HEAD_DIM = 128
_LAYERS_FOR_ONE = 8  # of the target, for each layer of a draft model whose config is unknown
_SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_REMEDY = "Name a folder with its config.json to be exact."


class DraftSource(Struct, frozen=True):
    """What the command says of it."""

    name: str | None
    revision: str | None
    quantization: str | None
    kv_dtype: str | None
    unsplit: bool = False
    eager: bool = False


def find_drafter(method: str, source: DraftSource, replica: Replica) -> Drafter | None:
    if method == "ngram":
        return None
    target = replica.model
    if method == "mtp":
        drafter = Drafter(_of_layers(target, _last_keyed(target), 1), fused_states=2)
    elif method == "draft-model":
        model = _draft_model(source, replica)
        drafter = Drafter(model, tables=1 if model.tied_embeddings else 2)
    elif method == "eagle":
        drafter = Drafter(_head(source, replica, target.vocab), fused_states=2)
    else:
        drafter = Drafter(_head(source, replica, min(target.vocab, _EAGLE3_VOCAB)), fused_states=3, tables=1)
    model = structs.replace(drafter.model, kv_dtype=resolve_kv_dtype(source.kv_dtype or "auto", target.kv_dtype))
    return structs.replace(drafter, model=model, unsplit=source.unsplit, eager=source.eager)


def _draft_model(source: DraftSource, replica: Replica) -> Model:
    target = replica.model
    if (config := _config(source, download=True)) is None:
        layers = max(1, len(target.order) // _LAYERS_FOR_ONE)
        replica.note(f"{_unknown(source)} {layers} of {target.name}'s layers. {_REMEDY}")
        return _of_layers(target, _last_keyed(target), layers)
    model = describe_model(str(source.name), config, source.quantization)
    if model.vocab != target.vocab and replica.command.engine == "vllm":
        raise InputError(
            f"vLLM would not start: the draft model {model.name} has a vocabulary of {model.vocab:,} tokens, and "
            f"{target.name} one of {target.vocab:,}. Choose a draft model with the same."
        )
    return structs.replace(model, vision=None)


def _head(source: DraftSource, replica: Replica, vocab: int) -> Model:
    """EAGLE's heads are layers of Llama, whatever model they draft for."""
    target = replica.model
    config = _config(source, download=False) or {}
    layer = config.get("transformer_layer_config") or config  # the Speculators library nests it
    if isinstance(layer, dict) and layer.get("hidden_size"):
        keys = {key: layer[key] for key in _SHAPE_KEYS if key in layer} | {
            "model_type": "llama",
            "num_hidden_layers": layer.get("num_hidden_layers", 1),
            "vocab_size": config.get("draft_vocab_size") or target.vocab,
            "max_position_embeddings": target.max_length,
        }
        return describe_model(str(source.name), keys, source.quantization)
    replica.note(f"{_unknown(source)} one dense layer as wide as {target.name}'s. {_REMEDY}")
    last = _last_keyed(target)
    attention = last.attention
    if not isinstance(attention, GroupedAttention):
        heads = max(1, target.hidden // _HEAD_DIM)
        attention = GroupedAttention(heads, heads, _HEAD_DIM)
    attention = structs.replace(attention, window=0, output_gate=False)
    mlp = last.mlp if isinstance(last.mlp, DenseMlp) else DenseMlp(3 * target.hidden)
    group = LayerGroup(1, attention, mlp, {"qkv": target.dtype, "out": target.dtype, "mlp": target.dtype})
    return structs.replace(_of_layers(target, group, 1), vocab=vocab)


def _unknown(source: DraftSource) -> str:
    return f"The config of the drafter {source.name} is not at hand, so it is simulated as"


def _config(source: DraftSource, download: bool) -> dict[str, Any] | None:
    name = str(source.name)
    try:
        return find_config(name, source.revision, download)[1]
    except InputError:
        if os.path.isfile(os.path.join(name, "config.json")):
            raise
        return None


def _last_keyed(model: Model) -> LayerGroup:
    """The last layer that attends to keys, with the last MLP, which some models keep in a layer of its own."""
    layers = [model.groups[place] for place in reversed(model.order)]
    keyed = min((group for group in layers if group.attention.cached_values(1)), key=lambda group: group.slides)
    fed = next((group for group in layers if group.mlp.active_width()), keyed)
    return LayerGroup(1, keyed.attention, fed.mlp, fed.precisions | keyed.precisions)


def _of_layers(model: Model, group: LayerGroup, count: int) -> Model:
    return structs.replace(model, groups=[structs.replace(group, count=count)], order=(0,) * count, vision=None)
