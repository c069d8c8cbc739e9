import csv
import json
from pathlib import Path

import dryserve
from dryserve.files import write_files
from dryserve.report.files import write_result
from dryserve.report.page import render
from dryserve.report.search_page import search_page
from dryserve.report.text import attained, figure

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MARKUP = "</script><img src=x onerror=window.ran=1><b>&amp;{{7*7}}"
NAMES = ['<a href="#x">link</a>&lt;', "=1+1", MARKUP]


def charts_drawn(page):
    charts = page.locator("figure").all()
    assert all(chart.locator(".js-line, .point").count() for chart in charts)
    return len(charts)


def test_a_run_draws_every_chart_offline(open_page, tmp_path):
    result = dryserve.simulate(EXAMPLES / "chat.yaml")
    write_result(result, str(tmp_path))
    page = open_page(tmp_path / "report.html")
    assert charts_drawn(page) == 15
    assert f"missed: {attained(result.summary['slo_attainment'])} of requests" in page.inner_text(".verdict.bad")
    assert f"{figure(result.summary['mean_ttft_ms'])} ms\n80% likely" in page.inner_text(".tiles")
    assert result.summary["diagnosis"]["explanation"] in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_run_on_a_fabric_draws_its_busy_links(simulate, open_page, tmp_path):
    result = simulate({"serve.tensor-parallel-size": 2}, node={"gpus": 1, "nics": 1}, network={"model": "flow"})
    write_result(result, str(tmp_path))
    page = open_page(tmp_path / "report.html")
    assert charts_drawn(page)
    assert {link["name"] for link in result.summary["network"]["links"]} < set(
        page.locator(".ytick").all_text_contents()
    )
    assert any(text.startswith("network: ") for text in page.locator(".legendtext").all_text_contents())


def test_names_stay_text_in_the_page_its_charts_and_the_csv(simulate, open_page, tmp_path):
    trace = tmp_path / "<i>=log.csv"
    with trace.open("w", newline="") as file:
        rows = [[at / 10, 100 + at, 5, NAMES[at % 3]] for at in range(30)]
        csv.writer(file).writerows([["time", "in", "out", "tier"], *rows])
    columns = {"arrival": "time", "input": "in", "output": "out", "class": "tier"}
    result = simulate(workload={"trace": str(trace), "columns": columns, "time_unit": "s"})
    result.summary["model"]["name"] = MARKUP
    result.summary["serve"] += MARKUP
    result.summary["notes"].append(f"{trace.name}: {MARKUP}")
    result.summary["unmodelled_flags"].append(MARKUP)
    write_result(result, str(tmp_path))

    page = open_page(tmp_path / "report.html")
    assert page.inner_text("h1") == MARKUP
    assert page.title().endswith(MARKUP)
    assert f"{trace.name}: {MARKUP}" in page.locator("p").all_inner_texts()
    assert set(NAMES) <= set(page.locator("td").all_inner_texts())
    assert {*NAMES[:2], MARKUP[:27] + "…"} <= set(page.locator(".legendtext").all_text_contents())
    assert page.locator("img, i, svg a").count() == 0
    assert page.evaluate("window.ran") is None
    with (tmp_path / "requests.csv").open(newline="") as file:
        assert {row["class"] for row in csv.DictReader(file)} == {NAMES[0], "'=1+1", MARKUP}


def test_a_search_shows_its_front_and_why_others_lost(search, open_page, tmp_path):
    found = search({"ttft_ms": 400})
    loser, best, _ = found["candidates"]
    assert found["best"] == best
    found["best"] = best
    best["settings"]["router"] = NAMES[0]
    best["serve"] = loser["reason"] = MARKUP
    write_files({str(tmp_path / "report.html"): render(search_page(found))})

    page = open_page(tmp_path / "report.html")
    assert charts_drawn(page) == 3
    assert page.inner_text(".verdict.good").startswith(f"Best: replicas=2, router={NAMES[0]}.")
    front, *points = json.loads(page.locator("figure script").first.text_content())["data"]
    assert front["x"] == [5.0, 10.0]
    assert [(trace["name"], trace["x"]) for trace in points] == [("misses the SLO", [2.5]), ("meets the SLO", [10, 5])]
    assert page.locator("td").last.inner_text() == page.locator("pre").first.inner_text() == MARKUP
    page.evaluate("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 2, pointNumber: 1}])")
    assert NAMES[0] in page.text_content(".hovertext")
    assert page.locator("img, svg a").count() == 0
