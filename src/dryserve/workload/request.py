"""The Workload seam: requests whose text has an identity but no tokens."""

from typing import Any

from mypy_extensions import i64, mypyc_attr


class Run:
    """A text that equals its parent's before token `start`, and is its own from there on, without end.

    Two requests share exactly the tokens on which their runs agree, so a reader has to return the same object for the
    same continuation of the same prefix. Runs never change or split: a text may branch off its parent anywhere past
    the parent's own start. A run lives as long as a request, a cache or a reader refers to it.
    """

    def __init__(self, parent: "Run | None" = None, start: i64 = 0) -> None:
        self.parent = parent
        self.start = start
        self.depth: i64 = 0 if parent is None else parent.depth + 1
        self.sent: i64 = 0  # up to which token it has been part of a request
        self.answers: i64 = 0  # how many requests have this run as their text
        self.label: i64 = -1  # what a router hashes in place of its tokens
        self.sent_to = 0  # a bit for each replica to which a router that reads caches has sent it
        self.versions: Versions | None = None
        self._pairs: Run | None = None

    def pairs(self) -> "Run":
        """The text whose tokens are this one's neighbouring pairs. It branches off a token earlier."""
        unpaired = []
        run: Run | None = self
        while run is not None and run._pairs is None:
            unpaired.append(run)
            run = run.parent if run.start > 1 else None
        pairs = None if run is None else run._pairs
        for one in reversed(unpaired):
            pairs = one._pairs = Run(pairs, max(one.start - 1, 0))
        assert pairs is not None
        return pairs

    def lineage(self) -> "list[Run]":
        """The runs that make up this text, from the first token on; each is at the index of its depth."""
        runs = [self]
        run = self.parent
        while run is not None:
            runs.append(run)
            run = run.parent
        runs.reverse()
        return runs

    def at(self, token: i64) -> "Run":
        """The run that holds this text's given token. Two texts agree up to a token if they give the same run."""
        run = self
        while run.start > token:
            assert run.parent is not None
            run = run.parent
        return run


class Program:
    """Calls that make up one task, such as a conversation or an agent's run. Some wait for others."""

    def __init__(self, calls: i64) -> None:
        self.calls = calls  # that have not ended
        self.number: i64 = -1  # these are set as it runs
        self.started_at = 0
        self.failed = False


class Image:
    """It is `tokens` of a prompt, from `start` on. Equal images have equal keys."""

    def __init__(self, key: i64, width: i64, height: i64, start: i64, tokens: i64, named: bool = True) -> None:
        self.key = key
        self.width = width
        self.height = height
        self.start = start
        self.tokens = tokens
        self.named = named  # whether texts that share nothing else may have it too


class Versions:
    """What a reader has made of a run under adapters and with images."""

    def __init__(self) -> None:
        self.runs: dict[tuple[Run | str, int, int], Run] = {}  # the one used longest ago comes first
        self.images: list[Image] = []  # that start in this run


class Route:
    """`choices` is an array of the experts of a request's tokens, by token, layer and pick.

    `traffic` has such an array for each recorded workload of the run, and is one list for all their requests.
    """

    def __init__(self, choices: Any, traffic: list[Any]) -> None:
        self.choices = choices
        self.traffic = traffic


class Extras:
    """What a request has besides text. Its runs already tell adapters and images apart."""

    def __init__(self, adapter: str = "", images: list[Image] | None = None, schema: str = "") -> None:
        self.adapter = adapter
        self.images = images or []  # in the prompt's order
        self.schema = schema  # names the grammar of its answer
        self.route: Route | None = None


class Request:
    """One call. Its prompt is the first `input_tokens` of `text`, and its answer the `output_tokens` after them.

    A later prompt may contain that answer, but no two requests generate the same tokens of the same run.
    """

    def __init__(
        self, index: i64, arrival_ns: i64, text: Run, input_tokens: i64, output_tokens: i64, max_tokens: i64
    ) -> None:
        self.index = index
        self.arrival_ns = arrival_ns
        self.text = text
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.max_tokens = max_tokens
        self.priority: i64 = 0  # as the client sends it; the engine decides which way it counts
        self.routing_key = ""
        self.extras: Extras | None = None
        self.samples: i64 = 1  # the answers that it asks for
        self.patience_ns: i64 = 0  # how long after sending it the client leaves; 0 if it never does
        self.cancels = False  # whether it then leaves by choice, and not for a timeout
        self.group: i64 = 0  # its place among the traffic's classes
        self.program: Program | None = None
        # A call that waits for others is sent `delay_ns` after the last of them ends, and not before `arrival_ns`.
        self.followers: list[Request] | None = None
        self.waits_for: i64 = 0
        self.delay_ns: i64 = 0
        # These are set as it is sent.
        self.source: Workload | None = None
        self.ignore_eos = False
        self.sent_at = -1
        text.answers += 1

    def then(self, follower: "Request") -> None:
        """Make a call wait for this one."""
        if self.followers is None:
            self.followers = []
        self.followers.append(follower)
        follower.waits_for += 1

    def note_sent(self) -> i64:
        """Returns how much of the prompt earlier requests have had."""
        run: Run | None = self.text
        end = self.input_tokens + self.output_tokens
        while run is not None:
            known = min(run.sent, end)
            run.sent = max(run.sent, end)
            if known > run.start:
                return min(known, self.input_tokens)
            end = run.start
            run = run.parent
        return 0

    def prompt_only(self) -> "Request":
        """What a prefill replica is sent."""
        tokens = min(self.output_tokens, 1)
        prompt = Request(self.index, self.arrival_ns, self.text, self.input_tokens, tokens, min(self.max_tokens, 1))
        self.text.answers -= 1
        prompt.priority, prompt.routing_key, prompt.program = self.priority, self.routing_key, self.program
        prompt.patience_ns, prompt.cancels, prompt.extras = self.patience_ns, self.cancels, self.extras
        prompt.group, prompt.ignore_eos, prompt.sent_at = self.group, self.ignore_eos, self.sent_at
        return prompt


@mypyc_attr(allow_interpreted_subclasses=True)
class Workload:
    """Requests in order of arrival, the first at time 0.

    Their indices are 0 to n - 1 in the workload's own order, which for an unsorted trace is not that of arrival.
    With a `concurrency` above 0 the loop is closed: arrival times are ignored, and each finish starts the next request.
    One that `has_programs` gives only each program's first call, and its requests are numbered as they are sent.
    """

    def __init__(self, concurrency: int, ignore_eos: bool, knows_prefixes: bool) -> None:
        self.concurrency = concurrency
        self.ignore_eos = ignore_eos
        self.knows_prefixes = knows_prefixes
        self.has_programs = False
        self.has_routes = False  # whether its requests have recorded experts
        self.notes: list[str] = []

    def take(self) -> list[Request]:
        """The next requests, at most a few thousand; none once the workload has ended."""
        raise NotImplementedError

    def progress(self) -> float:
        """The share of the workload taken so far, from 0 to 1."""
        raise NotImplementedError


class TrafficClass:
    """`slo` has the keys of the scenario's, which holds for a class with none."""

    def __init__(self, name: str, slo: dict[str, float] | None = None) -> None:
        self.name = name
        self.slo = slo


class Traffic:
    """Workloads that run side by side, their requests then numbered as they are sent. `classes` may be empty."""

    def __init__(self, workloads: list[Workload], classes: list[TrafficClass]) -> None:
        self.workloads = workloads
        self.classes = classes
