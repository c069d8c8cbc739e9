import json
import shutil

import pytest

import dryserve
from dryserve.cli.main import main


@pytest.fixture
def simulate():
    def run(overrides=None, **keys):
        scenario = {
            "gpu": "h100-sxm",
            "serve": "vllm serve Qwen/Qwen3-8B",
            "workload": {"requests": 50, "rate": 10, "input_tokens": 100, "output_tokens": 5},
        }
        return dryserve.simulate(scenario | keys, overrides)

    return run


@pytest.fixture
def search(tmp_path, capsys, monkeypatch):
    """Sweeps one, two and four replicas into tmp_path."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(slo, **keys):
        scenario = {
            "gpu": "h100-sxm",
            "serve": "vllm serve Qwen/Qwen3-8B",
            "workload": {"requests": 60, "rate": 30, "input_tokens": 2000, "output_tokens": 5},
            "prices": {"h100-sxm": 2.5},
            "search": {"replicas": [1, 2, 4]},
            **({"slo": slo} if slo else {}),
        }
        (tmp_path / "sweep.yaml").write_text(json.dumps(scenario | keys))
        main(["sweep", str(tmp_path / "sweep.yaml"), "--jobs=1", "--json", "--out", str(tmp_path)])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")  # no longer, as Playwright holds the thread's event loop
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """With no network. The test fails if the page asks for anything, or writes to the console."""
    context = browser.new_context(offline=True)
    faults = []

    def load(path):
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri(), timeout=120_000)
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        return page

    yield load
    context.close()
    assert faults == []
