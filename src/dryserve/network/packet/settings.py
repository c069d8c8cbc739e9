"""A fabric's keys and presets, as the numbers that the packet kernel takes."""

from math import ceil
from random import Random
from typing import NamedTuple

from dryserve.errors import InputError
from dryserve.network.keys.fabric import Fabric
from dryserve.network.packet.records import TRANSPORTS
from dryserve.network.topologies.clos import Topology, bytes_per_ps
from dryserve.units import MIB, UNLIMITED, US


class _Dcqcn(NamedTuple):
    increase_us: int
    notice_us: int
    step_gbps: float
    ecn_min: int
    ecn_max: int
    ecn_probability: float


_DCQCN = {
    "scaled": _Dcqcn(55, 50, 0.4, 400_000, 1_600_000, 0.25),
    "paper": _Dcqcn(55, 50, 0.04, 40_000, 40_000, 1),
    "vendor": _Dcqcn(300, 4, 0.04, 100_000, 400_000, 0.25),
    "aggressive": _Dcqcn(55, 50, 20, 65_536, 655_360, 0.25),
}
_HEADER_BYTES = {"roce": 64, "infiniband": 26}
_RESUME_SHARE = 0.8


def kernel_settings(fabric: Fabric, topology: Topology) -> dict[str, float]:
    mtu = fabric.mtu_bytes or 4096
    header = _HEADER_BYTES[fabric.preset or "roce"] if fabric.header_bytes is None else fabric.header_bytes
    buffer, pause_at = _buffer(fabric, topology, mtu + header)
    dcqcn = _DCQCN[fabric.dcqcn_preset or "scaled"]
    ecn_min, ecn_max = fabric.ecn_min_bytes or dcqcn.ecn_min, fabric.ecn_max_bytes or dcqcn.ecn_max
    if ecn_min > ecn_max:
        raise InputError(f"ecn_min_bytes ({ecn_min:,}) is above ecn_max_bytes ({ecn_max:,}). Set both.")
    return {
        "transport": TRANSPORTS.index(fabric.chosen_transport),
        "mtu": mtu,
        "header": header,
        "buffer": buffer,
        "pause_at": pause_at,
        "resume_at": int(pause_at * _RESUME_SHARE),
        "retransmit": round((fabric.retransmit_us or 50_000) * US),
        "ecn_min": ecn_min,
        "ecn_max": ecn_max,
        "ecn_probability": fabric.ecn_probability or dcqcn.ecn_probability,
        "increase_period": dcqcn.increase_us * US,
        "increase_step": bytes_per_ps(dcqcn.step_gbps),
        "notice_gap": dcqcn.notice_us * US,
        "dice": Random(fabric.seed).randrange(1, 2**31 - 1),
    }


def _buffer(fabric: Fabric, topology: Topology, packet: int) -> tuple[int, int]:
    """A switch's buffer, and the bytes of one input at which it asks for a pause."""
    if fabric.transport == "ideal":
        return UNLIMITED, UNLIMITED
    inputs = topology.inputs()
    # What still comes in while a pause travels up the cable.
    round_trip = 2 * max(topology.host_delay, topology.uplink_delay) + topology.switch_delay
    headroom = ceil(max(topology.rates) * round_trip) + 4 * packet
    least = inputs * ((fabric.pause_bytes or packet) + headroom) if fabric.pauses else packet
    buffer = fabric.buffer_bytes or max(32 * MIB, 3 * inputs * headroom, least)
    if buffer < least:
        need = f"keep {inputs} inputs lossless with PFC" if fabric.pauses else "hold a packet"
        raise InputError(f"buffer_bytes is too small to {need}. Raise it to {least:,} or more.")
    return buffer, (fabric.pause_bytes or buffer // inputs - headroom) if fabric.pauses else UNLIMITED
