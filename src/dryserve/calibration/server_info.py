"""The scenario keys in the `server_info` that SGLang's benchmark client saves."""

import re
from typing import Any

from dryserve.scenario import effects
from dryserve.scenario.flags import table

_PROGRAM = ["python", "-m", "sglang.launch_server"]
# Off by default, so a value means that the user asked for it. Passed on, they are named if they are not modelled.
_FEATURES = ("speculative_algorithm", "enable_hierarchical_cache", "enable_lora", "enable_torch_compile")
_DP_CONSERVATIVENESS = 0.3
_NO_LIMIT = 2**63 - 1


def server_keys(info: dict[str, Any]) -> dict[str, Any]:
    """None where it describes no single server, as a gateway's does not."""
    if not isinstance(info.get("model_path"), str):
        return {}
    command = info.get("launch_command")
    typed = (
        isinstance(command, str) and command.startswith("-") and not info.get("config") and "--config" not in command
    )
    keys = {"serve": _PROGRAM + (_words(str(command)) if typed else _resolved_flags(info))}
    version = info.get("version")
    return keys | {
        "engine_version": version if isinstance(version, str) and not version.startswith("0.0") else None,
        "kv_tokens": info.get("max_total_num_tokens"),
    }


def _words(command: str) -> list[str]:
    """The server joined its arguments with blanks and no quotes, so a JSON value runs to the next flag."""
    words: list[str] = []
    for part in re.split(r" (?=--[a-z])", command):
        is_json = re.match(r"\S+?[ =][{\[]", part)
        words += re.split("[ =]", part, maxsplit=1) if is_json else part.split()
    return words


def _resolved_flags(info: dict[str, Any]) -> list[str]:
    """Older servers give only the values that they arrived at."""
    values = {name: info.get(name) for name in (*effects.MODELLED["sglang"], *_FEATURES)}
    if values["max_queued_requests"] == _NO_LIMIT:
        values["max_queued_requests"] = None
    ranks, chunk, caution = (values[name] for name in ("dp_size", "chunked_prefill_size", "schedule_conservativeness"))
    if values["enable_dp_attention"] and isinstance(ranks, int):  # undo what the launch will do again
        values["chunked_prefill_size"] = chunk * ranks if isinstance(chunk, int) else None
        values["schedule_conservativeness"] = caution / _DP_CONSERVATIVENESS if isinstance(caution, float) else None
    flags = table("sglang")
    named = [(flag.spellings[0], flag, values.get(flag.name)) for flag in flags.flags.values()]
    named += [(old, flag, info.get(old[2:].replace("-", "_"))) for old, flag in flags.former.items()]
    words: dict[str, list[str]] = {}
    for spelling, flag, value in named:
        if flag.name in values and value is True and flag.kind == "switch":
            words.setdefault(flag.name, [spelling])
        elif flag.name in values and type(value) in (int, float, str) and value != flag.default:
            words.setdefault(flag.name, [spelling, str(value)])
    return [word for pair in words.values() for word in pair]
