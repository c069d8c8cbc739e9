"""A replica whose scheduler is the engine's own. It decides what runs; the cost model here says how long that takes."""

from collections import deque
from itertools import pairwise
from multiprocessing.connection import Connection

from msgspec import json
from mypy_extensions import i64

from dryserve.cache.bus import Bus
from dryserve.cache.links import Links
from dryserve.cost.base import Batch, Cost
from dryserve.engines.base import Row
from dryserve.engines.door import Door
from dryserve.engines.real.launcher import Launcher
from dryserve.engines.real.token_ids import TokenIds
from dryserve.engines.real.transfers import answer_copy, answer_transfer
from dryserve.engines.real.worker.protocol import (
    Call,
    Cancel,
    End,
    Failure,
    Go,
    Launch,
    Parked,
    Price,
    Probe,
    Reading,
    Setup,
    Tokens,
    Transfer,
    Waiting,
)
from dryserve.engines.restarts import Restarts
from dryserve.engines.server import Server, gap
from dryserve.errors import InputError
from dryserve.metrics.results import CANCELLED, STATUSES, UNKNOWN, Outcome, Results, leaving_status
from dryserve.units import NEVER
from dryserve.workload.request import Extras, Request

_Message = Launch | Parked | Waiting | Reading | Transfer | Failure


class RealEngine(Server):
    """The process runs ahead until it would read its input, and what it reports waits here until its time has come."""

    def __init__(
        self,
        replica: i64,
        results: Results,
        cost: Cost,
        door: Door,
        launcher: Launcher,
        setup: Setup,
        links: Links | None,
        ids: TokenIds,
    ) -> None:
        """`links` time HiCache's transfers."""
        super().__init__(replica, results, cost, door, setup.stages)
        self.bus = links.bus if links is not None else Bus() if setup.tiers else None
        self._links = links
        self._ids = ids
        self._launcher = launcher
        self._connection: Connection = launcher.start_replica(setup)
        self._decode = json.Decoder(_Message).decode
        self._streams_itself = launcher.engine == "sglang"
        self._outcomes: dict[int, Outcome] = {}
        self._ended: list[int] = []  # those of them that have ended, but may be in the pending step
        self._contexts: dict[int, tuple[int, int]] = {}  # of each of them under vLLM: the last, and the longest
        self._restarts = Restarts()
        self._inbox: list[Call | Cancel] = []
        self._events: deque[Tokens | End] = deque()
        self._started = False
        self._advanced_to = 0
        self._wake_at = 0  # of an idle scheduler, if not 0
        self._pending: Launch | None = None  # a step that waits for its price
        self._open: deque[tuple[int, list[Row]]] = deque()  # the forecast ends and rows of open-ended steps
        self._ends: dict[int, int] = {}  # true ends by forecast, until the scheduler asks
        self._awaited = 0

    def close(self) -> None:
        self._connection.close()

    def queued(self) -> i64:
        return self._probe([]).queued

    def kv_usage(self) -> float:
        return self._probe([]).kv_usage

    def cached(self, request: Request) -> tuple[i64, i64, i64]:
        reading = self._probe(self._ids.prompt(request))
        return reading.cached, reading.host, 0

    def propose(self, now: int) -> Batch:
        self.now = now
        if self._pending is None and not self.undecided:
            self._go(now)
        return self._fill_batch(self._pending or Launch(now, [], []), max(now, self.now))

    def decide(self, decodes: bool) -> Batch:
        now = self.now
        self._tell(Go(now, now, [], decodes))
        return self._fill_batch(self._pending or Launch(now, [], []), self.now)

    def commit(self, launched_at: int, start: int, end: int) -> None:
        launch = self._pending
        if launch is not None:
            self._answer(launch, Price(launched_at - launch.now, 0, 0, 0, end, self.open_ended), start, end)

    def finish(self, start: int, end: int) -> None:
        forecast, rows = self._open.popleft()
        self._ends[forecast] = end
        if self.logs_steps:
            self._log_step(start, end, rows)
        self._resume()

    def _resume(self) -> None:
        if self._awaited in self._ends:
            self._tell(Price(0, 0, 0, 0, self._ends.pop(self._awaited)))

    def earliest_start(self, launched_at: int, duration: i64) -> int:
        start, launch = launched_at, self._pending
        if self._links is not None:
            start = self._links.earliest_start(launched_at, duration // self.pipeline.stages)
        if launch is not None and self.pipeline.stages > 1:
            verifying = set(launch.verifying)
            for index, tokens, context in _rows(launch):
                outcome = self._outcomes[index]
                if (tokens == 1 or index in verifying) and context > outcome.request.input_tokens:
                    start = max(start, outcome.stepped_until)
        return start

    def _accept(self, outcome: Outcome) -> None:
        request = outcome.request
        self._outcomes[request.index] = outcome
        cap = self.door.max_tokens(request)
        length = min(request.output_tokens, cap)
        extras = request.extras or Extras()
        self._inbox.append(
            Call(
                request.index,
                outcome.arrived_at,
                self._ids.prompt(request),
                self._ids.at(request.text, request.input_tokens),
                length,
                cap,
                request.priority,
                request.routing_key,
                request.ignore_eos,
                self.acceptance.table(request.index, length) if self.acceptance else [],
                extras.adapter,
                [(int(image.key), int(image.start), int(image.tokens)) for image in extras.images],
                extras.schema,
                outcome.grammar_at,
            )
        )

    def _probe(self, prompt: list[tuple[int, int]]) -> Reading:
        if not self._started:
            return Reading(0, 0.0, 0)
        self._send(json.encode(Probe(self._advanced_to, prompt)))
        reading = self._receive()
        assert isinstance(reading, Reading)
        return reading

    def _cancel(self, outcome: Outcome) -> None:
        self._inbox.append(Cancel(outcome.request.index))

    def _next_event(self) -> int:
        if self._events:
            return self._events[0].at
        if self.idle:
            return self._wake_at or NEVER
        return NEVER if self.led else self.now + 1

    def _run(self, until: int) -> None:
        self._advanced_to = until
        self._apply(until)
        while self._awake_by(until) and self.now < until and not self.led:
            self._go(until)
            while self._pending is not None:
                self._price(self._pending)
                self._apply(until)
            self._apply(until)

    def _awake_by(self, until: int) -> bool:
        if 0 < self._wake_at <= until:
            self.wake(self._wake_at)
        return not self.idle

    def _go(self, until: int) -> None:
        if not self._started:
            self._started = True
            self._receive()
        messages, self._inbox = self._inbox, []
        self._tell(Go(self.now, until, messages, not self.asks_to_decode))

    def _read(self) -> None:
        while self._ended:
            index = self._ended.pop()
            if self._outcomes[index].ended:  # or it has been sent again
                del self._outcomes[index]
            self._contexts.pop(index, None)
        message = self._receive()
        assert not isinstance(message, Reading)
        self._events.extend(message.events)
        self.now = message.now
        self.idle = isinstance(message, Parked) and message.idle and not self._inbox
        self.undecided = isinstance(message, Parked) and message.undecided
        self._wake_at = message.wake_at if isinstance(message, Parked) else 0
        self._pending = message if isinstance(message, Launch) else None
        self._awaited = message.step if isinstance(message, Waiting) else 0
        if self._awaited:
            self.now = NEVER
            self._resume()

    def _receive(self) -> Launch | Parked | Waiting | Reading:
        try:
            message: _Message = self._decode(self._connection.recv_bytes())
            while isinstance(message, Transfer):
                self._connection.send_bytes(b"%d" % self._transfer(message))
                message = self._decode(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            message = Failure(f"its process ended. {self._launcher.log()[-300:].strip()}")
        if isinstance(message, Failure):
            raise InputError(f"The real {self._launcher.engine} scheduler stopped: {message.message}")
        return message

    def _transfer(self, transfer: Transfer) -> int:
        if self._links is None:
            assert self.bus is not None
            return answer_copy(self.bus, transfer)
        self._links.gpu_free_at = self.pipeline.free_at
        return answer_transfer(self._links, transfer, self._ids)

    def _tell(self, message: Go | Price) -> None:
        """The scheduler then runs until it has another question."""
        self._send(json.encode(message))
        self._read()

    def _send(self, data: bytes) -> None:
        try:
            self._connection.send_bytes(data)
        except ConnectionError:
            self._receive()  # which says why

    def _fill_batch(self, launch: Launch, now: int) -> Batch:
        self.batch.clear()
        rows, verifying = launch.rows, set(launch.verifying)
        for index, place in launch.encoding:
            outcome = self._outcomes[index]
            assert outcome.request.extras is not None
            outcome.encoding = [*(outcome.encoding or []), outcome.request.extras.images[place]]
        for at in range(0, len(rows), 3):
            outcome = self._outcomes[rows[at]]
            self._count(outcome, rows[at + 1], rows[at + 2], rows[at] in verifying)
            if not self._streams_itself:
                self._follow(rows[at], rows[at + 1], rows[at + 2])
            if outcome.admitted_at == UNKNOWN:
                outcome.admitted_at = now
                outcome.cached_tokens = rows[at + 2] - rows[at + 1]
        return self._close_batch()

    def _follow(self, index: int, tokens: int, context: int) -> None:
        last, longest = self._contexts.get(index, (0, 0))
        self._contexts[index] = context, max(context, longest)
        if context > longest:
            self._restarts.in_a_row = 0
        elif context - tokens < last:
            self._restarts.count()

    def _price(self, launch: Launch) -> None:
        batch = self._fill_batch(launch, launch.now)
        host = int(self.cost.host_time(batch) + batch.extra_host)
        gpu, slope, steps = self.cost.gpu_time(batch)
        gpu += batch.extra_gpu
        # Where steps are logged, each is priced by itself, so a comparison also checks the fast scheduler's spans.
        if self.logs_steps or self.pipeline.stages > 1 or self._links is not None:
            start, end = self.pipeline.run(self.earliest_start(launch.now + host, gpu), gpu)
            self._answer(launch, Price(host, 0, 0, 0, end), start, end)
            return
        repeats = 0 if batch.prefills or batch.routes or self._tallies or self.acceptance else int(steps) - 1
        if repeats and batch.decodes_in_window:
            repeats = min(repeats, batch.window - max([one for one in launch.rows[2::3] if one < batch.window]))
        self._tell(Price(host, gpu, slope, repeats))

    def _answer(self, launch: Launch, price: Price, start: int, end: int) -> None:
        if self.pipeline.stages > 1:
            for index in launch.rows[::3]:
                self._outcomes[index].stepped_until = end
        rows = _rows(launch) if self.logs_steps else []
        if self.open_ended:
            self._open.append((end, rows))
        elif self.logs_steps:
            self._log_step(start, end, rows)
        self._tell(price)

    def _apply(self, until: int) -> None:
        while self._events and self._events[0].at <= until:
            event = self._events.popleft()
            if isinstance(event, Tokens):
                self._take_tokens(event)
            else:
                outcome = self._outcomes[event.id]
                self._ended.append(event.id)
                outcome.preemptions = event.preemptions
                outcome.host_tokens, outcome.storage_tokens = event.host_tokens, event.storage_tokens
                status: i64 = STATUSES.index(event.status)
                self._report(outcome, leaving_status(outcome.request) if status == CANCELLED else status, event.at)

    def _take_tokens(self, event: Tokens) -> None:
        """Those that stream token after token have equal gaps, which are counted together."""
        times = [event.at, *event.later]
        streams_each = self.door.stream_interval == 1
        last_tokens: list[int] = []  # when each of them had its last
        for index, total in zip(event.ids, event.totals, strict=True):
            outcome = self._outcomes[index]
            if streams_each and self.acceptance is None and 0 < outcome.sent == total - 1:
                last_tokens.append(outcome.token_at)
                outcome.sent = outcome.generated = total + len(event.later)
                outcome.token_at = times[-1]
            else:
                self._take_each(outcome, total, times)
        if last_tokens:
            for before in dict.fromkeys(last_tokens):
                self.results.gaps.add(gap(before, event.at), 0, 1, last_tokens.count(before))
            for before, now in pairwise(times):
                self.results.gaps.add(gap(before, now), 0, 1, len(last_tokens))

    def _take_each(self, outcome: Outcome, total: int, times: list[int]) -> None:
        length = min(outcome.request.output_tokens, self.door.max_tokens(outcome.request))
        for generated, now in enumerate(times, total):
            if self._streams_itself and self.door.stream_interval > 1:  # several steps' tokens come together
                outcome.generated = generated
            else:
                self._generated(outcome, generated)
            if generated > outcome.sent:
                self._stream(outcome, now, generated == length or self._streams_itself)


def _rows(launch: Launch) -> list[Row]:
    flat = launch.rows
    return [(flat[at], flat[at + 1], flat[at + 2]) for at in range(0, len(flat), 3)]
