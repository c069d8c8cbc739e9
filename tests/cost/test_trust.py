import pytest

from dryserve.deployment.deploy import deploy
from dryserve.deployment.trust import METRICS, Evidence, error_bars, fit_record
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

SERVE = "vllm serve Llama-3.1-8B"
WORKLOAD = {"requests": 20, "concurrency": 2, "input_tokens": 500, "output_tokens": 20}
CALIBRATED = Evidence(gpu="l40s", runs=2, models=("llama",), engine="vllm", version="0.19.0", tpot_error=0.01)


def bars(evidence=None, workload=None, **changes):
    given = {"gpu": "h100-sxm", "serve": SERVE, "engine_version": "0.19.0", "workload": WORKLOAD | (workload or {})}
    scenario = load_scenario(given | changes)
    deployment = deploy(scenario)
    summary = run(scenario, deployment=deployment).summary
    found = error_bars(deployment, summary, evidence)
    assert all(found[metric][0] < summary[metric] < found[metric][1] for metric in METRICS)
    return found


def width(found, metric="mean_tpot_ms"):
    return found[metric][1] / found[metric][0]


def test_a_run_like_the_fitted_ones_has_their_width():
    assert bars()["reasons"] == []
    assert width(bars()) == pytest.approx(2.718282 ** (2 * fit_record().fitted[0]))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"gpu": "l40s"}, "No benchmark of l40s"),
        ({"gpu": "h200-sxm"}, "only of its generation"),
        ({"serve": "vllm serve Mixtral-8x7B-v0.1 -tp 2"}, "a mixtral model"),
        ({"serve": "vllm serve Qwen3-Next-80B-A3B-Instruct -tp 4"}, "linear attention"),
        ({"engine_version": "0.33.0"}, "ran releases"),
        ({"serve": f"{SERVE} -pp 2"}, "pipeline"),
        ({"serve": f"{SERVE} -tp 2", "node": {"link": "pcie"}}, "PCIe"),
        ({"serve": f"{SERVE} -tp 16"}, "spans nodes"),
        ({"serve": f"{SERVE} --cpu-offload-gb 4"}, "not modelled"),
        ({"workload": {"input_tokens": 100_000, "concurrency": 1}}, "contexts"),
    ],
)
def test_leaving_what_was_measured_widens_the_interval(changes, reason):
    found = bars(**changes)
    assert any(reason in line for line in found["reasons"])
    assert all(width(found, metric) > 1.001 * width(bars(), metric) for metric in METRICS)


def test_reused_prefixes_widen_it():
    scenario = load_scenario({"gpu": "h100-sxm", "serve": SERVE, "workload": WORKLOAD})
    summary = run(scenario).summary
    cold, warm = (error_bars(deploy(scenario), summary | {"cache_hit_rate": rate}) for rate in (0, 0.9))
    assert width(warm) > width(cold)


def test_a_queue_widens_ttft_alone():
    queued = bars(serve=f"{SERVE} --max-num-seqs 1", workload={"concurrency": 4})
    assert width(queued, "mean_ttft_ms") > 1.001 * width(bars(), "mean_ttft_ms")
    assert width(queued) == pytest.approx(width(bars()))


def test_a_profile_narrows_it_on_its_own_gpu():
    plain, timed, calibrated = (bars(evidence, gpu="l40s") for evidence in (None, Evidence(gpu="l40s"), CALIBRATED))
    assert all(width(plain, metric) > width(timed, metric) > width(calibrated, metric) for metric in METRICS)
    assert bars(CALIBRATED) == bars()
