"""Small scenarios that strain a scheduler. Failures shrink to the first choice of each list, the plain one."""

import json

from hypothesis import strategies as st

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
MIXTURE = "Qwen/Qwen3-30B-A3B"  # whose data-parallel ranks step together
BLOCK = 8


def pick(*choices):
    return st.sampled_from(choices)


def spell(flags):
    """Flags as a command's words. None leaves one out, and True is a switch."""
    words = []
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


@st.composite
def rows(draw):
    """Bursts of requests whose prompts branch off earlier ones, or are the turns of a few sessions."""
    by_session = draw(pick(False, False, True))
    drawn, now, sessions = [], 0, {}
    for index in range(draw(st.integers(1, 24))):
        now += draw(pick(0, 0, 0, 1, 3.5, 12, 40, 400))
        prompt, answer = draw(st.integers(1, 120)), draw(st.integers(1, 90))
        row = {"at_ms": now, "out": answer, "cap": answer + draw(pick(0, 0, 1, 60))}
        row |= {"priority": draw(pick(0, 0, 5, 20, -20)), "key": draw(pick("", "a", "b"))}
        row["timeout"] = draw(pick(*[1000] * 7, 0.002, 0.03, 0.15))
        if by_session:
            session = draw(pick("x", "y", "z", f"s{index}"))
            prompt += sessions.get(session, 0) if sessions.get(session, 0) < 200 else 0
            sessions[session] = prompt + answer
            row |= {"in": prompt, "session": session}
        else:
            earlier = draw(st.sampled_from(drawn))["ids"] if drawn else []
            ids = earlier[: draw(pick(0, 1, 4, 5, 9, 99))]
            prompt = draw(pick(len(ids) * BLOCK % 200 + prompt, max(len(ids) * BLOCK, 1)))
            row |= {"in": prompt, "ids": [*ids, *range(100 * index, 100 * index + 50)][: -(-prompt // BLOCK)]}
        drawn.append(row)
    return drawn


@st.composite
def cases(draw, commands):
    """A scenario without its trace, and the trace's rows."""
    drawn = draw(rows())
    columns = {"arrival": "at_ms", "input": "in", "output": "out", "priority": "priority", "routing_key": "key"}
    columns |= {"timeout": "timeout"} | ({"hash_ids": "ids"} if "ids" in drawn[0] else {"session": "session"})
    workload = {"columns": columns, "max_tokens": "cap", "ignore_eos": draw(st.booleans())}
    workload |= {"block_size": BLOCK if "ids" in drawn[0] else None, "concurrency": draw(pick(None, None, None, 6))}
    step_time = {"base_us": 1000, "token_us": draw(pick(0, 25)), "context_us": draw(pick(0, 0.05, 2))}
    step_time["host_us"] = draw(pick(0, 0, 300, 1500))
    scenario = {"gpu": draw(pick("h100-sxm", "l40s")), "replicas": draw(pick(1, 1, 1, 1, 2))}
    serve = draw(commands)
    if "--kv-offloading-size" in serve or "--enable-hierarchical-cache" in serve:
        scenario["tiers"] = {"host_gb_s": draw(pick(None, 20, 2, 0.2))}
    if "--enable-hierarchical-cache" in serve and "ids" in drawn[0]:  # the prompts come again, once evicted
        again = drawn[-1]["at_ms"] + draw(pick(900, 30))
        drawn = drawn + [row | {"at_ms": again + row["at_ms"] / 4, "out": 2, "cap": 2} for row in drawn]
    if "--hicache-storage-backend" in serve:
        scenario["tiers"] |= {"storage_gb": draw(pick(None, 0.1)), "storage_gb_s": draw(pick(None, 5, 0.5))}
        scenario["tiers"] |= {"storage_latency_ms": draw(pick(None, 0.3, 4)), "storage_shared": draw(pick(True, False))}
    return scenario | {"serve": serve, "step_time": step_time, "workload": workload}, drawn


def write(case, folder):
    scenario, drawn = case
    trace = folder / "trace.jsonl"
    trace.write_text("".join(json.dumps(row) + "\n" for row in drawn))
    return scenario | {"workload": scenario["workload"] | {"trace": str(trace)}}
