"""A GPU's box, as the capacities that its tasks share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dryserve.catalog.hardware import Gpu, Node
from dryserve.errors import InputError
from dryserve.network.devices.box import build_box
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.gpu import GpuParts, Sms

NCCL_SMS = 24  # a channel holds an SM, and NCCL opens two for each of an A100's 12 links

PortName = Literal["scale_up", "wire", "to_host", "from_host"]
Rate = Annotated[float, Meta(ge=1e3, le=1e20)]


class GpuBox(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Rates are for a second."""

    sms: Sms
    flops: Rate  # of all those SMs
    hbm: Rate  # bytes
    ports: dict[PortName, Rate] = {}  # bytes
    usable_sms: Sms | None = None  # all of them by default
    communication_sms: Sms | None = None  # held by a collective that does not say; its library's own by default
    copy_engines: Annotated[int, Meta(ge=1, le=64)] = 2


def gpu_box(gpu: Gpu, node: Node, fabric: Fabric | None = None) -> GpuBox:
    box = build_box("gpu", fabric or Fabric(), gpu, node)
    parts = box.gpu or GpuParts()
    sms = gpu.sms or parts.sms
    if not sms:
        raise InputError(f"gpu: the SMs of {gpu.name} are not known. Give their number as network.gpu.sms.")
    if parts.sms and parts.sms > sms:
        raise InputError(f"network.gpu.sms is {parts.sms}, but {gpu.name} has {sms}. Lower it.")
    usable = parts.sms or sms
    if parts.communication_sms and parts.communication_sms >= usable:
        raise InputError(
            f"network.gpu.communication_sms is {parts.communication_sms}, which leaves none of {usable} SMs "
            "to compute. Lower it."
        )
    ports: dict[PortName, float] = {"to_host": box.ports["host"].out, "from_host": box.ports["host"].into}
    for name in ("scale_up", "wire"):
        if name in box.ports:
            ports[name] = min(box.ports[name])  # a collective sends and receives alike
    return GpuBox(
        sms=sms,
        flops=gpu.bf16_tflops * 1e12,
        hbm=gpu.bandwidth_gb_s * 1e9,
        ports=ports,
        usable_sms=usable,
        communication_sms=parts.communication_sms,
    )
