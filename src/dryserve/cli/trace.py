"""`dryserve trace`."""

import os
import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dryserve.cli import options
from dryserve.cli.progress import progress_bar
from dryserve.errors import InputError
from dryserve.runtime import hot_section

if TYPE_CHECKING:
    from dryserve.workload.request import Traffic

# Traffic does not depend on the deployment, so a scenario need not have one.
_ANY_DEPLOYMENT = {"gpu": "h100-sxm", "serve": "vllm serve any/model", "engine_version": None, "prefill": None}
_HEAD_BYTES = 1 << 20
_SCENARIO = re.compile(r'(?mi)^(workload|serve|gpu) *:|^\{?\s{0,8}"workload" *: *\{')


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s FILE [--set KEY=VALUE]... [--json]\n       %(prog)s BEFORE AFTER [--seconds N] [--out FILE]"
    )
    parser.add_argument("file", metavar="FILE", help="a trace, a folder or a scenario; or a scrape of /metrics")
    parser.add_argument("after", nargs="?", metavar="AFTER", help="a later scrape of the same server")
    options.add_set(parser, "columns.input=tokens_in, limit=1000; those of a workload")
    options.add_seed(parser)
    options.add_json(parser, "the figures")
    parser.add_argument("--seconds", type=float, metavar="N", help="the time between the scrapes, if they do not say")
    parser.add_argument("--out", metavar="FILE", help="write the workload that matches the scrapes, as YAML")


def main(arguments: Namespace) -> int:
    if arguments.after is None:
        _describe(arguments)
    else:
        _match(arguments)
    return 0


def _head(path: str) -> str:
    from dryserve.workload.files import first_bytes

    return first_bytes(path, _HEAD_BYTES).decode("utf-8-sig", errors="replace")


def _describe(arguments: Namespace) -> None:
    from dryserve.report.traffic import format_description
    from dryserve.traffic.describe import describe
    from dryserve.traffic.scrapes import is_scrape

    path, head = arguments.file, _head(arguments.file)
    if is_scrape(head):
        raise InputError(f"{path}: is one scrape of /metrics. Give a later one too: dryserve trace BEFORE AFTER.")
    if arguments.out or arguments.seconds is not None:
        raise InputError("--out and --seconds go with two scrapes of /metrics. To save a description, use --json.")
    is_scenario = path.lower().endswith((".yaml", ".yml")) or _SCENARIO.search(head) is not None
    traffic = _open(path, is_scenario, arguments.set)
    with progress_bar("Reading") as progress, hot_section():
        found = describe(traffic, progress)
    options.show(arguments, found, format_description)


def _open(path: str, is_scenario: bool, settings: list[str]) -> "Traffic":
    from msgspec.structs import replace

    from dryserve.scenario.draft import parse_override
    from dryserve.scenario.load import load_scenario
    from dryserve.workload.formats import HasNoTimes
    from dryserve.workload.open import open_traffic

    overrides = _ANY_DEPLOYMENT | ({} if is_scenario else {"workload.trace": path})
    for setting in settings:
        is_whole = re.match(r"(?i)\s*(workload\s*[.=]|seed\s*=)", setting)
        overrides.update([parse_override(setting if is_whole else f"workload.{setting.strip()}")])
    scenario = load_scenario(path if is_scenario else {}, overrides)
    if scenario.workload is None:
        raise InputError(f"{path}: has no workload. Add one, or give a trace.")
    try:
        return open_traffic(scenario.workload, scenario.seed)
    except HasNoTimes:
        if scenario.workload.trace is None or scenario.workload.speedup or scenario.workload.time_unit:
            raise
    # A trace with no times cannot be run as it is, but has lengths and reuse all the same.
    return open_traffic(replace(scenario.workload, concurrency=1), scenario.seed)


def _match(arguments: Namespace) -> None:
    from dryserve.files import write_files
    from dryserve.report.traffic import format_workload
    from dryserve.traffic.matching import match
    from dryserve.traffic.scrapes import between, read_scrape

    out, seconds = arguments.out, arguments.seconds
    if arguments.set:
        raise InputError("--set goes with a trace or a scenario, not with two scrapes. Give it to dryserve run.")
    if seconds is not None and not 0.001 <= seconds <= 1e9:
        raise InputError("--seconds must be the time between the scrapes, such as 600.")
    found = match(between(read_scrape(arguments.file), read_scrape(arguments.after), seconds))
    text = format_workload(found)
    if out:
        _check_out(out)
        write_files({out: [text]})
        text += f"\nWrote {out}. Simulate it with: dryserve run FILE --gpu NAME -- LAUNCH COMMAND\n"
    options.show(arguments, found, lambda _: text)


def _check_out(path: str) -> None:
    """Only what this command wrote is replaced, and not once a user has made a whole scenario of it."""
    from dryserve.files import prepare_folder
    from dryserve.report.traffic import WORKLOAD_HEADER

    if not os.path.exists(path):
        prepare_folder(os.path.dirname(path) or ".")
    elif not os.path.isfile(path) or os.path.getsize(path):
        head = _head(path)
        if not head.startswith(WORKLOAD_HEADER) or re.findall(r"(?m)^\w+", head) != ["workload"]:
            raise InputError(f"{path}: exists, and holds something else. Remove it, or choose another --out.")
