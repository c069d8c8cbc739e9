"""`dryserve calibrate`, and the file that it and `dryserve profile` write."""

import os
from argparse import ArgumentParser, Namespace

from dryserve.cli import options
from dryserve.cli.compare import add_run_arguments, measured_runs
from dryserve.cli.progress import progress_bar
from dryserve.errors import InputError


def add_out_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="FILE", help="the profile to write, such as profile.json")
    options.add_json(parser, "the profile")


def check_out(path: str) -> None:
    """Before the work, so that a bad place costs none, and a slip of the hand no benchmark's result."""
    from dryserve.deployment.profiles import read_profile
    from dryserve.files import check_place, prepare_folder

    prepare_folder(os.path.dirname(path) or ".")
    check_place(path)
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            read_profile(path)
        except InputError:
            raise InputError(f"{path}: exists, and is not a profile. Remove it, or choose another --out.") from None


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add_out_arguments(parser)


def main(arguments: Namespace) -> int:
    from dryserve.calibration.fit import calibrate
    from dryserve.files import to_json, write_files
    from dryserve.report.comparison import format_calibration

    with measured_runs(arguments) as runs, progress_bar("Calibrating") as progress:
        check_out(arguments.out)
        result = calibrate(runs, progress)
    write_files({arguments.out: [to_json(result.profile)]})
    options.show(arguments, result.profile, lambda profile: format_calibration(profile, result.notes, arguments.out))
    return 0
