"""The keys `network.nic` and `network.pcie`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

COPY_EFFICIENCY = 0.8  # without `pcie`: the share of the link's rate that a large pinned copy reaches

Depth = Annotated[int, Meta(ge=1, le=65_536)]
Nanos = Annotated[float, Meta(ge=0, le=1e7)]
Overhead = Annotated[int, Meta(ge=0, le=256)]
Payload = Annotated[int, Meta(ge=128, le=4096)]


class Nic(Struct, frozen=True, kw_only=True):
    """A time that is not given follows from the preset and the submitter."""

    preset: Literal["connectx-5"] | None = None
    submit: Literal["host", "proxy", "gpu"] = "gpu"
    message_bytes: Annotated[int, Meta(ge=1, le=1 << 31)] = 1 << 19  # a flow is cut into requests of at most this
    queue_pairs: Annotated[int, Meta(ge=1, le=256)] = 1  # for each peer
    send_queue: Depth = 128  # of a queue pair
    completion_queue: Depth = 4096  # of the NIC
    doorbell_batch: Depth = 1
    signal_every: Depth = 1
    credits: Depth | None = None  # requests that the NIC may have unacknowledged
    context_cache: Depth | None = None  # queue pairs whose context the NIC holds; all, if not given
    proxy_ns: Nanos | None = None  # from the GPU to its proxy thread
    doorbell_ns: Nanos | None = None
    fetch_ns: Nanos | None = None
    latency_ns: Nanos | None = None  # through the NICs at both ends, which holds up no other request
    completion_ns: Nanos | None = None


class Pcie(Struct, frozen=True, kw_only=True):
    generation: Annotated[int, Meta(ge=1, le=6)] | None = None  # the GPU's, or 5 where there is none
    lanes: Annotated[int, Meta(ge=1, le=16)] = 16
    max_payload_bytes: Payload = 256
    max_read_bytes: Payload = 512
    request_overhead_bytes: Overhead = 24  # of a write, or of a request to read
    completion_overhead_bytes: Overhead = 20
    # Acknowledgements and credit updates, as in Neugebauer et al., "Understanding PCIe performance for end host
    # networking" (SIGCOMM 2018).
    link_overhead: Annotated[float, Meta(ge=0, le=0.9)] = 0.08
    outstanding_reads: Depth = 256
    read_ns: Nanos = 1000  # from a request's arrival to its answer
    header_credits: Depth = 128
    data_credits: Depth = 4096  # of 16 bytes
    credit_return_ns: Nanos = 200


def nic_conflict(nic: Nic) -> str | None:
    if nic.proxy_ns is not None and nic.submit != "proxy":
        return f"nic.proxy_ns has no effect with submit: {nic.submit}. Remove it, or change that."
    for key in ("signal_every", "doorbell_batch"):
        if getattr(nic, key) > nic.send_queue:
            return f"nic.{key} is more than the {nic.send_queue} requests that send_queue holds. Lower it."
    return None


def pcie_conflict(pcie: Pcie) -> str | None:
    for key in ("lanes", "max_payload_bytes", "max_read_bytes"):
        if getattr(pcie, key).bit_count() != 1:
            return f"pcie.{key} must be a power of two, not {getattr(pcie, key)}."
    if pcie.data_credits * 16 < pcie.max_payload_bytes:
        return f"pcie.data_credits, of 16 bytes each, do not cover one write of {pcie.max_payload_bytes}. Raise it."
    return None
