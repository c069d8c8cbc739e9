"""What attention and scans take on one rank, for each key, pair of query and key, and prompt token."""

from dryserve.catalog.model import GroupedAttention, Indexer, LatentAttention, LayerGroup, StateMixer
from dryserve.cost.kernels import Kernels
from dryserve.cost.physical import AttentionRates
from dryserve.cost.setup import Setup
from dryserve.units import SECOND

_L2_SPEED = 2  # against memory; neighbouring queries of sparse attention pick many of the same keys
_SCORE_BYTES = 8  # an indexer's 32-bit score is written, then read


def kv_heads(group: LayerGroup, tp: int) -> int:
    kind = group.attention
    if isinstance(kind, GroupedAttention):
        return max(1, kind.kv_heads // tp)
    return int(isinstance(kind, LatentAttention))


def attention_rates(setup: Setup, kernels: Kernels, windowed: bool, tokens: int = 1) -> AttentionRates:
    """`tokens` are those of a decode, which read its keys together."""
    rates = _Rates(setup, kernels, tokens)
    for group in setup.model.groups:
        kind = group.attention
        if group.indexer and not windowed:
            rates.add_indexer(group.count, group.indexer)
        if isinstance(kind, StateMixer) and not windowed:
            rates.add_scan(group.count, kind)
        if bool(kind.window) == windowed and kind.cached_values(setup.execution.attention_tp):
            rates.add_attention(group)
    decode, prefill = setup.scales.decode_attention * SECOND, setup.scales.prefill_attention * SECOND
    return AttentionRates(
        round(rates.decode_key * decode),
        round(rates.serial_key * decode),
        round(rates.mixed_key * decode),
        round(rates.prefill_key * prefill),
        round(rates.prefill_pair * prefill),
        round(rates.prefill_token * prefill),
    )


class _Rates:
    """Those of `AttentionRates`, in seconds."""

    def __init__(self, setup: Setup, kernels: Kernels, tokens: int) -> None:
        self._kernels = kernels
        self._tp = setup.execution.attention_tp
        self._kv_bits = setup.model.kv_dtype.bits
        self._tokens = tokens
        self.decode_key = self.serial_key = self.mixed_key = 0.0
        self.prefill_key = self.prefill_pair = self.prefill_token = 0.0

    def add_indexer(self, layers: int, indexer: Indexer) -> None:
        """It multiplies in 8 bits."""
        kernels = self._kernels
        pair = indexer.pair_flops() / (2 * kernels.attention_flops) + kernels.elementwise(_SCORE_BYTES)
        scoring = layers * kernels.overlap(indexer.key_bytes() / kernels.kv_bandwidth, pair * self._tokens)
        self.decode_key += scoring
        self.mixed_key += scoring
        self.prefill_pair += layers * pair

    def add_scan(self, layers: int, kind: StateMixer) -> None:
        """The convolution, the scan and the gated norm each read and write a token's channels."""
        kernels = self._kernels
        arithmetic = kind.token_flops(self._tp, decoding=False) / (kernels.attention_flops * kernels.kinds.scan)
        traffic = kernels.elementwise(6 * kind.conv_channels(self._tp) * kernels.value_bytes)
        self.prefill_token += layers * (arithmetic + traffic)

    def add_attention(self, group: LayerGroup) -> None:
        kernels, kind, layers = self._kernels, group.attention, group.count
        read = kind.cached_values(self._tp) * self._kv_bits / 8 / kernels.kv_bandwidth
        reads = read * (1 + (self._tokens - 1) / _L2_SPEED) if group.indexer else read
        self.decode_key += layers * self._decode(group, reads, self._tokens)
        self.mixed_key += layers * self._decode(group, reads, self._tokens, mixed=True)
        unsplit = kernels.age.latent_serial if isinstance(kind, LatentAttention) else 1
        self.serial_key += layers * kernels.kinds.serial_ns * 1e-9 * unsplit
        self.prefill_key += layers * (read + kind.context_flops(self._tp) / kernels.attention_flops)
        if group.indexer:  # each query has keys of its own, so a prefill is a batch of decodes
            self.prefill_pair += layers * self._decode(group, read / _L2_SPEED, tokens=1)
        else:
            pair = kernels.prefill_flops(kind, self._tp) / kernels.attention_flops
            self.prefill_pair += layers * pair
            self.prefill_token += layers * pair * kernels.reach.ramp_keys

    def _decode(self, group: LayerGroup, read: float, tokens: int, mixed: bool = False) -> float:
        """For one key, which takes `read` to fetch."""
        kernels, kind = self._kernels, group.attention
        queries = kind.heads / self._tp / kv_heads(group, self._tp)
        narrow = self._kv_bits < 16 and isinstance(kind, GroupedAttention)
        rows = max(queries * tokens, kernels.reach.narrow_rows if narrow else kernels.reach.query_rows)
        if mixed and isinstance(kind, GroupedAttention):
            rows = max(rows, kernels.reach.mixed_rows)
            if self._kv_bits == 16:  # an 8-bit cache needs another library, which keeps decodes apart
                rows = max(rows, queries * kernels.reach.mixed_head_rows)
        arithmetic = rows / queries * kind.pair_flops(self._tp, decoding=True) / kernels.attention_flops
        if isinstance(kind, LatentAttention):
            return kernels.overlap(read, arithmetic / kernels.kinds.latent_attention)
        return kernels.overlap(read, arithmetic)
