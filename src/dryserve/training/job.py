"""The keys of a training job."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dryserve.network.keys.fabric import ServingFabric

Size = Annotated[int, Meta(ge=1, le=1 << 17)]
Amount = Annotated[int, Meta(ge=1, le=1 << 24)]


class Job(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Ranks are numbered by `tp` first, then `cp`, `dp` and `pp`, as in Megatron. `ep` is a part of `cp` and `dp`."""

    gpu: str | dict[str, Any]
    node: dict[str, Any] = {}
    model: str
    network: ServingFabric | None = None
    sequence_length: Amount
    global_batch: Amount  # sequences in a step
    micro_batch: Amount = 1
    dp: Size = 1
    tp: Size = 1
    cp: Size = 1
    pp: Size = 1
    ep: Size = 1
    virtual_stages: Size = 1  # chunks of layers on each pipeline stage
    sharding: Literal["none", "optimizer", "fsdp"] = "optimizer"
    sequence_parallel: bool = True
    recompute: Literal["none", "selective", "full"] = "none"
    gradient_dtype: Literal["fp32", "bf16"] = "fp32"
    overlap_dp: bool = True
    overlap_tp: bool = False
    expert_dispatch: Literal["all-to-all", "deepep"] = "all-to-all"
    expert_imbalance: Annotated[float, Meta(ge=1, le=1024)] = 1  # the busiest rank's tokens, against the mean

    @property
    def gpus(self) -> int:
        return self.tp * self.replicas * self.pp

    @property
    def replicas(self) -> int:
        """The ranks that have the same dense weights."""
        return self.cp * self.dp

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.dp * self.micro_batch)

    @property
    def tokens(self) -> float:
        """Of a micro-batch, on one rank."""
        return self.micro_batch * self.sequence_length / self.cp

    @property
    def own_tokens(self) -> float:
        """Those that a rank holds between the blocks of a layer."""
        return self.tokens / self.tp if self.sequence_parallel else self.tokens

    @property
    def gradient_bytes(self) -> int:
        return 4 if self.gradient_dtype == "fp32" else 2
