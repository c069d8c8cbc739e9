"""Run by an engine's Python: puts each command on standard input through that engine's own parser. Starts nothing."""

import argparse
import json
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

TABLES = runpy.run_path(str(Path(__file__).parents[2] / "scripts/flag_tables.py"))


def vllm_client(words):
    from vllm.benchmarks.serve import add_cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    add_cli_args(parser)
    return parser.parse_args(words[3:])


def sglang_client(words):
    sys.modules.setdefault("datasets", Mock())  # only for image datasets, and absent from the environment
    from sglang.benchmark import serving

    assert words[2] == serving.__name__
    parsed = []
    serving.run_benchmark = parsed.append  # its parser exists only within its main function
    sys.argv = words[2:]
    serving.cli_main()
    return parsed[0]


def main(engine):
    parser: argparse.ArgumentParser = TABLES[f"{engine}_parser"]()[0]
    client = {"vllm": vllm_client, "sglang": sglang_client}[engine]
    found = []
    for launch, benchmark in json.load(sys.stdin):
        server = vars(parser.parse_args(launch[2 if engine == "vllm" else 3 :]))
        found.append([server.get("tensor_parallel_size") or server["tp_size"], client(benchmark).dataset_name])
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
