"""Reading a YAML file into plain data, with the line of each key."""

import re
from collections.abc import Iterator
from typing import Any

from dryserve.errors import InputError
from dryserve.files import read_text
from dryserve.scenario.secrets import shown_name

MOST_MIB = 1
MAX_DEPTH = 32
MAX_VALUES = 100_000

KeyPath = tuple[str, ...]

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Plain(str):
    """An unquoted scalar. Whether `0.10` is a number or a release depends on its key, so it stays text until then."""

    __slots__ = ()


def fold(name: str) -> str:
    """The spelling in which names are compared."""
    return name.strip().lower().replace("-", "_")


def scalar(text: str) -> Any:
    """What unquoted text means where nothing is known of its key. Unlike in YAML 1.1, `010` is ten and `no` a word."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lstrip("+-.")[:1].isdigit() and len(text) < 100:
        for number in (int, float):
            try:
                return number(text)
            except ValueError:
                pass
    return str(text)


def untyped(value: Any) -> Any:
    """`value` with each `Plain` in it replaced by what it means."""
    if isinstance(value, dict):
        return {key: untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    return scalar(value) if isinstance(value, Plain) else value


def read_settings(path: str) -> str:
    return read_text(path, MOST_MIB, "a file of settings")


def read_mapping(path: str) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """The file's keys, and the line of each by its path of folded names."""
    data, lines = parse_yaml(read_settings(path), path)
    if not isinstance(data, dict):
        found = "is empty" if untyped(data) is None else "holds no keys"
        raise InputError(f"{path}: {found}. Write one `key: value` a line, with a blank after the colon.")
    return data, lines


def parse_yaml(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    import yaml

    # What comes along when a scenario is copied from a web page or a chat.
    text = re.sub(r"(?m)^```.*", "", text.replace("\N{NO-BREAK SPACE}", " "))
    builder = _Builder(yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)), text, name)
    try:
        return builder.document(), builder.lines
    except yaml.YAMLError as error:
        raise InputError(_syntax_message(error, text, name)) from None


def _syntax_message(error: Any, text: str, name: str) -> str:
    """Built from the error's parts, because its own text quotes the line, and the line may hold a key."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        line = text.encode().count(b"\n", 0, getattr(error, "position", 0)) + 1
        return f"{name}:{line}: holds a control character. Save the file as plain UTF-8 text."
    source = "".join(text.split("\n")[mark.line : mark.line + 1])
    if re.match(r" *\t", source):
        return f"{name}:{mark.line + 1}: is indented with a tab, which YAML forbids. Use spaces."
    start = error.context_mark
    begun = f" in what starts on line {start.line + 1}" if start and start.line != mark.line else ""
    return (
        f"{name}:{mark.line + 1}: is not valid YAML: {error.problem}{begun}. Check the indentation and the quotes. "
        "A command that has several lines, `: ` or ` #` in it goes on indented lines under `serve: |`."
    )


class _Builder:
    """Builds from the parser's events, so that limits apply before the work is done and no tag constructs anything."""

    def __init__(self, events: Iterator[Any], text: str, name: str) -> None:
        self.events = events
        self.text = text
        self.name = name
        self.lines: dict[KeyPath, int] = {}
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many values it expands to, and how deep
        self.values = 0
        self.deepest = 0

    def document(self) -> Any:
        data = None
        for event in self.events:
            if _kind(event) == "DocumentStart":
                value = self.value(next(self.events), ())
                if value != "" and data is not None:
                    raise self.error(event, "starts a second document. Keep one in a file.")
                data = data if value == "" else value
        return data

    def error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.name}:{event.start_mark.line + 1}: {message}")

    def count(self, event: Any, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if self.values > MAX_VALUES:
            raise self.error(event, f"holds more than {MAX_VALUES:,} values, counting those that aliases repeat.")
        if depth > MAX_DEPTH:
            raise self.error(event, f"is nested more than {MAX_DEPTH} levels deep.")

    def value(self, event: Any, path: KeyPath) -> Any:
        kind = _kind(event)
        if kind == "Alias":
            if event.anchor not in self.anchors:
                raise self.error(event, "has an alias (*) of no earlier anchor (&). Put text like this in quotes.")
            value, values, depth = self.anchors[event.anchor]
            self.count(event, values, len(path) + depth)
            return value
        before = self.values
        self.count(event, 1, len(path))
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            raise self.error(event, "has a YAML tag (!), which means nothing here. Remove it.")
        if kind == "Scalar":
            value = self.scalar(event)
            self.count(event, len(value) // 100, len(path))  # so that aliases cannot multiply a long text either
        elif kind == "SequenceStart":
            value = [self.value(item, (*path, "")) for item in self.until("SequenceEnd")]
        else:
            value = self.mapping(path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before, self.deepest - len(path)
        return value

    def until(self, end: str) -> Iterator[Any]:
        while _kind(event := next(self.events)) != end:
            yield event

    def scalar(self, event: Any) -> str:
        if event.style == ">" and "#" in event.value:
            # Folded onto one line, a shell comment would swallow the flags on the lines below it.
            return self.text[event.start_mark.index : event.end_mark.index].partition("\n")[2]
        return str(event.value) if event.style or event.tag else Plain(event.value)

    def mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self.until("MappingEnd"):
            if _kind(event) != "Scalar":
                raise self.error(event, "has a list or mapping where a key belongs. Put text like this in quotes.")
            key = event.value
            inner = (*path, fold(key))
            if key in own:
                raise self.error(event, f"{shown_name(key)} is also on line {self.lines[inner]}. Keep one of the two.")
            self.lines[inner] = event.start_mark.line + 1
            value = self.value(next(self.events), inner)
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self.error(event, "<< takes a mapping, or a list of mappings.")
                for name, item in source.items():
                    merged.setdefault(name, item)
        return merged | own


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")
