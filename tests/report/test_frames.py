import pytest

import dryserve


def test_the_requests_frame_has_the_rows_and_keeps_the_types_of_empty_columns(simulate):
    result = simulate({"serve.max-model-len": 64})
    frame = dryserve.requests_frame(result)
    assert frame.to_dicts() == result.requests()
    assert frame["ttft_ms"].dtype.is_float()


@pytest.mark.parametrize("events", [[], [{"at_s": 1, "fail": 0, "for_s": 1}]])
def test_the_series_add_up_to_the_summary(simulate, events):
    result = simulate(replicas=2, events=events)
    series, summary = dryserve.series_frame(result), result.summary

    def total(name):
        return (series[name] * series["interval_s"]).sum()

    assert series["interval_s"].sum() == pytest.approx(summary["duration"])
    assert total("arrivals_per_s") == pytest.approx(50) == total("completions_per_s")
    assert 2 * total("busy") == pytest.approx(sum(meter.busy for meter in result.results.timeline.meters))
    ttfts = series["mean_ttft_ms"] * series["arrivals_per_s"] * series["interval_s"]
    assert ttfts.sum() / 50 == pytest.approx(summary["mean_ttft_ms"])
