import json
import tracemalloc
from math import inf
from pathlib import Path
from random import Random

import pytest
from mutation import mutated

from dryserve.calibration.compare import compare
from dryserve.calibration.runs import Setup, read_runs
from dryserve.calibration.sizes import SMALL
from dryserve.cli.main import main
from dryserve.errors import InputError
from dryserve.scenario import effects
from dryserve.simulation import run
from dryserve.workload.spec import Spread

SERVER = {"gpu": "h100-sxm", "serve": "vllm serve Qwen/Qwen3-8B"}
TOTALS = {"duration": 2.0, "completed": 3, "total_input_tokens": 600, "total_output_tokens": 60}
FIGURES = {"mean_ttft_ms": 30.0, "mean_tpot_ms": 7.0, "output_throughput": 30.0}
VLLM = {"model_id": "Qwen/Qwen3-8B", "num_prompts": 3, "request_rate": "inf", "burstiness": 1.0, "max_concurrency": 2}
VLLM |= TOTALS | FIGURES
DETAILS = {"input_lens": [100, 9, 200, 300], "output_lens": [10, 0, 20, 30], "num_prompts": 4}
DETAILS |= {"start_times": [5000.5, 5000.6, 5000.75, 5002.0]}
INFO = {"model_path": "Qwen/Qwen3-8B", "tp_size": 2, "version": "0.5.9", "max_total_num_tokens": 50_000}
SGLANG = {"dataset_name": "random", "request_rate": inf, "max_concurrency": None, "server_info": INFO}
SGLANG |= {"random_input_len": 256, "random_output_len": 25, "random_range_ratio": 0.5} | TOTALS | FIGURES


@pytest.fixture
def read(write, tmp_path):
    def read(record, scenario=SERVER, **overrides):
        setup = Setup(str(tmp_path), write("scenario.json", scenario), overrides)
        (only,) = read_runs([write("result.json", record)], setup)
        return only

    return read


def test_a_plain_vllm_result_gives_mean_lengths_and_the_load(read):
    measured = read(VLLM | {"mean_e2el_ms": 163.0})
    workload = measured.scenario.workload
    assert (workload.requests, workload.input_tokens, workload.output_tokens, workload.concurrency) == (3, 200, 20, 2)
    assert (measured.measured, measured.notes) == (FIGURES | {"mean_e2e_latency_ms": 163.0}, [])


def test_the_scenario_lends_the_spread_and_the_file_the_mean(read):
    own = {"requests": 9, "rate": 1, "input_tokens": {"min": 50, "max": 150}, "output_tokens": {"min": 10, "max": 31}}
    workload = read(VLLM, SERVER | {"workload": own | {"shared_prefix": {"tokens": 32}}}).scenario.workload
    assert (workload.input_tokens, workload.output_tokens) == (Spread(min=100, max=300), Spread(min=10, max=31))
    assert (workload.requests, workload.rate, workload.shared_prefix.tokens) == (3, None, 32)


def test_a_scenarios_trace_is_sent_as_the_client_sent_it(read, write):
    trace = write("trace.jsonl", *({"timestamp": at, "input_length": 50 + at, "output_length": 5} for at in range(9)))
    scenario = read(VLLM, SERVER | {"workload": {"trace": trace, "speedup": 2}}).scenario
    assert (scenario.workload.concurrency, run(scenario).summary["total_input_tokens"]) == (2, 50 + 51 + 52)


def test_of_sharegpt_a_client_sends_first_exchanges(read, write):
    turns = [{"from": who, "value": "some words " * 9} for who in ("human", "gpt") * 2]
    trace = write("share.jsonl", *[{"conversations": turns}] * 5)
    assert run(read(VLLM, SERVER | {"workload": {"trace": trace}}).scenario).summary["completed"] == 3


def test_a_client_cannot_have_sent_the_scenarios_recording(read, write):
    scenario = SERVER | {"workload": {"trace": write("monday.jsonl", {"dryserve_record": 1})}}
    measured = read(VLLM, scenario)
    assert measured.scenario.workload == read(VLLM).scenario.workload and "recording" in measured.notes[0]
    measured = read(VLLM, scenario, **{"workload.shared_prefix.tokens": 160})
    assert (measured.scenario.workload.shared_prefix.tokens, measured.notes) == (160, [])


@pytest.mark.parametrize("record", [VLLM, VLLM | DETAILS])
@pytest.mark.parametrize("key", ["adapters", "schemas"])
def test_the_scenario_lends_its_adapters_and_schemas(read, record, key):
    def ttft(**more):
        own = {"requests": 9, "input_tokens": 9, "output_tokens": 9} | more
        scenario = SERVER | {"serve": SERVER["serve"] + " --enable-lora", "workload": own}
        return compare(read(record, scenario)).predicted["mean_ttft_ms"]

    assert ttft(**{key: 3}) > 1.05 * ttft()


def test_the_scenario_may_stand_among_the_files(write, capsys):
    files = write("desk.yaml", SERVER), write("result.json", VLLM)
    assert main(["compare", *files]) == 0
    said = capsys.readouterr().out
    assert (main(["compare", files[1], "--scenario", files[0]]), capsys.readouterr().out) == (0, said)


def test_an_odd_value_gives_a_comparison_or_a_message(read):
    odd = [None, True, 0, -1, 1, 0.5, 1e-320, 1e308, 10**30, inf, "", "inf", "trace", "-", [], [0], [[]], {}, {"a": 1}]
    info = INFO | {"dp_size": 2, "enable_dp_attention": False, "chunked_prefill_size": 8, "launch_command": None}
    records = [VLLM, VLLM | DETAILS | {"request_rate": 2.0}, SGLANG | {"server_info": info}]
    records += [{"scenario": {"workload": {"requests": 1, "input_tokens": 9, "output_tokens": 2}}, "measured": FIGURES}]
    draws, refused = Random(0), 0
    for _ in range(rounds := 400):
        record = json.loads(json.dumps(draws.choice(records)))
        holder = draws.choice([record, record, record.get("server_info") or record.get("measured") or record])
        holder.update({key: draws.choice(odd) for key in draws.choices(list(holder), k=draws.randint(1, 2))})
        try:
            json.dumps(compare(read(record)).error, allow_nan=False)
        except InputError:
            refused += 1
    assert 0 < refused < rounds


def test_an_odd_server_info_gives_a_comparison_or_a_message_without_its_key(read):
    resolved = dict.fromkeys(sorted(effects.MODELLED["sglang"])) | INFO
    words = ["--tp", "--tp=", "--", "-", "2", "-1", "{", '{"a":', "[", "'", "\0", "\n", "--config", "--dp 2", "$A", "#"]
    draws, refused = Random(0), 0
    for _ in range(rounds := 200):
        if draws.random() < 0.5:
            info = mutated(draws, resolved | {"enable_dp_attention": True, "dp_size": 2})
        else:
            typed = ["--model-path Qwen/Qwen3-8B", "--api-key hunter2", *draws.choices(words, k=draws.randint(1, 2))]
            info = INFO | {"launch_command": " ".join([typed[0], *draws.sample(typed[1:], len(typed) - 1)])}
        try:
            said = str(compare(read(SGLANG | {"server_info": info | {"api_key": "hunter2"}})))
        except InputError as error:
            said, refused = str(error), refused + 1
        assert "hunter2" not in said, info
    assert 0 < refused < rounds


def test_details_replay_each_request_at_its_time(read):
    measured = read(VLLM | DETAILS | {"request_rate": 2.0, "max_concurrency": None})
    rows = [(row["arrival_s"], row["input_tokens"], row["output_tokens"]) for row in run(measured.scenario).requests()]
    assert rows == [(0, 100, 10), (0.25, 200, 20), (1.5, 300, 30)]
    assert "1 requests failed" in measured.notes[0]


def test_a_closed_loop_keeps_its_lengths_but_not_its_times(read):
    rows = run(read(VLLM | DETAILS).scenario).requests()
    assert [(row["arrival_s"] == 0, row["input_tokens"]) for row in rows] == [(True, 100), (True, 200), (False, 300)]


@pytest.mark.parametrize(("duration", "pace"), [(2.0, (5.0, None)), (0.25, (None, 2))])
def test_of_a_rate_and_a_limit_the_one_that_bound_is_used(read, duration, pace):
    workload = read(VLLM | {"request_rate": 5.0, "duration": duration}).scenario.workload
    assert (workload.rate, workload.concurrency) == pace


def test_another_model_than_the_clients_is_noted(read):
    assert "asked for Qwen/Qwen3-32B" in read(VLLM | {"model_id": "Qwen/Qwen3-32B"}).notes[0]


def test_sglang_gives_its_server_and_its_ranges(read):
    scenario = read(SGLANG).scenario
    command, workload = scenario.serve, scenario.workload
    assert (command.engine, command.version, command.flags["tp_size"]) == ("sglang", "0.5.9", 2)
    assert (workload.input_tokens, workload.output_tokens) == (Spread(min=128, max=256), Spread(min=12, max=25))
    assert (run(scenario).summary["kv_tokens"], workload.requests_per_second) == (50_000, inf)


def test_the_typed_command_is_preferred_to_resolved_values(read):
    typed = (
        '--model-path Qwen/Qwen3-8B --tp 4 --json-model-override-args {"a": 1} --api-key hunter2 --disable-radix-cache'
    )
    command = read(SGLANG | {"server_info": INFO | {"launch_command": typed}}).scenario.serve
    assert (command.flags["tp_size"], command.flags["disable_radix_cache"]) == (4, True)
    assert "hunter2" not in command.text


def test_what_dp_attention_resolved_is_undone(read):
    resolved = {"enable_dp_attention": True, "dp_size": 2, "chunked_prefill_size": 4096}
    flags = read(SGLANG | {"server_info": INFO | resolved | {"schedule_conservativeness": 0.3}}).scenario.serve.flags
    assert (flags["chunked_prefill_size"], flags.get("schedule_conservativeness", 1)) == (8192, 1)


def test_the_scenario_names_a_model_that_only_the_server_had(read):
    command = read(SGLANG | {"server_info": INFO | {"model_path": "/no/such/model"}}).scenario.serve
    assert (command.engine, command.model) == ("sglang", "Qwen/Qwen3-8B")


def test_overrides_win_over_the_file(read):
    assert read(SGLANG, **{"serve.tp-size": 1}).scenario.serve.flags["tp_size"] == 1


@pytest.mark.parametrize("folder", ["cases/tiny", "tiny"])
def test_paths_are_beside_the_file_or_else_in_the_working_directory(write, tmp_path, folder):
    file = write("cases/runs.jsonl", {"scenario": SERVER | {"serve": "vllm serve tiny"}, "measured": FIGURES})
    write(f"{folder}/config.json", SMALL.config())
    assert read_runs([file], Setup(""))[0].scenario.serve.model == str(tmp_path / folder)


def test_lines_arrays_and_indented_files_read_alike(write):
    forms = [
        json.dumps([VLLM, VLLM]),
        f"{json.dumps(VLLM, indent=2)}\n\n" * 2,
        f"\ufeff{json.dumps(VLLM)}\r\n{json.dumps(VLLM)}",
    ]
    for text in forms:
        Path("result.json").write_bytes(text.encode())
        assert [each.measured for each in read_runs(["result.json"], Setup("", None, SERVER))] == [FIGURES] * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"a": 1}, "not a benchmark's result"),
        (VLLM | {"completed": 0}, "no request of this run completed"),
        (VLLM | {"mean_tpot_ms": "fast"}, "mean_tpot_ms"),
        (VLLM | {"output_throughput": float("nan")}, "output_throughput must be a number above 0"),
        (VLLM | DETAILS | {"input_lens": [1]}, "differ in length"),
        (VLLM | {"ramp_up_strategy": "linear"}, "a trace or a ramp"),
        (SGLANG | {"dataset_name": "generated-shared-prefix"}, "shared_prefix"),
        (SGLANG | {"total_input_vision_tokens": 7}, "images"),
        ({"scenario": {"replicas": 0}, "measured": FIGURES}, "replicas must be"),
        ({"scenario": {}, "measured": {"ttft": 3}}, "has none of mean_ttft_ms"),
    ],
)
def test_a_bad_run_is_refused_by_its_line(write, refusal, record, message):
    found = refusal("compare", write("runs.jsonl", VLLM, record), "--scenario", write("scenario.json", SERVER))
    assert "runs.jsonl:2: " in found and message in found


def test_a_run_in_an_array_is_named_by_its_number(write, refusal):
    file = write("runs.json", [VLLM, VLLM | {"completed": 0}])
    assert "runs.json:1, run 2: no request" in refusal("compare", file, "--scenario", write("s.json", SERVER))


def test_what_a_result_lacks_is_asked_for(write, refusal):
    assert "--gpu" in refusal("compare", write("result.json", SGLANG))
    assert "launch command" in refusal("compare", write("result.json", VLLM), "--gpu", "h100")
    assert "is empty" in refusal("compare", write("result.json"))
    Path("result.json").write_text(json.dumps(VLLM) + '\n{"completed": ')
    assert "result.json:2: is not JSON" in refusal("compare", "result.json", "--scenario", write("s.json", SERVER))


def test_an_older_servers_names_and_sentinels_are_understood(read):
    older = {"cuda_graph_max_bs": 48, "max_queued_requests": 2**63 - 1, "disable_radix_cache": False}
    flags = read(SGLANG | {"server_info": INFO | older}).scenario.serve.flags
    assert flags["cuda_graph_max_bs_decode"] == 48
    assert not flags.keys() & {"max_queued_requests", "disable_radix_cache"}


def test_a_file_past_a_limit_is_refused_in_little_memory(write, refusal):
    with open(write("large.json"), "wb") as file:
        file.truncate(2**30 + 1)
    Path("deep.json").write_text("[" * 100_000)
    Path("many.json").write_text("0 " * 100_000)
    tracemalloc.start()
    try:
        for name, cause in (("large", "larger than 1024 MiB"), ("deep", "too deep"), ("many", "over 10,000 records")):
            assert cause in refusal("compare", f"{name}.json")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
