"""GPUs, the machines that hold them and the links between them."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from dryserve.catalog.tables import canonical, field_names, from_mapping, read_table
from dryserve.errors import InputError, did_you_mean

Generation = Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna3", "cdna4"]
Figure = Annotated[float, Meta(ge=1, le=1e7)]
OptionalFigure = Annotated[float, Meta(ge=0, le=1e7)]

NO_LINK = "none"


class Protocol(Struct, frozen=True, omit_defaults=True):
    """One of NCCL's ways to move data and announce it: LL, LL128 or Simple."""

    base_us: float
    hop_us: float
    efficiency: float  # its share of what Simple reaches in a ring
    most_gb_s: float = 0  # of a whole node, where the host's threads limit it


class Link(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What joins the GPUs of one node."""

    name: str
    bandwidth_gb_s: float  # one direction; of a GPU, or in a mesh of a pair
    efficiency: float  # the share of it that a large ring reaches
    scaling: float = 0  # bandwidth goes as the peers to this power: 1 in a mesh, under 0 where they share a root
    own_part: float = 0  # the time to copy a rank's own part of a buffer, against that to send it
    latency_us: float  # for every rank to read its peers' memory
    rank_us: float  # more for each rank
    custom_mib: float = 0  # the engines' own all-reduce takes buffers under this size
    one_shot_efficiency: float = 0
    two_shot_us: float = 0  # more than for one shot
    two_shot_efficiency: float = 0
    switch_us: float = 0
    switch_efficiency: float = 0  # 0 where no switch can reduce
    ring: dict[str, Protocol]
    sends: dict[str, Protocol]  # point to point, where a hop is a peer


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    gpus: Annotated[int, Meta(ge=1)] = 8
    link: str = "pcie"
    nics: Annotated[int, Meta(ge=0)] = 1
    nic_gbps: Figure = 100
    host_memory_gb: Figure = 1024

    def link_figures(self) -> Link:
        return links()[self.link]


class Gpu(Struct, frozen=True, kw_only=True):
    """A data sheet. FLOPs are dense, and 0 where the GPU has no such units."""

    name: str = "custom"
    aliases: tuple[str, ...] = ()
    device: str = ""  # as the driver names it
    generation: Generation = "hopper"
    compute_capability: float = 0
    sms: int = 0
    memory_mib: Figure  # as the driver reports it
    os_memory_mib: OptionalFigure = 0  # held by the operating system, where GPU and host share one memory
    memory_kind: Literal["hbm", "gddr", "gddr-ecc", "lpddr"] = "hbm"
    watts: OptionalFigure = 0  # the power limit
    bandwidth_gb_s: Figure
    bf16_tflops: Figure
    fp8_tflops: OptionalFigure = 0
    fp4_tflops: OptionalFigure = 0
    int8_tflops: OptionalFigure = 0
    pcie: Literal["pcie4", "pcie5"] = "pcie5"
    node: Node = Node()

    def tflops(self, math: str) -> float:
        # Without tensor cores for it, FP32 runs at about a sixteenth of their 16-bit rate.
        return self.bf16_tflops / 16 if math == "fp32" else float(getattr(self, f"{math}_tflops"))


@cache
def gpus() -> list[Gpu]:
    return read_table(__file__, "gpus.json", list[Gpu])


@cache
def links() -> dict[str, Link]:
    return {link.name: link for link in read_table(__file__, "links.json", list[Link])}


@cache
def nic_protocols() -> dict[str, Protocol]:
    """Between nodes, on InfiniBand or RoCE. The base is for each GPU of a node that a pipeline has to fill."""
    return read_table(__file__, "nic.json", dict[str, Protocol])


def find_gpu(given: str | Mapping[str, Any]) -> Gpu:
    """A GPU by name, or from data-sheet figures, which may start from a `base` GPU."""
    if isinstance(given, str):
        return _named_gpu(given)
    figures = field_names(given)
    if "aliases" in figures:
        raise InputError("gpu: aliases has no effect outside the catalog. Remove it.")
    if "memory_gb" in figures:
        size = figures.pop("memory_gb")
        if not isinstance(size, int | float):
            raise InputError(f"gpu: memory_gb is {size!r}; write a number, such as 80.")
        figures["memory_mib"] = size * 1024  # the GB of a data sheet's memory are binary
    if "base" in figures:
        base = _named_gpu(str(figures.pop("base")))
        if "bf16_tflops" in figures:  # other tensor cores are not held to the base's power limit
            base = structs.replace(base, watts=0)
        figures = structs.asdict(base) | {"name": f"{base.name} (modified)"} | figures
    elif not figures.keys() >= {"memory_mib", "bandwidth_gb_s", "bf16_tflops"}:
        from_mapping(structs.asdict(gpus()[0]) | figures, Gpu, "gpu")  # a misspelt key is the likelier cause
        raise InputError("gpu: a mapping needs memory_gb, bandwidth_gb_s and bf16_tflops, or a base GPU to start from.")
    return from_mapping(figures, Gpu, "gpu")


def _bare(name: str) -> str:
    """People write `RTX4090` and `NVIDIA H100` too."""
    return canonical(name).replace("-", "").removeprefix("nvidia").removeprefix("amd")


@cache
def _by_name() -> dict[str, Gpu]:
    return {_bare(name): gpu for gpu in gpus() for name in (gpu.name, gpu.device, *gpu.aliases)}


def catalog_gpu(name: str) -> Gpu | None:
    return _by_name().get(_bare(name))


def _named_gpu(name: str) -> Gpu:
    if gpu := catalog_gpu(name):
        return gpu
    names = [gpu.name for gpu in gpus()]
    raise InputError(
        f"gpu: {name} is not in the catalog.{did_you_mean(canonical(name), names)} "
        f"Choose from {', '.join(names)}, or give a mapping of data-sheet figures."
    )


def find_node(gpu: Gpu, overrides: Mapping[str, Any]) -> Node:
    """The GPU's usual machine, with the scenario's changes."""
    node = from_mapping(structs.asdict(gpu.node) | field_names(overrides), Node, "node") if overrides else gpu.node
    link = canonical(node.link)
    if link == "pcie":
        link = gpu.pcie
    elif gpu.node.link.rstrip("0123456789") == link:
        link = gpu.node.link
    if link == NO_LINK and node.gpus > 1:
        raise InputError(
            f"node: {node.gpus} GPUs in one node need a link. Set node.link to one of {', '.join(links())}."
        )
    if link != NO_LINK and link not in links():
        raise InputError(
            f"node: unknown link {node.link}.{did_you_mean(link, links())} Choose from {', '.join(links())}."
        )
    return structs.replace(node, link=link)
