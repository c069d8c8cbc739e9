"""The messages between the simulation and a replica's process. Times are picoseconds, and ids the requests' indices."""

from typing import Any

from msgspec import Struct

SECOND = 10**12


class Serving(Struct):
    """What the engine's own HTTP server needs besides."""

    flags: dict[str, Any]  # its address, its names for the model, and the shape of its answers
    api_key: str | None
    local_pages: bool  # whether web pages from other sites are turned away
    time_scale: float
    filler: list[int]  # the tokens that answers are made of
    lengths: list[int]  # of answers, in turn, where the scenario gives them
    open_answer: int  # else the length of one that the client set no limit to


class Setup(Struct):
    """The first message to a replica."""

    model: str  # a folder with the config.json of a small stand-in that has the real model's context length
    flags: dict[str, Any]  # those of the user's flags that steer the scheduler, under the engine's attribute names
    device: str  # the card's name and memory, from which the engine derives its defaults
    memory_mib: int
    pages: int  # the pool, in the engine's blocks or pages; for vLLM with the null block
    page_size: int
    seed: int
    stages: int = 1
    tiers: dict[str, Any] = {}  # the sizes and rates of the cache tiers, as the engine's driver needs them
    features: dict[str, Any] = {}  # the scheduler's `Features`, as plain data
    hybrid: dict[str, Any] = {}  # the model's kinds of layer and their pools, where it has several
    serving: Serving | None = None


class Call(Struct, array_like=True, tag="call"):
    """Token ids lie above any vocabulary and fit in 31 bits. Equal texts have equal ids."""

    id: int
    arrived_at: int
    prompt: list[tuple[int, int]]  # ranges of token ids, each as (start, stop)
    answer: int  # the id of the first token to generate; the others follow it
    length: int  # if this is below `max_tokens`, the answer's last token stops it as EOS would
    max_tokens: int
    priority: int
    routing_key: str
    ignore_eos: bool = False
    accepted: list[int] = []  # under speculation: the drafts accepted by the step after so many tokens of the answer
    adapter: str = ""
    images: list[tuple[int, int, int]] = []  # key, first token, tokens
    schema: str = ""
    grammar_at: int = 0  # when that is compiled

    def prompt_ids(self) -> list[int]:
        return token_ids(self.prompt)


def token_ids(ranges: list[tuple[int, int]]) -> list[int]:
    ids: list[int] = []
    for start, stop in ranges:
        ids += range(start, stop)
    return ids


def request_name(id: int) -> str:
    """Both engines break ties by comparing names as text, and SGLang aborts every name that starts with a given one."""
    return f"{id:012}"


class Cancel(Struct, array_like=True, tag="cancel"):
    id: int


class Go(Struct, array_like=True, tag="go"):
    """The answer to Parked: nothing else arrives before `until`."""

    now: int
    until: int
    messages: list[Call | Cancel]
    decodes: bool = True  # whether it may decode; if not, it asks before it does, and this is the answer


class Tokens(Struct, array_like=True, tag="tokens"):
    at: int
    ids: list[int]
    totals: list[int]  # each request's tokens so far
    later: list[int]  # when each of them got one more; none is past the last `until`


class End(Struct, array_like=True, tag="end"):
    at: int
    id: int
    status: str
    preemptions: int
    host_tokens: int = 0  # of its cached tokens at first admission
    storage_tokens: int = 0


class Arrival(Struct, array_like=True, tag="arrival"):
    """A request has come through the engine's own HTTP server."""

    at: int
    id: int
    input_tokens: int


class Report(Struct, array_like=True, tag="report"):
    """What a scheduler on the wall clock has done since it last spoke. It is not answered."""

    events: list[Arrival | Tokens | End]


class Launch(Struct, array_like=True, tag="launch"):
    """Answered with a Price."""

    now: int
    events: list[Tokens | End]
    rows: list[int]  # id, new tokens and context with them, for each request in turn
    verifying: list[int] = []  # the requests whose new tokens after the first are drafts
    encoding: list[tuple[int, int]] = []  # a request, and the place among its images of one that vLLM encodes


class Price(Struct, array_like=True, tag="price"):
    """What a step takes. Up to `repeats` decodes of the same requests may follow unasked, each `slope` longer."""

    host: int
    gpu: int
    slope: int
    repeats: int
    end: int = 0  # given where the step does not simply follow the last: in a pipeline, or in lockstep
    forecast: bool = False  # whether the true end has to be asked for


class Waiting(Struct, array_like=True, tag="waiting"):
    """The scheduler needs the result of the step whose end was forecast as `step`. Answered with a Price."""

    now: int
    events: list[Tokens | End]
    step: int


class Parked(Struct, array_like=True, tag="parked"):
    """The scheduler is about to read its input, and cannot know yet what has arrived."""

    now: int
    events: list[Tokens | End]
    idle: bool
    wake_at: int = 0  # when an idle scheduler goes on though nothing arrives, as a copy between tiers ends
    undecided: bool = False  # it is in the middle of a pass instead, and asks whether it may decode


class Probe(Struct, array_like=True, tag="probe"):
    """A router's question, which may come before a Go or a Price. Answered with a Reading."""

    at: int
    prompt: list[tuple[int, int]]  # as a Call's, or empty


class Reading(Struct, array_like=True, tag="reading"):
    queued: int
    kv_usage: float
    cached: int
    host: int = 0  # the tokens after those that the host tier has


class Transfer(Struct, array_like=True, tag="transfer"):
    """A call of the simulation's links between cache tiers, by the method's name. Answered with a number."""

    now: int
    what: str
    numbers: list[int]


class Failure(Struct, array_like=True, tag="failure"):
    message: str
