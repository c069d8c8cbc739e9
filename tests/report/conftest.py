import shutil

import pytest

import dryserve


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
