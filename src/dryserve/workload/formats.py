"""The published trace formats, told apart by their columns."""

from typing import Any

from msgspec import Struct

from dryserve.errors import InputError, did_you_mean
from dryserve.workload.files import Page, plain
from dryserve.workload.spec import WorkloadSpec


class Format(Struct, frozen=True):
    name: str
    # A file is of this format if it has all of these columns.
    marks: tuple[str, ...]
    # Role -> column, for the roles of `columns` and for the two that hold text: prompt and conversation.
    columns: dict[str, str]
    # The unit of numeric times, and the usual tokens in a hashed block.
    unit: str | None = None
    block_size: int = 512


def _format(name: str, marks: str, unit: str | None, block_size: int = 512, **columns: str) -> Format:
    return Format(name, tuple(map(plain, marks.split())), columns, unit, block_size)


_HASHED = {"arrival": "timestamp", "input": "input_length", "output": "output_length", "hash_ids": "hash_ids"}
MOONCAKE = _format("Mooncake", "input_length output_length", "ms", 512, **_HASHED)
_FORMATS = (
    _format("Bailian", "chat_id input_length output_length", "s", 16, **_HASHED),
    MOONCAKE,
    _format(
        "Azure",
        "contexttokens generatedtokens",
        None,
        arrival="TIMESTAMP",
        input="ContextTokens",
        output="GeneratedTokens",
    ),
    _format(
        "Vidur",
        "num_prefill_tokens num_decode_tokens",
        "s",
        arrival="arrived_at",
        input="num_prefill_tokens",
        output="num_decode_tokens",
    ),
    _format(
        "BurstGPT",
        "request_tokens response_tokens",
        "s",
        arrival="Timestamp",
        input="Request tokens",
        output="Response tokens",
        session="Session ID",
    ),
    _format(
        "LLMServingSim",
        "input_toks output_toks",
        "ns",
        1,
        arrival="arrival_time_ns",
        input="input_toks",
        output="output_toks",
        hash_ids="input_tok_ids",
    ),
    _format("ShareGPT", "conversations", None, conversation="conversations"),
    _format("ShareGPT", "conversation", None, conversation="conversation"),
    _format("SGLang autobench", "prompt", "ms", arrival="timestamp", prompt="prompt"),
    _format("SGLang autobench", "messages", "ms", arrival="timestamp", prompt="messages"),
)

# A published format's row may have these too, at its top or in the body that autobench passes on.
USUAL_NAMES = {
    "adapter": ("adapter", "lora_path", "lora_name"),
    "images": ("images", "image", "image_data"),
    "schema": ("schema", "response_format", "json_schema", "structured_outputs", "guided_json", "regex", "ebnf"),
    "n": ("n",),
}
_MEANINGS = {"schema": "grammar for structured output", "n": "number of answers"}
BODIES = ("extra_request_body", "extra_body", "sampling_params")

# Their calls wait on one another, so reading them as independent requests would give wrong answers.
WEKA = "a WEKA session"
AIPERF = "an AIPerf session trace"
SERVINGSIM = "an LLMServingSim session trace"
OTEL = "an OpenTelemetry trace"
RECORDING = "a recording"
_PROGRAMS = (
    (RECORDING, "dryserve_record"),
    (WEKA, "requests block_size"),
    (WEKA, "requests hash_id_scope"),
    (AIPERF, "session_id input_length"),
    (AIPERF, "session_id text_input"),
    (AIPERF, "delay input_length"),
    (SERVINGSIM, "sub_requests"),
    (OTEL, "spans"),
    (OTEL, "resourceSpans"),
    (OTEL, "span_id attributes"),
)
# These can be read either way, as `chain_turns` says.
BAILIAN_CHAINS = "a Bailian trace"
SHAREGPT = "a ShareGPT file"
SESSION_LOG = "a log of sessions"


class HoldsPrograms(InputError):
    """The trace is for `sessions.open.survey_programs`."""

    def __init__(self, path: str, kind: str) -> None:
        super().__init__(f"{path}: this is {kind}, whose calls depend on one another. Keep one kind a folder.")
        self.kind = kind


class HasNoTimes(InputError):
    def __init__(self, path: str | None, or_else: str = "") -> None:
        super().__init__(
            f"{path}: the trace has no arrival times. Give workload.rate or workload.concurrency{or_else}."
        )


def chained_kind(page: Page, found: Format, spec: WorkloadSpec) -> str | None:
    """The kind of a trace whose turns are to wait on one another."""
    if spec.chain_turns is False:
        return None
    if found.name == "Bailian" and plain("parent_chat_id") in map(plain, page.names()):
        return BAILIAN_CHAINS
    if found.name == "ShareGPT":
        return SHAREGPT
    if spec.chain_turns and not {"session", "duration"} <= found.columns.keys():
        raise InputError(f"{page.path}: workload.chain_turns needs columns.session and columns.duration.")
    return SESSION_LOG if spec.chain_turns else None


def recognise(page: Page, spec: WorkloadSpec) -> Format:
    """The format of a file, given its first page, with the columns that it has and those that the user named."""
    names = {plain(name) for name in page.names()}
    roles = spec.roles()
    known = next((known for known in _FORMATS if names.issuperset(known.marks)), None)
    program = next((kind for kind, marks in _PROGRAMS if names.issuperset(map(plain, marks.split()))), None)
    if "input" in roles and "output" in roles:
        # Naming a published format's own columns leaves it that format.
        if program or known is None or plain(known.columns.get("input", "")) != plain(roles["input"]):
            return Format("log", (), roles)
    elif program:
        raise HoldsPrograms(page.path, program)
    # A gateway's log may hold the prompt too, beside token counts that are better than any estimate.
    if known is None or ("prompt" in known.columns and _counts_tokens(names)):
        raise InputError(
            f"{page.path}: not a trace format that dryserve knows. Its columns are {_listed(page)}. Name the input "
            "and output token counts, as in workload.columns: {arrival: time, input: tokens_in, output: tokens_out}."
        )
    columns = {role: name for role, name in known.columns.items() if plain(name) in names}
    retimed = "end" in roles or roles.get("arrival", columns.get("arrival")) != columns.get("arrival")
    if retimed:
        columns.pop("arrival", None)
    return Format(known.name, (), columns | roles, None if retimed else known.unit, known.block_size)


def extra_cells(page: Page, found: Format, spec: WorkloadSpec, notes: dict[str, str]) -> dict[str, list[Any]]:
    """By role, the cells of the page's adapter, images, schema and n, for those that it has and no key replaces."""
    columns = {role: page.column(found.columns[role]) for role in USUAL_NAMES if role in found.columns}
    if found.name == "log":
        return columns
    present = {plain(name) for name in page.names()}
    bodies = [body for body in BODIES if plain(body) in present]
    for role, names in USUAL_NAMES.items():
        paths = [name for name in names if plain(name) in present]
        paths += [f"{body}.{name}" for body in bodies for name in names]
        if paths and role not in columns and not spec.draws(role):
            rows = zip(*map(page.column, paths), strict=True)
            columns[role] = [next((cell for cell in row if cell not in (None, "")), None) for row in rows]
            if role in paths and role in ("schema", "n"):  # The name may mean something else.
                notes[role] = f"The trace's column {role} is read as each request's {_MEANINGS[role]}."
    return columns


def needed(spec: WorkloadSpec) -> list[str] | None:
    """The columns that a log may be read for, or None if any may be. They leave out the bulk of most logs: text."""
    roles = spec.roles()
    if "input" not in roles or "output" not in roles:
        return None
    published = [name for known in _FORMATS if "input" in known.columns for name in known.columns.values()]
    published += [*BODIES, *(name for names in USUAL_NAMES.values() for name in names)]
    return [*roles.values(), *(spec.where or ()), str(spec.max_tokens), *published, "chat_id", "parent_chat_id"]


def _counts_tokens(names: set[str]) -> bool:
    if not names.isdisjoint(map(plain, ("prompt_len", "output_len"))):
        return False
    others = names.difference(map(plain, ("max_tokens", "max_completion_tokens", "completion_tokens")))
    return any("token" in name or name in ("usage", "response") for name in others)


def _listed(page: Page) -> str:
    names = page.names()
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")


def no_such_column(page: Page, key: str, name: str) -> InputError:
    nested = [
        f"{outer}.{inner}"
        for outer, value in ({} if page.header else page.records[0]).items()
        if isinstance(value, dict)
        for inner in value
    ]
    hint = did_you_mean(name, page.names() + nested)
    return InputError(f"{page.path}: workload.{key} names {name!r}, but the columns are {_listed(page)}.{hint}")
