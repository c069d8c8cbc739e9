"""Write an engine's flags and environment variables, as its own parser has them, to standard output.

Run it with the Python of an environment that holds the engine:

    python scripts/flag_tables.py vllm > src/dryserve/scenario/tables/vllm.json

A row is [attribute, kind, spellings, negative spellings, default, choices], less the empty fields at its end.
"""

import argparse
import contextlib
import json
import os
import sys
from importlib.metadata import version
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

STAND_INS = Path(__file__).resolve().parents[1] / "src/dryserve/engines/real/worker/stand_ins.py"

# What a flag's converter makes of these texts tells its kind, whatever the converter is called.
PROBES = [("auto", -1, "size_or_auto"), ("2k", 2000, "size"), ("2.5", 2.5, "float"), ("2", 2, "int")]


def vllm_parser():
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
    import vllm.platforms
    from vllm.platforms.interface import Platform, PlatformEnum

    class AnyGpu(Platform):  # the CPU platform has defaults of its own
        _enum = PlatformEnum.OOT
        device_name = device_type = "cuda"

    vllm.platforms.current_platform = AnyGpu()
    from vllm import envs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser()), list(envs.environment_variables)


def sglang_parser():
    # Loaded by its path, since the engine's environment does not hold dryserve.
    spec = spec_from_file_location("stand_ins", STAND_INS)
    stand_ins = module_from_spec(spec)
    spec.loader.exec_module(stand_ins)
    stand_ins.install()
    from sglang.srt.environ import EnvField, Envs
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser, [name for name, field in vars(Envs).items() if isinstance(field, EnvField)]


def converts(action, text, expected):
    try:
        value = action.type(text)
    except Exception:
        return False
    return type(value) is type(expected) and value == expected


def kind_of(action):
    if action.nargs == 0:
        return "switch"
    if action.nargs in ("+", "*") or isinstance(action.nargs, int):
        return "list"
    if action.nargs == "?":
        return "optional"
    if isinstance(action, argparse._AppendAction):
        return "append"
    if action.type in (None, str):
        return "text"
    with contextlib.suppress(Exception):
        if not isinstance(action.type("{}"), str):
            return "json"
    if converts(action, "[2]", [2]):
        return "json"
    for text, expected, kind in PROBES:
        if converts(action, text, expected):
            return kind
    return "json" if "parse_dataclass" in repr(action.type) else "text"


def is_negative(parser, action, spelling):
    namespace = argparse.Namespace()
    action(parser, namespace, [], spelling)
    return getattr(namespace, action.dest, True) is False


def row_of(parser, action):
    spellings = [name for name, owner in parser._option_string_actions.items() if owner is action]
    kind = kind_of(action)
    negative = [name for name in spellings if kind == "switch" and is_negative(parser, action, name)]
    default = action.default if isinstance(action.default, bool | int | float | str) else None
    if default == argparse.SUPPRESS:
        default = None
    choices = sorted({str(choice) for choice in action.choices or ()})
    row = [action.dest, kind, [name for name in spellings if name not in negative], negative, default, choices]
    while row[-1] in (None, []):
        row.pop()
    return row


def main(engine):
    with contextlib.redirect_stdout(sys.stderr):
        parser, variables = {"vllm": vllm_parser, "sglang": sglang_parser}[engine]()
        actions = [action for action in parser._actions if action.option_strings and action.dest != "help"]
        rows = [row_of(parser, action) for action in actions]
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in sorted(rows, key=lambda row: row[0]))
    names = ",\n".join(json.dumps(name) for name in sorted(variables))
    release = version(engine).partition("+")[0]
    print(f'{{"release":"{release}",\n"flags":[\n{lines}],\n"variables":[\n{names}]}}')


if __name__ == "__main__":
    main(sys.argv[1])
