"""The packet model's state. Lists are chained through a `next` field."""

from typing import Final

from dryserve.network.kernels.records import INDEX, dragonfly_record, record, state_record

TRANSPORTS = ("ideal", "pfc", "dcqcn", "explicit-rate")  # those from DCQCN on pace their queue pairs
DCQCN: Final = TRANSPORTS.index("dcqcn")
COUNTERS = (
    "packets drops marks pauses paused_ps timeouts max_queue_bytes max_buffer_bytes "
    "sent_bytes delivered_bytes dropped_bytes discarded_bytes"
)

# The sending end of a link. A host's queue holds flows, and a switch's packets. `held` is what the far switch holds
# of this link's bytes, `pausing` whether it has asked for a pause, and `paused` whether that has come through.
# Its lanes are for crossing the cable, for pause frames, and for sending a whole packet (-1 if it has none).
PORT = record(
    "switch far_switch lane pause_lane send_lane head tail sending pausing paused incoming",
    "queued held paused_at carried",
    "rate",
)
# `port` is the link that it is on, and `up`, `down` and `last` are those to come. `up` is 0 within a leaf.
# In a lane, it holds the time of the one behind it, which then need not be fetched to find the next event.
PACKET = record("next kind flow payload port up down last marked", "next_time offset")
# `holds` counts what refers to the row: packets, a timer, its host's queue, and its own unfinished state.
FLOW = record(
    "next transfer pair source target first_leaf last_leaf spine holds listed booked refused timed done "
    "lost_head lost_tail resend",
    "size sent received progress_at",
)
# A queue pair, whose rate outlasts its flows. Transports that do not pace have none.
PAIR = record(
    "next source target flows timer_stage byte_stage",
    "next_send noticed_at alpha_at increased_at bytes",
    "rate target_rate alpha",
)
# Everything on its way with one delay, which is therefore in order and needs no heap.
LANE = record("head tail", "delay time")
BUFFER = record(large="held")
_LARGE = (
    "transport mtu header buffer pause_at resume_at retransmit ecn_min ecn_max increase_period notice_gap dice "
    f"near_lane far_lane {COUNTERS}"
)
_TABLES = {"buffers": BUFFER, "lanes": LANE, "frames": PACKET, "flows": FLOW, "pairs": PAIR, "buckets": INDEX}
STATE, DRAGONFLY_STATE = (
    kind(_LARGE, "ecn_probability increase_step", PORT, **_TABLES) for kind in (state_record, dragonfly_record)
)
