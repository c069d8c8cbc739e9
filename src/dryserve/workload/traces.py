"""From a trace's path to its workload. A search runs one trace many times, so the last few surveys are remembered."""

import os
import time

import msgspec

from dryserve.errors import InputError
from dryserve.workload.files import PREPLAY_MARK, first_bytes, trace_files
from dryserve.workload.formats import HoldsPrograms
from dryserve.workload.reader import Reader
from dryserve.workload.replay import Replay
from dryserve.workload.request import Workload
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import ProgramSurvey, RowSurvey

_REMEMBERED = 4
_PACE_KEYS = ("rate", "concurrency", "burstiness", "speedup")
# File systems keep coarse times, so a file that is newer than this can change again and look the same.
_SETTLED_S = 2.0

_surveys: dict[tuple[object, ...], RowSurvey | ProgramSurvey] = {}  # the one used longest ago comes first


def open_trace(spec: WorkloadSpec, seed: int, group: int, support: Support) -> tuple[Workload, list[str]]:
    """With the names in its class column."""
    assert spec.trace is not None
    if first_bytes(spec.trace, len(PREPLAY_MARK)) == PREPLAY_MARK:
        from dryserve.workload.routed import RoutedReplay

        return RoutedReplay(spec, seed, group, support), []
    survey = _remembered(spec.trace, spec, support)
    if isinstance(survey, RowSurvey):
        replay = Replay(spec, seed, survey, group, support)
        return replay, replay.classes.names

    from dryserve.workload.programs import Programs

    programs = Programs(spec, seed, survey, group, support)
    return programs, programs.classes.names


def kind_of_programs(path: str) -> str | None:
    """The kind of a trace that holds calls which wait on one another, from its first records."""
    try:
        next(Reader(WorkloadSpec(trace=path), Support()).batches(), None)
    except InputError as found:  # any other fault is for a run to report, which has all the workload's keys
        return found.kind if isinstance(found, HoldsPrograms) else None
    return None


def _remembered(path: str, spec: WorkloadSpec, support: Support) -> RowSurvey | ProgramSurvey:
    files = [os.stat(one) for one in trace_files(path)]
    is_settled = all(file.st_mtime < time.time() - _SETTLED_S for file in files)
    stamps = [(file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    settings = {key: value for key, value in msgspec.structs.asdict(spec).items() if key not in _PACE_KEYS}
    key = (repr(settings), spec.replaces_times, support.adapters, *stamps)
    survey = _surveys.pop(key, None) or _survey(spec, support)
    # Another deployment may count an image otherwise, or refuse it or an adapter.
    if is_settled and not survey.changes_text:
        _surveys[key] = survey
        for old in list(_surveys)[:-_REMEMBERED]:
            _surveys.pop(old, None)
    return survey


def _survey(spec: WorkloadSpec, support: Support) -> RowSurvey | ProgramSurvey:
    try:
        return RowSurvey(Reader(spec, support))
    except HoldsPrograms as found:
        kind = found.kind

    from dryserve.workload.sessions.open import survey_programs

    return survey_programs(kind, spec, support)
