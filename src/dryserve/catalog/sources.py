"""Finding a model's configuration: a folder, the built-in table, the local Hugging Face cache, then the hub."""

import os
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.catalog.tables import canonical, read_table
from dryserve.errors import InputError, did_you_mean
from dryserve.files import read_bytes

_CONFIG = "config.json"
_QUANT_CONFIG = "hf_quant_config.json"
_MOST_MIB = 64  # the largest real ones list every expert's modules, in a few megabytes
_ONLY_TEXT = "dryserve simulates only models that generate text token by token."
_OTHER_KINDS = {"model_index.json": "a diffusion", "modules.json": "an embedding"}
_OWN_FILE = "Use the checkpoint's own file."
_USE_A_FOLDER = "give the path of a folder that holds its config.json"


class _Entry(Struct):
    names: list[str]
    config: dict[str, Any]
    like: str | None = None  # the entry that gives the keys that this one leaves out


@cache
def _entries() -> dict[str, _Entry]:
    return {name: entry for entry in read_table(__file__, "models.json", list[_Entry]) for name in entry.names}


@cache
def _full_names() -> dict[str, str]:
    """Of the built-in models, by their canonical names with and without the owner."""
    return {short: name for name in _entries() for short in (name.lower(), name.lower().partition("/")[2])}


def built_in_models() -> list[str]:
    return list(_entries())


def find_config(model: str, revision: str | None = None, download: bool = True) -> tuple[str, dict[str, Any]]:
    """The name to show, and the config, with `hf_quant_config.json` as its `quantization_config` if it has none."""
    if model.lower().endswith(".gguf") or "-gguf" in os.path.basename(model).lower():
        raise InputError(f"{model} is a GGUF model, which dryserve cannot describe. Name the original checkpoint.")
    if os.path.isabs(model) or model.startswith((".", "~")) or model.count("/") > 1:
        return model, _read_folder(model)
    wanted = canonical(model)
    if {"embedding", "embeddings", "embed", "reranker"} & set(wanted.rpartition("/")[2].split("-")):
        raise InputError(f"{model} is an embedding or ranking model. {_ONLY_TEXT}")  # its config may not say so
    if name := _full_names().get(wanted):
        return name, _built_in_config(name)
    if "/" not in model:
        raise InputError(
            f"The model {model} is neither a folder nor built in.{_nearest(model)} "
            f"Give its Hugging Face id (owner/name), or {_USE_A_FOLDER}."
        )
    if config := _cached_config(model, revision or "main"):
        return model, config
    if not download:
        raise InputError(f"The model {model} is not in the local Hugging Face cache.")
    return model, _download(model, revision)


def _built_in_config(name: str) -> dict[str, Any]:
    entry = _entries()[name]
    return (_built_in_config(entry.like) if entry.like else {}) | entry.config


def _nearest(model: str) -> str:
    return did_you_mean(model, (name if "/" in model else name.partition("/")[2] for name in _entries()))


def _read_folder(folder: str) -> dict[str, Any]:
    for file, kind in _OTHER_KINDS.items():
        if os.path.isfile(os.path.join(folder, file)):
            raise InputError(f"{folder} is {kind} model: it has a {file}. {_ONLY_TEXT}")
    if not os.path.isfile(os.path.join(folder, _CONFIG)):
        raise InputError(f"The model {folder} is not a folder with a {_CONFIG} on this machine. {_stand_in(folder)}")
    config = _read_json(os.path.join(folder, _CONFIG))
    if not config.get("quantization_config") and os.path.isfile(path := os.path.join(folder, _QUANT_CONFIG)):
        config["quantization_config"] = _read_json(path)
    return config


def _stand_in(folder: str) -> str:
    """A command from a server names the folder there, and mostly after the model."""
    parts = (canonical(part).rpartition("--")[2] for part in reversed(folder.split("/")))
    if name := next(filter(None, map(_full_names().get, parts)), None):
        return f"If it holds {name}, write that in its place."
    return f"Copy its {_CONFIG} into a folder here and name that, or write its Hugging Face id."


def _read_json(path: str) -> dict[str, Any]:
    import json  # unlike msgspec it reads BOMs, UTF-16 and the Infinity that Transformers writes

    data = read_bytes(path, _MOST_MIB, "a model's config", _OWN_FILE)
    try:
        return msgspec.convert(json.loads(data), dict[str, Any])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is not a JSON object: {error}. {_OWN_FILE}") from None


def _cache_folder() -> str:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expanduser(os.path.expandvars(hub))


def _cached_config(model: str, revision: str) -> dict[str, Any] | None:
    """Follows the cache's documented layout, since importing huggingface_hub takes longer than most simulations."""
    repository = os.path.join(_cache_folder(), "models--" + model.replace("/", "--"))
    if os.path.isfile(reference := os.path.join(repository, "refs", revision)):
        with open(reference, errors="replace") as file:
            revision = file.read(256).strip()
    snapshot = os.path.join(repository, "snapshots", revision)
    if not os.path.isfile(os.path.join(snapshot, _CONFIG)):
        return None
    config = _read_folder(snapshot)
    # Loading a tokenizer caches config.json alone, and a ModelOpt checkpoint would then pass for 16 bits.
    incomplete = model.upper().endswith(("FP8", "FP4")) and "quantization_config" not in config
    return None if incomplete else config


def _is_404(error: BaseException | None) -> bool:
    """A mirror's 404 lacks the hub's own error code, so the library raises it as the cause of a local miss."""
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _download(model: str, revision: str | None) -> dict[str, Any]:
    import huggingface_hub
    from huggingface_hub import errors

    def fetch(file: str) -> str:
        return str(huggingface_hub.hf_hub_download(model, file, revision=revision, cache_dir=_cache_folder()))

    # The library's messages are left out: they can quote the request, with its token.
    try:
        try:
            fetch(_QUANT_CONFIG)  # first: were config.json cached without it, later runs would take it for absent
        except errors.EntryNotFoundError as error:
            if not (isinstance(error, errors.RemoteEntryNotFoundError) or _is_404(error.__cause__)):
                raise
        folder = os.path.dirname(fetch(_CONFIG))
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated. Accept its licence on its Hugging Face page and run `hf auth login` "
            f"(or set HF_TOKEN), or {_USE_A_FOLDER}."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The model {model} is not a folder, not built in and not on Hugging Face.{_nearest(model)} "
            f"If it is private, run `hf auth login` (or set HF_TOKEN), or {_USE_A_FOLDER}."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{model} has no revision {revision}. Correct --revision or leave it out.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{model} has no {_CONFIG}. Name a checkpoint in the Transformers format.") from None
    except Exception as error:  # the HTTP library under huggingface_hub has errors of its own
        raise InputError(
            f"The model {model} is not a folder, not built in and not in the local Hugging Face cache, and the hub "
            f"could not be reached ({type(error).__name__}).{_nearest(model)} "
            f"Check the network and HF_HUB_OFFLINE, or {_USE_A_FOLDER}."
        ) from None
    return _read_folder(folder)
