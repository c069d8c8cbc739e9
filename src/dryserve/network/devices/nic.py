"""A NIC at every host of a flow or packet model."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryserve.network.base import Network
from dryserve.network.devices.box import build_box
from dryserve.network.devices.contexts import ContextCache
from dryserve.network.devices.pcie import PcieLink
from dryserve.network.devices.queues import Queues, last_completion
from dryserve.network.keys.devices import Nic, Pcie
from dryserve.network.keys.fabric import Fabric, ServingFabric
from dryserve.network.layer import Flows, Layer, pack
from dryserve.network.repeats import Memo
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER, NS

_DOORBELL_NS = {"host": 100, "proxy": 500, "gpu": 1000}
_PROXY_NS, _FETCH_NS, _COMPLETION_NS, _PIPELINE_NS = 1000, 5, 5, 500
# Nanoseconds of latency, and more for each byte of the first packet, which is held whole at each stage on its way.
# They are fitted to the round trips of writes of 2 and 4,096 bytes.
_PRESETS = {"connectx-5": (2790, 0.104)}
_REQUEST_BYTES, _CONTEXT_BYTES, _PACKET_BYTES = 64, 256, 4096


class Times(NamedTuple):
    """Picoseconds."""

    proxy: float
    doorbell: float
    fetch: float
    latency: float
    completion: float
    miss: float

    @property
    def fixed(self) -> float:
        """What a lone request takes besides the wire."""
        return self.proxy + self.doorbell + self.fetch + self.latency + self.completion


def nic_times(nic: Nic, pcie: PcieLink | None = None) -> Times:
    pcie = pcie or PcieLink(Pcie())
    # The NIC reads the request, and then the payload that it names.
    latency = _PIPELINE_NS + 2 * pcie.read_time(_REQUEST_BYTES) / NS
    if nic.preset:
        fixed, per_byte = _PRESETS[nic.preset]
        latency = fixed + per_byte * min(nic.message_bytes, _PACKET_BYTES)
    pairs = (
        (nic.proxy_ns, _PROXY_NS if nic.submit == "proxy" else 0),
        (nic.doorbell_ns, _DOORBELL_NS[nic.submit]),
        (nic.fetch_ns, _FETCH_NS),
        (nic.latency_ns, latency),
        (nic.completion_ns, _COMPLETION_NS),
    )
    times = [NS * (default if given is None else given) for given, default in pairs]
    return Times._make([*times, pcie.read_time(_CONTEXT_BYTES)])


class _Load(NamedTuple):
    """What a transfer asks of the NICs that send it, in picoseconds from its start."""

    hosts: NDArray[Any]
    work: NDArray[Any]  # until each has rung and fetched it all
    longest: float  # until the slowest has sent it


class NicNetwork(Layer):
    """A transfer ends once the wire has carried it, and no sooner than its NICs could send it over idle links.

    In serving, whoever starts a transfer has already allowed for a typical NIC's fixed times.
    """

    def __init__(self, network: Network, fabric: Fabric, topology: Topology) -> None:
        super().__init__(network)
        box = build_box("nic", fabric)
        assert box.nic is not None
        self._topology, self._nic = topology, box.nic
        self._times = nic_times(box.nic, box.pcie)
        self._allowed = nic_times(Nic(submit="proxy")).fixed if isinstance(fabric, ServingFabric) else 0
        self._rates = np.array(topology.rates[: topology.hosts])
        self._free_at = np.zeros(topology.hosts)  # of each NIC's slowest stage before the wire
        room = box.nic.context_cache or 0
        self._cached = 0 < room < topology.hosts * box.nic.queue_pairs
        self._caches: defaultdict[int, ContextCache] = defaultdict(lambda: ContextCache(room))
        self._added = round(max(self._times.fixed - self._allowed, 0))
        self._on_idle: Memo[_Load] = Memo()
        self._earliest: dict[int, int] = {}
        self._ending: list[tuple[int, int]] = []

    def start_many(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], now: int) -> int:
        number = self._network.start_many(sources, targets, sizes, now)
        alone = self._send((sources, targets, sizes), now) if len(sizes) else 0
        self._earliest[number] = now + ceil(alone - self._allowed - 1e-3)  # not up for the rounding of floats
        return number

    def next_event(self) -> int:
        return min(self._network.next_event(), self._ending[0][0] if self._ending else NEVER)

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        ending = self._ending
        while True:
            now, carried = self._network.run_until(min(limit, ending[0][0]) if ending else limit)
            for number in carried:
                heappush(ending, (max(now + self._added, self._earliest.pop(number)), number))
            ended = []
            while ending and ending[0][0] <= now:
                ended.append(heappop(ending)[1])
            if ended or now >= limit:
                return now, ended

    def _send(self, flows: Flows, now: int) -> float:
        packed = pack(*flows)
        load = self._on_idle.get(packed)
        if load is None or max(self._free_at[load.hosts].tolist()) > now:
            sources, targets, sizes = flows
            load = self._load(np.asarray(sources), np.asarray(targets), np.asarray(sizes, float), now)
            if not self._cached and self._free_at[load.hosts].max() <= now:
                self._on_idle.keep(packed, load)
        self._free_at[load.hosts] = now + load.work
        return load.longest

    def _load(self, sources: NDArray[Any], targets: NDArray[Any], sizes: NDArray[Any], now: int) -> _Load:
        """The slowest NIC has the most work, bytes, or requests for a queue pair."""
        nic, times = self._nic, self._times
        hosts, first, owner = np.unique(sources, return_index=True, return_inverse=True)
        each = np.maximum(np.ceil(sizes / nic.message_bytes), 1)
        spread = np.minimum(each, nic.queue_pairs)
        requests, pairs, load = (np.bincount(owner, values) for values in (each, spread, sizes))
        batch = np.minimum(np.ceil(requests / pairs), nic.doorbell_batch)  # a doorbell is for one queue pair
        fetch = np.full(len(hosts), times.fetch, float)
        if self._cached:
            fetch += self._misses(hosts, owner, targets, spread, np.ceil(requests / batch)) * times.miss / requests
        # One thread of the CPU rings every doorbell, but on a GPU each queue pair has a thread.
        threads = pairs if nic.submit == "gpu" else np.ones(len(hosts))
        doorbell = times.doorbell / threads
        waits = np.maximum(self._free_at[hosts] - now, 0)
        work = waits + requests * np.maximum(fetch, doorbell / batch * (nic.submit != "gpu"))
        sending = load / self._rates[hosts]
        longest = 0.0
        for at in {int(values.argmax()) for values in (work, requests / pairs, sending)}:
            delay = self._topology.delay(int(hosts[at]), int(targets[first[at]]))
            queues = Queues(
                float(doorbell[at]),
                float(fetch[at]),
                float(sending[at] / requests[at]),
                times.completion,
                times.latency + 2 * delay,
                int(batch[at]),
                nic.signal_every,
                min(nic.send_queue * int(pairs[at]), nic.completion_queue * nic.signal_every),
                nic.credits or 1 << 30,
            )
            before = waits[at] + times.proxy + times.doorbell - doorbell[at]
            # The receiver does not wait for the last acknowledgement.
            longest = max(longest, float(before) + last_completion(queues, int(requests[at])) - delay)
        return _Load(hosts, work, longest)

    def _misses(
        self,
        hosts: NDArray[Any],
        owner: NDArray[Any],
        targets: NDArray[Any],
        spread: NDArray[Any],
        visits: NDArray[Any],
    ) -> NDArray[Any]:
        """Of each host. A NIC serves its queue pairs in turn, a batch at a visit."""
        order = np.argsort(owner, kind="stable")
        counts = spread[order].astype(np.int64)
        places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        names = (np.repeat(targets[order], counts) * self._nic.queue_pairs + places).tolist()
        ends = np.cumsum(np.bincount(owner, spread)).astype(np.int64).tolist()
        return np.array(
            [
                self._caches[host].misses(list(dict.fromkeys(names[start:end])), int(count))
                for host, start, end, count in zip(hosts.tolist(), [0, *ends], ends, visits.tolist(), strict=False)
            ]
        )
