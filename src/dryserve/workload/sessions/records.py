"""What the readers of nested records have in common."""

from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, TypeVar

import msgspec

from dryserve.errors import InputError
from dryserve.workload.asked import Asked
from dryserve.workload.extra_columns import ExtraColumns
from dryserve.workload.files import Page, read_files, trace_files
from dryserve.workload.formats import Format, extra_cells
from dryserve.workload.limits import MAX_TOKENS
from dryserve.workload.reader import select
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support

T = TypeVar("T")
Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]


class Records:
    """`takes` are the keys, of those that only some traces take, that apply to this kind."""

    def __init__(
        self, spec: WorkloadSpec, kind: str, takes: tuple[str, ...] = (), support: Support | None = None
    ) -> None:
        assert spec.trace is not None
        keys = ("columns", "time_unit", "block_size", "shared_prefix", "chain_turns")
        spec.check_takes(kind, tuple(key for key in keys if key not in takes))
        self.spec = spec
        self.kind = kind
        self.files = trace_files(spec.trace)
        self.notes: dict[str, str] = {}
        self.extras = ExtraColumns(spec, support or Support(), self.notes)
        self._page: Page | None = None
        self._asked: list[Asked] = []

    def __iter__(self) -> Iterator[tuple[Page, int]]:
        with closing(read_files(self.files, None)) as pages:
            for page in pages:
                if page.header is not None:
                    raise InputError(f"{page.path}: {self.kind} must be JSON. For your own log, use workload.columns.")
                select(page, self.spec)
                for at in range(len(page.records)):
                    yield page, at

    def asked(self, page: Page, at: int) -> Asked | None:
        """The record's adapter, images, schema and n. Its images are not among its tokens."""
        if page is not self._page:
            columns = extra_cells(page, Format(self.kind, (), {}), self.spec, self.notes)
            self._page = page
            self._asked = self.extras.read(page, columns, [0] * len(page.records), False) if columns else []
        return self._asked[at] if self._asked else None

    def typed(self, page: Page, at: int, struct: type[T], value: object = None) -> T:
        """The record, or a value within it."""
        try:
            return msgspec.convert(page.records[at] if value is None else value, struct, strict=False)
        except (msgspec.ValidationError, RecursionError) as error:
            raise page.error(at, f"not valid in {self.kind} ({error}). Correct or remove it.") from None
