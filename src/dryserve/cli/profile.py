"""`dryserve profile`."""

from argparse import ArgumentParser, Namespace

from dryserve.cli import options
from dryserve.cli.calibrate import add_out_arguments, check_out
from dryserve.cli.progress import progress_bar


def add_arguments(parser: ArgumentParser) -> None:
    add_out_arguments(parser)
    parser.add_argument("--device", default="cuda", help="cuda (the default, on ROCm too), cuda:N, or cpu for a trial")
    parser.add_argument("--gpu", metavar="NAME", help="the GPU's name in the catalog, if its driver's is not known")
    parser.add_argument("--scenario", metavar="FILE", help="a scenario to take the GPU from, as for a data sheet")


def main(arguments: Namespace) -> int:
    from dryserve.calibration.profiling import open_bench, profile_gpu
    from dryserve.files import to_json, write_files
    from dryserve.report.comparison import format_kernels
    from dryserve.scenario.load import load_scenario

    gpu = arguments.gpu or (load_scenario(arguments.scenario).gpu if arguments.scenario else None)
    bench = open_bench(arguments.device)
    check_out(arguments.out)
    with progress_bar("Timing kernels") as progress:
        profile = profile_gpu(bench, gpu, progress)
    write_files({arguments.out: [to_json(profile)]})
    options.show(arguments, profile, lambda _: format_kernels(profile, arguments.out))
    return 0
