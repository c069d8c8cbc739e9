"""AIPerf's `mooncake_trace` with sessions, where a later turn lists only its new tokens."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from dryserve.errors import InputError
from dryserve.workload import prompts
from dryserve.workload.asked import Asked
from dryserve.workload.blocks import POWERS_OF_TWO, check_blocks
from dryserve.workload.limits import MAX_IMAGES
from dryserve.workload.scripts import Call, Script, grouped
from dryserve.workload.sessions.records import Records, Time, Tokens
from dryserve.workload.survey import Kept

_BLOCK_SIZES = (512, *POWERS_OF_TWO)
_CELLS_A_ROW = 8


class _Row(Struct):
    output_length: Tokens
    input_length: Tokens | None = None
    text_input: str | None = None
    session_id: str | int | None = None
    hash_ids: list[int] | None = None
    timestamp: Time | None = None
    delay: Time | None = None


class Sessions:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.block_size = records.spec.block_size or 0
        self.rows = Kept(self._rows, _cells)
        self.sizes = Counter(name for name, _ in self.rows)

    def scripts(self) -> Iterator[Script]:
        for name, rows in grouped(self.rows, self.sizes):
            calls: list[Call] = []
            for row, asked in rows:
                start = round((row.timestamp or 0) * 1e6)
                call = Call(row.input_length or 0, row.output_length, start)
                if calls:
                    timed = row.delay is None and row.timestamp is not None
                    call.continues(calls[-1], None if timed else max(0, round((row.delay or 0) * 1e6)))
                    call.start = start if timed else calls[-1].start
                else:
                    call.ids = row.hash_ids or []
                call.asked = _with_earlier(asked, calls[-1]) if calls else asked
                if call.asked is not None and len(call.asked.pictures) > MAX_IMAGES:
                    raise InputError(f"{self.records.spec.trace}: session {name[:60]} has over {MAX_IMAGES:,} images.")
                calls.append(call)
            yield Script(name, calls, self.block_size)

    def _rows(self) -> Iterator[tuple[str, tuple[_Row, Asked | None]]]:
        for page, at in self.records:
            row = self.records.typed(page, at, _Row)
            if row.input_length is None:
                if row.text_input is None:
                    raise page.error(at, "it has neither input_length nor text_input. Correct or remove it.")
                row.input_length = prompts.count_tokens(row.text_input.encode())
                self.records.notes["estimated"] = prompts.ESTIMATED
            row.text_input = None
            if row.hash_ids:
                fitting = (size for size in _BLOCK_SIZES if -(-row.input_length // size) == len(row.hash_ids))
                self.block_size = self.block_size or next(fitting, _BLOCK_SIZES[0])
                check_blocks(page, at, row.hash_ids, row.input_length, self.block_size)
            yield "" if row.session_id is None else str(row.session_id), (row, self.records.asked(page, at))


def _cells(named: tuple[str, tuple[_Row, Asked | None]]) -> int:
    row, asked = named[1]
    return _CELLS_A_ROW + len(row.hash_ids or ()) + (asked.cells() if asked else 0)


def _with_earlier(asked: Asked | None, last: Call) -> Asked | None:
    """A later turn lists only its new images, too, and keeps the session's adapter unless it names one."""
    if asked is None and last.asked is None:
        return None
    own, earlier, offset = asked or Asked(), last.asked or Asked(), last.prompt + last.answer
    new = [replace(picture, offset=offset) for picture in own.pictures]
    return replace(own, adapter=own.adapter or earlier.adapter, pictures=earlier.pictures + new, counted=False)
