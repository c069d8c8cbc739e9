"""The arrays that hold the packet model's state. Times are picoseconds, and rates bytes a picosecond.

Lists are chained through a `next` field. Row 0 of the packets and of the flows is unused, so that 0 ends a list.
"""

from typing import Any, NamedTuple

import numpy as np

COUNTERS = (
    "packets drops marks pauses paused_ps timeouts max_queue_bytes max_buffer_bytes "
    "sent_bytes delivered_bytes dropped_bytes discarded_bytes"
)


def _record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


FABRIC = _record(
    "hosts spines uplinks sprays transport mtu header buffer pause_at resume_at retransmit "
    f"ecn_min ecn_max increase_period notice_gap now dice free spare timers ended {COUNTERS}",
    "ecn_probability increase_step",
)
# The sending end of a link. A host's queue holds flows, and a switch's packets. `held` is what the far switch holds
# of this link's bytes, `pausing` whether it has asked for a pause, and `paused` whether that has come through.
PORT = _record("switch far_switch lane head tail queued sending held pausing paused paused_at incoming", "rate")
PACKET = _record("next time kind flow offset payload spine port marked")
FLOW = _record(
    "next pair size sent received spine listed booked refused timed progress_at lost_head lost_tail resend done"
)
# A queue pair, whose rate outlasts its flows.
PAIR = _record(
    "source target first_leaf last_leaf spine flows next_send noticed_at alpha_at increased_at "
    "timer_stage byte_stage bytes",
    "rate target_rate alpha",
)
# Everything on its way with one delay, which is therefore in order and needs no heap.
LANE = _record("delay head tail time")
TIMER = _record("time code")


class State(NamedTuple):
    fabric: Any
    ports: Any
    buffers: Any
    lanes: Any
    packets: Any
    flows: Any
    pairs: Any
    timers: Any
    ended: Any
