"""A trace's files as batches of checked columns, in the order of the files."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from dryserve.errors import InputError
from dryserve.workload import cells
from dryserve.workload.asked import Asked
from dryserve.workload.blocks import check_blocks, fitting_size
from dryserve.workload.files import Page, plain, read_files, trace_files
from dryserve.workload.formats import (
    Format,
    HasNoTimes,
    HoldsPrograms,
    chained_kind,
    extra_cells,
    needed,
    no_such_column,
    recognise,
)
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.times import TimeColumns, unit_in_name

if TYPE_CHECKING:
    from dryserve.workload.extra_columns import ExtraColumns

_SUMMARY_ROW = r"(?i)((grand|sub) ?)?totals?:?|sum:?|average:?|mean:?"


class Batch:
    """Columns of equal length; one that the trace lacks is empty."""

    def __init__(self, inputs: list[int], outputs: list[int], ids: list[list[int]]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.ids = ids
        self.times: list[int] = []
        self.durations: list[int] = []
        self.chats: list[str] = []
        self.parents: list[str] = []
        self.cached: list[int] = []
        self.caps: list[int] = []
        self.sessions: list[str] = []
        self.classes: list[str] = []
        self.keys: list[str] = []
        self.priorities: list[int] = []
        self.timeouts: list[int] = []
        self.asked: list[Asked] = []

    def cells(self) -> int:
        return 3 * len(self.inputs) + sum(map(len, self.ids)) + sum(map(Asked.cells, self.asked))


class Reader:
    """Settles format, block size and time units on the first rows, and holds all later rows to them."""

    def __init__(self, spec: WorkloadSpec, support: Support, chained: bool = False) -> None:
        assert spec.trace is not None
        self.chained = chained
        self.spec = spec
        self.path = spec.trace
        self.files = trace_files(spec.trace)
        self.format = Format("", (), {})
        self.block_size = 0
        self.times: TimeColumns | None = None
        self.unseen: dict[str, InputError] = {}
        self.notes: dict[str, str] = {}
        self.dropped = 0
        self.support = support
        self.extras: ExtraColumns | None = None
        self.spellings = {name.casefold(): name for name in spec.classes or ()}

    def batches(self) -> Iterator[Batch]:
        left = self.spec.limit
        self.dropped = 0
        totals = _Totals()
        with closing(read_files(self.files, needed(self.spec))) as pages:
            for page in self._selected(pages):
                if left is not None and left < len(page.records) and "conversation" not in self.format.columns:
                    page.keep(range(left))
                batch = self._batch(page, left)
                if not batch.inputs:
                    continue
                if page.header:
                    totals.check(page, batch)
                yield batch
                if left is not None and (left := left - len(batch.inputs)) == 0:
                    return

    def check_complete(self, count: int) -> None:
        """What can be judged only after a whole pass."""
        for error in self.unseen.values():
            raise error
        if count == 0:
            cause = "no row matches workload.where" if self.spec.where and self.format.name else "it holds no requests"
            raise InputError(f"{self.path}: {cause}.")
        if self.spec.time_unit and not (self.times and self.times.uses_time_unit):
            raise InputError(f"{self.path}: its times state their own unit, so remove workload.time_unit.")
        check_size_used(self.spec, self.extras)
        if self.dropped:
            self.notes["dropped"] = f"{self.dropped:,} conversations with no question and answer were left out."

    def _selected(self, pages: Iterator[Page]) -> Iterator[Page]:
        begun = ""
        for page in pages:
            if not page.records:
                continue
            if page.path != begun:
                self._begin_file(page)
                begun = page.path
            for name in list(self.unseen):
                if _has(page, name):
                    del self.unseen[name]
            select(page, self.spec)
            if page.records:
                yield page

    def _begin_file(self, page: Page) -> None:
        found = recognise(page, self.spec)
        if not self.chained and (kind := chained_kind(page, found, self.spec)):
            raise HoldsPrograms(page.path, kind)
        if not self.format.name:
            self.format = found
            self._check_keys(page)
        elif found != self.format:
            raise InputError(f"{page.path}: its columns differ from those of {self.files[0]}. Keep one kind a folder.")

    def _check_keys(self, page: Page) -> None:
        spec, columns = self.spec, self.format.columns
        named = [(f"columns.{role}", name) for role, name in spec.roles().items()]
        named += [("where", name) for name in spec.where or ()]
        named += [("max_tokens", spec.max_tokens)] if isinstance(spec.max_tokens, str) else []
        for key, name in named:
            if not _has(page, name):
                # A JSON record may leave out an optional field, so a later one can still have it.
                self.unseen[name] = no_such_column(page, key, name)
                if page.header or key in ("columns.input", "columns.output", "columns.arrival", "columns.end"):
                    raise self.unseen[name]
        if "arrival" not in columns and "end" not in columns and not spec.replaces_times:
            raise HasNoTimes(self.path, ", or name the column in workload.columns.arrival")
        if spec.block_size and "hash_ids" not in columns:
            raise InputError(f"{self.path}: the trace has no hash ids, so remove workload.block_size.")
        exact = not columns.keys().isdisjoint(("hash_ids", "prompt", "conversation"))
        if spec.shared_prefix and (exact or "cached" in columns):
            raise InputError(f"{self.path}: the trace says what its prompts share, so remove workload.shared_prefix.")
        unused = ["cached"] if self.chained else ["cached", "session"]
        unused += [] if "hash_ids" in columns else ["input", "output"]
        for role in unused if exact else ():
            if role in spec.roles():
                raise InputError(f"{self.path}: the trace gives its prompts, so remove workload.columns.{role}.")

    def _batch(self, page: Page, most: int | None) -> Batch:
        columns = self.format.columns
        batch = self._counted(page) if "input" in columns else self._written(page, most)
        if not batch.inputs:
            return batch
        self._add_times(page, batch)
        if self.chained and self.format.name == "Bailian":
            batch.chats, batch.parents = cells.labels(page, "chat_id"), cells.labels(page, "parent_chat_id")
        if name := columns.get("session"):
            batch.sessions = cells.labels(page, name)
        if name := columns.get("cached"):
            batch.cached = cells.counts(page, name, page.column(name), True)
            for at, cached in enumerate(batch.cached):
                if cached > batch.inputs[at]:
                    problem = f"{name} ({cached}) is above {columns['input']} ({batch.inputs[at]})"
                    raise page.error(at, f"{problem}, which must count the whole prompt, cached tokens included.")
        if isinstance(self.spec.max_tokens, str):
            batch.caps = cells.counts(page, self.spec.max_tokens, page.column(self.spec.max_tokens), True)
        self._add_clients(page, batch)
        self._add_extras(page, batch)
        return batch

    def _add_extras(self, page: Page, batch: Batch) -> None:
        columns = extra_cells(page, self.format, self.spec, self.notes)
        if "prompt" in self.format.columns and "images" not in self.format.columns and not self.spec.draws("images"):
            from dryserve.workload.prompts import message_images

            if any(parts := message_images(page)):
                listed = columns.get("images", parts)
                columns["images"] = [part or cell for part, cell in zip(parts, listed, strict=True)]
        if not columns:
            return
        from dryserve.workload.extra_columns import ExtraColumns

        self.extras = self.extras or ExtraColumns(self.spec, self.support, self.notes)
        batch.asked = self.extras.read(page, columns, batch.inputs, "input" in self.format.columns)

    def _add_times(self, page: Page, batch: Batch) -> None:
        """The waits within a program count even where its start is replaced."""
        columns = self.format.columns
        self.times = self.times or TimeColumns(self.spec, self.format, self.block_size)
        if ("arrival" in columns or "end" in columns) and (self.chained or not self.spec.replaces_times):
            batch.times = self.times.arrivals(page)
        if "duration" in columns and self.chained:
            batch.durations = self.times.durations(page)

    def _add_clients(self, page: Page, batch: Batch) -> None:
        columns = self.format.columns
        if name := columns.get("routing_key", "routing_key" if "prompt" in columns else None):
            batch.keys = cells.labels(page, name)
        if name := columns.get("class"):
            batch.classes = [self._class(label or "unclassified") for label in cells.labels(page, name)]
        if name := columns.get("priority"):
            batch.priorities = cells.priorities(page, name, page.column(name))
        if name := columns.get("timeout"):
            batch.timeouts = cells.timeouts_ns(page, name, page.column(name), unit_in_name(name) or "s")

    def _class(self, name: str) -> str:
        """Whatever its letter case, as `workload.classes` spells it, or else as the first row did."""
        return name if name in (self.spec.classes or ()) else self.spellings.setdefault(name.casefold(), name)

    def _counted(self, page: Page) -> Batch:
        columns = self.format.columns
        inputs = cells.counts(page, columns["input"], page.column(columns["input"]), False)
        outputs = cells.counts(page, columns["output"], page.column(columns["output"]), False)
        name = columns.get("hash_ids")
        if name is None:
            return Batch(inputs, outputs, [])
        ids = cells.id_lists(page, name, [[] if value is None or value == "" else value for value in page.column(name)])
        if not self.block_size:
            self.block_size = self.spec.block_size or fitting_size(self.path, inputs, ids, self.format.block_size)
        for at, blocks in enumerate(ids):
            check_blocks(page, at, blocks, inputs[at], self.block_size, "workload.block_size")
        return Batch(inputs, outputs, ids)

    def _written(self, page: Page, most: int | None) -> Batch:
        from dryserve.workload import prompts

        name = self.format.columns.get("conversation")
        if not self.block_size:
            self.block_size = 1 if name is None and prompts.holds_token_ids(page) else prompts.TEXT_BLOCK
        if self.block_size > 1:
            self.notes["estimated"] = prompts.ESTIMATED
        if name is None:
            inputs, outputs, ids = prompts.autobench(page, self.block_size == 1)
        else:
            inputs, outputs, ids, dropped = prompts.first_exchanges(page, name, most)
            self.dropped += dropped
        return Batch(inputs, outputs, ids)


class _Totals:
    """A spreadsheet's last rows may sum up the others, and would pass for huge requests."""

    def __init__(self) -> None:
        self.path = ""
        self.rows = self.inputs = self.outputs = 0  # of that file so far

    def check(self, page: Page, batch: Batch) -> None:
        if page.path != self.path:
            self.path, self.rows, self.inputs, self.outputs = page.path, 0, 0, 0
        self.rows += len(batch.inputs)
        self.inputs += sum(batch.inputs)
        self.outputs += sum(batch.outputs)
        last = len(batch.inputs) - 1
        if self.rows > 3 and 0 < self.inputs == 2 * batch.inputs[-1] and self.outputs == 2 * batch.outputs[-1]:
            raise page.error(last, "it holds the totals of the rows above. Remove it.")
        for at in range(max(0, last - 3), last + 1) if not batch.times else ():
            label = page.records[at][0].strip()
            if re.fullmatch(_SUMMARY_ROW, label) and [row[0].strip() for row in page.records].count(label) == 1:
                raise page.error(at, f"the row {label!r} sums up others, and is no request. Remove it.")


def check_size_used(spec: WorkloadSpec, extras: "ExtraColumns | None") -> None:
    if spec.images is not None and not spec.draws("images") and not (extras and extras.uses_size):
        raise InputError(
            f"{spec.trace}: it has no image that lacks a size. Remove workload.images, or add images with its count."
        )


def select(page: Page, spec: WorkloadSpec) -> None:
    """Keeps the records that match `where`."""
    for name, wanted in (spec.where or {}).items():
        allowed = {_comparable(value) for value in (wanted if isinstance(wanted, list) else [wanted])}
        texts = list(map(str, page.column(name)))
        matching = {text for text in set(texts) if _comparable(text) in allowed}
        page.keep([at for at, text in enumerate(texts) if text in matching])


def _has(page: Page, name: str) -> bool:
    return plain(name) in map(plain, page.names()) or any(value is not None for value in page.column(name))


def _comparable(value: object) -> str:
    """CSV cells are text, so 200 has to equal "200" and "200.0", and true "True"."""
    text = cells.label(value).lower()
    whole, dot, fraction = text.partition(".")
    if dot and whole.lstrip("-").isdigit() and fraction.isdigit():
        return text.rstrip("0").rstrip(".")
    return text
