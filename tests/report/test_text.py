from pathlib import Path

import pytest

import dryserve
from dryserve.planning.explain import explain
from dryserve.report import search, text
from dryserve.report.candidates import choices
from dryserve.report.explanation import format_explanation
from dryserve.report.search import format_search, format_sweep
from dryserve.report.terminal import format_summary

EXAMPLE = Path(__file__).parents[2] / "examples/plan.yaml"
SPACE = {"replicas": [1, 2], "router": ["least-loaded", "cache-aware"], "serve.kv-offloading-size": [None, 64]}
SMALL = {"workload.requests": 30, "workload.rate": 60, "search": SPACE}


@pytest.fixture
def terminal(monkeypatch):
    def resize(width):
        for module in (text, search):
            monkeypatch.setattr(module, "terminal_width", lambda: width)

    return resize


@pytest.fixture(scope="module")
def swept():
    return dryserve.sweep(EXAMPLE, SMALL, jobs=1)


@pytest.mark.parametrize("width", [80, 120])
def test_only_commands_are_wider_than_the_terminal(terminal, swept, width):
    terminal(width)
    summary = swept["candidates"][0]["summary"]
    output = format_search(swept) + format_sweep(swept) + format_summary(summary)
    assert {line[:10] for line in output.splitlines() if len(line) > width} == {"Check with"}
    assert f"    {(swept['best'] or swept['closest'])['benchmark']}\n" in output


def test_a_remedys_figures_fit_a_narrow_terminal():
    lines = format_explanation(explain(EXAMPLE, SMALL)).splitlines()[2:]
    assert any("--set" in line for line in lines)
    assert all(len(line) <= 80 for line in lines if "--set" not in line)


def test_searched_keys_are_columns_where_they_fit(terminal, swept):
    terminal(120)
    assert ["2", "cache-aware", "64", "5.60", "2"] in [line.split()[:5] for line in format_sweep(swept).splitlines()]
    terminal(80)
    assert "\n        replicas=2, router=cache-aware, serve.kv-offloading-size=64\n" in format_sweep(swept)


def test_mappings_are_told_apart_by_what_differs():
    configs = [None, *({"method": "ngram", "num_speculative_tokens": depth} for depth in (1, 3))]
    assert choices({"search": {"serve.speculative-config": configs, "a": [{"b": True}]}})[:2] == [
        ("default", '{"b": true}'),
        ("num_speculative_tokens=1", '{"b": true}'),
    ]


def test_prose_hangs_under_its_label_and_a_pipe_gets_whole_lines(terminal):
    sections = [[text.labelled("Note", "word " * 8 + "--a-flag\x1b")]]
    assert text.printable(sections) == "Note          " + "word " * 8 + "--a-flag \n"
    terminal(40)
    assert text.printable(sections) == "Note          word word word word word\n              word word word --a-flag\n"


def test_an_attainment_is_not_rounded_up_to_a_target():
    assert [text.attained(share) for share in (0.8996, 0.9, 0.9476, 0.99996)] == ["89.9%", "90.0%", "94.8%", "99.9%"]


def test_a_reason_that_repeats_is_given_once():
    output = format_search(dryserve.plan(EXAMPLE, SMALL | {"serve": "vllm serve Qwen/Qwen3-32B", "gpu": "l4"}, jobs=1))
    assert "no candidate can run" in output
    assert (output.count("Qwen/Qwen3-32B"), output.count("Likewise.")) == (1, 7)
