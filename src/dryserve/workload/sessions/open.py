"""From the kind of a trace to its programs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from dryserve.errors import InputError
from dryserve.workload import formats
from dryserve.workload.limits import KEPT_CELLS
from dryserve.workload.reader import check_size_used
from dryserve.workload.scripts import Script
from dryserve.workload.sessions import aiperf, otel, recording, servingsim, sharegpt, weka
from dryserve.workload.sessions.records import Records
from dryserve.workload.sessions.rows import Rows
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import ProgramSurvey

_TAKES = {formats.AIPERF: ("block_size",), formats.SHAREGPT: ("chain_turns",), formats.RECORDING: ("chain_turns",)}


def survey_programs(kind: str, spec: WorkloadSpec, support: Support) -> ProgramSurvey:
    assert spec.trace is not None
    if kind in (formats.BAILIAN_CHAINS, formats.SESSION_LOG):
        rows = Rows(spec, kind == formats.BAILIAN_CHAINS, support)
        survey = ProgramSurvey(spec.trace, rows.scripts)
        survey.notes.extend(rows.reader.notes.values())
        return survey
    records = Records(spec, kind, _TAKES.get(kind, ()), support)
    read = _reader(kind, records, support)
    # A recording's calls come with their texts, which a run uses up.
    room = 0 if kind == formats.RECORDING else KEPT_CELLS
    survey = ProgramSurvey(spec.trace, lambda: islice(read(), spec.limit), room)
    if not survey.count:
        raise InputError(f"{spec.trace}: it holds no calls{' that match workload.where' if spec.where else ''}.")
    check_size_used(spec, records.extras)
    survey.notes.extend(records.notes.values())
    return survey


def _reader(kind: str, records: Records, support: Support) -> Callable[[], Iterator[Script]]:
    if kind == formats.AIPERF:
        return aiperf.Sessions(records).scripts
    if kind == formats.RECORDING:
        return recording.Recording(records, support).scripts
    if kind == formats.OTEL:
        return otel.Spans(records).scripts
    readers = {formats.WEKA: weka.scripts, formats.SERVINGSIM: servingsim.scripts, formats.SHAREGPT: sharegpt.scripts}
    return partial(readers[kind], records)
