"""The flow model's state."""

from typing import Final

from dryserve.network.kernels.records import INDEX, TIMER, dragonfly_record, record, state_record

BINS: Final = 64
PIECES: Final = 16
NO_LOAD: Final = 1e-6  # what rounding leaves of a link's load
NOT_FULL: Final = 1e300  # as a level

# `load` sums the weights of the link's flows, which are listed in `members` from `first` to `last`, with room to `end`.
# `spare` is the rate that no flow has, and while all links are being shared out, `rising` is the load that has none.
# `level` is the rate of the flows that the link holds back, and `slack` how far `spare` may drift from 0.
_LINK = "first last end unsettled", "rate carried load spare rising level slack"
# A flow's links are a row of `hops`: its hosts' two, then those of the spines, which each carry `weight` of it.
# `transfer` is 0 once it has left. `rate` is 0 until it has its share, and `left` is as of `since`.
_FLOW = "transfer hops", "since end alarm", "size left rate weight"
_LARGE = "near_delay far_delay width exact_flows sending joined share_at crowded changes"
_REAL = "batch patience tolerance renewal lifetime"
_TABLES = {
    **dict.fromkeys(("members", "busy", "sprayed", "bins"), INDEX),
    **dict.fromkeys(("offers", "alarms"), TIMER),
    "limits": record(real="rate weight"),
}
STATE = state_record(_LARGE, _REAL, record(_LINK[0], "", _LINK[1]), flows=record(*_FLOW), hops=INDEX, **_TABLES)
# On a dragonfly each hop has a weight of its own. A flow is dealt over its routes in `pieces`, each offering `piece`.
DRAGONFLY_STATE = dragonfly_record(
    f"{_LARGE} dice",
    _REAL,
    record(f"{_LINK[0]} far_switch", "delay", f"{_LINK[1]} queued"),
    flows=record(f"{_FLOW[0]} first last home pieces", f"{_FLOW[1]} delay hops_at", f"{_FLOW[2]} piece"),
    hops=record("value", real="weight"),
    **_TABLES,
)
