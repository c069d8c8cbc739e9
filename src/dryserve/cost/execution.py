"""How an engine runs a model: what its launch command decides about the cost of a step."""

from msgspec import Struct

from dryserve.catalog.model import Mlp, MoeMlp


class Graphs(Struct, frozen=True):
    """The token counts that are captured, in rising order. A step is padded to the next, or else runs eagerly."""

    decode: tuple[int, ...] = ()  # whole graphs, for steps that only decode
    piecewise: tuple[int, ...] = ()  # for any other step
    whole: bool = False  # whether those too hold attention, and so have no pieces


class MoeSettings(Struct, frozen=True, kw_only=True):
    all_to_all: str = ""  # DeepEP's mode: low_latency, normal, or auto for normal only beside a prefill
    overlap: bool = False  # whether a step may run as two halves, each computing while the other communicates
    decode_threshold: int = 0  # the fewest tokens on a rank for that
    prefill_threshold: int = 0
    balanced: bool = False  # by EPLB
    redundant: int = 0  # copies of experts, in each layer
    whole_dense: bool = False  # whether every GPU holds all of each dense MLP
    own_head: bool = False  # whether each data-parallel rank holds all of the output head
    shared_head: bool = False  # whether those ranks are priced as gathering their requests for one head

    def scatters(self, mlp: Mlp) -> bool:
        """Whether each GPU takes a share of the tokens through whole weights, routed experts aside."""
        return bool(self.all_to_all) if isinstance(mlp, MoeMlp) else self.whole_dense


class Execution(Struct, frozen=True, kw_only=True):
    engine: str
    early: bool = False  # whether the release is older than the engine's `tuned_since`
    attention_tp: int = 1
    mlp_tp: int = 1  # more than `attention_tp` where data-parallel ranks share dense MLPs too
    dp: int = 1  # the ranks that step together and share their experts
    ep: int = 1
    pp: int = 1
    moe: MoeSettings = MoeSettings()
    graphs: Graphs = Graphs()
    compiled: bool = False  # by torch.compile, which fuses small kernels
    fused_all_reduce: bool = False
    custom_all_reduce: bool = True  # the engine's own, for small messages inside a node
    multicast: bool = True  # whether that adds up in the switches, where they can
    link_us: float = 1  # the latency of one link between nodes
    stream_interval: int = 1
    api_servers: int = 1
