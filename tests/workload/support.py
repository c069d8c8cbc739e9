"""Ways to open a workload and to read what its texts share."""

import json

import msgspec

import dryserve
from dryserve.workload.open import open_workload
from dryserve.workload.spec import WorkloadSpec


def opened(trace=None, seed=0, **keys):
    return open_workload(msgspec.convert({"trace": trace and str(trace), **keys}, WorkloadSpec), seed)


def drain(workload):
    requests = []
    while batch := workload.take():
        requests += batch
    assert workload.progress() == 1
    assert workload.take() == []
    return requests


def load(trace=None, **keys):
    return drain(opened(trace, **keys))


def rows(requests):
    return [(request.arrival_ns, request.input_tokens, request.output_tokens) for request in requests]


def write(folder, text, name="trace"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_jsonl(folder, records, name="trace"):
    return write(folder, "".join(json.dumps(record) + "\n" for record in records), name)


def mooncake(timestamp, tokens, ids, output=1):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": output, "hash_ids": ids}


def pieces(request):
    """(run, first token, end) for each run of the prompt and the answer, from the root on."""
    found, run, end = [], request.text, request.input_tokens + request.output_tokens
    while run is not None:
        assert run.start == 0 if run.parent is None else run.start > run.parent.start
        if run.start < end:
            found.append((run, run.start, end))
        run, end = run.parent, min(end, run.start)
    return found[::-1]


def in_common(a, b):
    """The tokens that two requests have in common, answers included."""
    ends = {run: end for run, _, end in pieces(a)}
    return max((min(end, ends[run]) for run, _, end in pieces(b) if run in ends), default=0)


def hits(requests):
    """Each prompt's hit in a cache that keeps every earlier prompt and answer."""
    seen, found = {}, []
    for request in requests:
        parts = pieces(request)
        hit = max((min(end, seen[run]) for run, _, end in parts if run in seen), default=0)
        found.append(min(hit, request.input_tokens))
        for run, _, end in parts:
            seen[run] = max(end, seen.get(run, 0))
    return found


def calls(first):
    """A program's calls, each after those that it waits for."""
    found, waits = [first], {}
    for call in found:
        for follower in call.followers or []:
            waits[follower] = waits.get(follower, 0) + 1
            if waits[follower] == follower.waits_for:
                found.append(follower)
    return found


def simulated(workload, step_us=1000, overrides=None):
    scenario = {
        "gpu": "h100-sxm",
        "serve": "vllm serve meta-llama/Llama-3.1-8B-Instruct",
        "step_time": {"base_us": step_us},
        "workload": workload,
    }
    return dryserve.simulate(scenario, overrides=overrides).summary
