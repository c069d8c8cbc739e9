"""Multi-LoRA: which adapters are on the GPU and in host memory, and what they add to a step."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from dryserve.cost.base import Batch
from dryserve.cost.physical import Curve
from dryserve.engines.features.settings import Lora
from dryserve.engines.features.tally import Tally
from dryserve.metrics.results import Outcome
from dryserve.workload.request import Extras

_BASE: Final = ""


class AdapterTimes:
    """Picoseconds. `kernels` gives, for a number of adapters, the time by their tokens."""

    def __init__(self, from_disk: i64, from_host: i64, kernels: Callable[[int], Curve]) -> None:
        self.from_disk = from_disk
        self.from_host = from_host
        self.kernels = kernels


class AdapterTally(Tally):
    """If `preloaded`, host memory starts out with the first adapters to be asked for."""

    def __init__(self, lora: Lora, times: AdapterTimes, preloaded: bool, base_takes_slot: bool) -> None:
        super().__init__()
        self._slots = lora.slots
        self._host_slots = lora.host_slots
        self._fifo = lora.eviction == "fifo"
        self._times = times
        self._preloaded = preloaded
        self._base_takes_slot = base_takes_slot
        self._on_gpu: dict[str, None] = {}  # the next to leave first
        self._on_host: OrderedDict[str, None] = OrderedDict()
        self._wanted: set[str] = set()
        self._last_wanted: set[str] = set()
        self._kernels = times.kernels(1)
        self._requests: i64 = 0
        self._tokens: i64 = 0
        self._riding: dict[str, int] = {}  # requests in the cohort
        self._riders: i64 = 0

    def add(self, outcome: Outcome, tokens: i64, context: i64) -> None:
        extras = outcome.request.extras
        if extras is not None and extras.adapter:
            self._wanted.add(extras.adapter)
            self._requests += 1
            self._tokens += tokens

    def board(self, extras: Extras, riders: i64) -> None:
        if extras.adapter:
            self._riders += riders
            self._riding[extras.adapter] = self._riding.get(extras.adapter, 0) + int(riders)
            if self._riding[extras.adapter] == 0:
                del self._riding[extras.adapter]

    def ride(self) -> None:
        self._wanted.update(self._riding)
        self._requests += self._riders
        self._tokens += self._riders

    def repeat(self, batch: Batch) -> bool:
        if self._riders == 0:
            return True
        wanted = set(self._riding)
        if self._base_takes_slot and self._riders < batch.decodes:
            wanted.add(_BASE)
        batch.extra_gpu += self._kernels.at(self._riders)
        return wanted == self._last_wanted

    def close(self, batch: Batch) -> None:
        if self._requests == 0:
            return
        wanted = self._wanted
        adapters = len(wanted)
        if self._base_takes_slot and self._requests < batch.decodes + batch.prefills:
            wanted.add(_BASE)
        if wanted != self._last_wanted:
            names = sorted(wanted)
            batch.extra_gpu += self._bring_to_host(names) + self._bring_to_gpu(names)
            self._kernels = self._times.kernels(adapters)
            self._wanted, self._last_wanted = self._last_wanted, wanted
        batch.extra_gpu += self._kernels.at(self._tokens)
        self._wanted.clear()
        self._requests = self._tokens = 0

    def _bring_to_host(self, names: list[str]) -> i64:
        held = self._on_host
        time: i64 = 0
        for name in names:
            if name in held:
                held.move_to_end(name)
        for name in names:
            if name == _BASE or name in held:
                continue
            full = len(held) >= self._host_slots
            if full:
                self._on_gpu.pop(held.popitem(last=False)[0], None)
            if full or not self._preloaded:
                time += self._times.from_disk
                self.count("adapter_disk_reads")
            held[name] = None
        return time

    def _bring_to_gpu(self, names: list[str]) -> i64:
        held = self._on_gpu
        time: i64 = 0
        for name in names:
            if name in held:
                if not self._fifo:
                    held[name] = held.pop(name)
                continue
            if len(held) >= self._slots:
                held.pop(self._victim(), None)
            held[name] = None
            if name != _BASE:
                time += self._times.from_host
                self.count("adapter_loads")
        return time

    def _victim(self) -> str:
        """The base model gives up its slot last."""
        for name in self._on_gpu:
            if name != _BASE and name not in self._wanted:
                return name
        return _BASE
