"""Finding and installing environments. Tiny wheels in a folder stand in for the engines, and no index is asked."""

import json
import os
import subprocess
import sys
import threading
import zipfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from dryserve.cli import engines as command
from dryserve.engines.real import install as installer
from dryserve.engines.real.environments import find_python, installed_release, own_folder, receipt, recipes
from dryserve.engines.real.install import install
from dryserve.errors import InputError
from dryserve.scenario.flags import table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the real engines need Linux")
RELEASE = recipes()["vllm"].release
TORCH = recipes()["vllm"].torch


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in list(os.environ):
        if name.startswith(("PIP_", "DRYSERVE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def metadata(name, release):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"


def environment(folder, release=RELEASE):
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
    if release:
        info = next(folder.glob("lib/*/site-packages")) / f"vllm-{release}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(metadata("vllm", release))
    return folder


def wheel(folder, name, release, needs=""):
    info = f"{name}-{release}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}/__init__.py", "raise SystemExit('imported')")
        file.writestr(f"{info}/METADATA", metadata(name, release) + (needs and f"Requires-Dist: {needs}\n"))
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


@pytest.fixture
def steps(monkeypatch):
    """Records each command in place of running it. One that holds a word of `failing` fails."""
    seen = Namespace(commands=[], failing=[])

    def run(builder, python, module, *words):
        seen.commands.append(" ".join([module, *words]))
        if module == "venv":
            environment(builder.folder)
        builder.log.write(b"ERROR: the last word\n")
        return not any(word in seen.commands[-1] for word in seen.failing)

    monkeypatch.setattr(installer._Builder, "_run", run)
    return seen


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_release_is_supported(engine):
    assert recipes()[engine].release == table(engine).release


def test_a_name_beats_the_variable_which_beats_the_cache(tmp_path, monkeypatch, steps):
    install("vllm", print)
    assert find_python("vllm") == str(own_folder("vllm") / "bin/python")
    monkeypatch.setenv("DRYSERVE_VLLM_ENV", str(environment(tmp_path / "a")))
    assert find_python("vllm") == str(tmp_path / "a/bin/python")
    environment(tmp_path / "b c", f"{RELEASE}+cu130")
    monkeypatch.chdir(tmp_path)
    assert find_python("vllm", "b c") == find_python("vllm", "b c/bin/python") == str(tmp_path / "b c/bin/python")


@pytest.mark.parametrize(("release", "message"), [("0.1.0", "holds vLLM 0.1.0, and"), ("", "holds no vLLM")])
def test_another_release_is_refused(tmp_path, release, message):
    with pytest.raises(InputError, match=f"{message}.*{RELEASE}.*engines install vllm"):
        find_python("vllm", str(environment(tmp_path / "env", release)))


@pytest.mark.parametrize("name", ["absent", ".", "notes.txt"])
def test_a_variable_that_names_no_environment(tmp_path, monkeypatch, name):
    (tmp_path / "notes.txt").write_text("hello")
    monkeypatch.setenv("DRYSERVE_VLLM_ENV", str(tmp_path / name))
    with pytest.raises(InputError, match=r"DRYSERVE_VLLM_ENV=.* is neither"):
        find_python("vllm")


def test_an_unfinished_environment_is_not_used():
    environment(own_folder("vllm"))
    with pytest.raises(InputError, match=r"not installed.*engines install vllm"):
        find_python("vllm")


def test_install_with_pip(tmp_path, monkeypatch):
    wheel(tmp_path, "vllm", RELEASE, needs="all-of-cuda")
    wheel(tmp_path, "torch", TORCH, needs="all-of-cuda")
    wheel(tmp_path, "torch", f"{TORCH}+cpu", needs="small")
    wheel(tmp_path, "small", "1")
    wheel(tmp_path, "extra", "2")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setitem(recipes(), "vllm", replace(recipes()["vllm"], without_dependencies=(), packages=("extra",)))
    assert install("vllm", print)
    assert [installed_release(find_python("vllm"), name) for name in ("small", "extra")] == ["1", "2"]
    assert list(own_folder("vllm").glob("lib/*/site-packages/vllm/__pycache__/*.pyc"))


def test_only_a_changed_or_broken_environment_is_made_again(steps, monkeypatch):
    assert install("vllm", print)
    steps.commands.clear()
    assert not install("vllm", print) and not steps.commands
    monkeypatch.setitem(recipes(), "vllm", replace(recipes()["vllm"], packages=("another",)))
    assert install("vllm", print)
    (own_folder("vllm") / "bin/python").unlink()
    with pytest.raises(InputError, match="repair"):
        find_python("vllm")
    assert install("vllm", print) and find_python("vllm")


@pytest.mark.parametrize(
    ("failing", "uses_uv", "warns"),
    [([], False, False), (["version-check --no-deps torch"], True, False), (["+cpu"], True, True)],
)
def test_cuda_is_the_last_resort(steps, failing, uses_uv, warns):
    steps.failing, reports = failing, []
    assert install("vllm", reports.append)
    assert any("--torch-backend=cpu" in line for line in steps.commands) == uses_uv
    assert any("CUDA" in line for line in reports) == warns


def test_a_failure_leaves_only_its_log(steps):
    steps.failing = ["transformers"]
    with pytest.raises(InputError, match=r"the last word\n.*\.log"):
        install("vllm", print)
    assert [path.suffix for path in own_folder("vllm").parent.iterdir()] == [".log"]


def test_ctrl_c_leaves_no_environment(steps):
    def interrupt(step):
        if "PyTorch" in step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        install("vllm", interrupt)
    assert not own_folder("vllm").exists()
    assert install("vllm", print) and receipt("vllm").exists()


def test_a_second_install_waits_for_the_first(steps):
    waiting, second = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:

        def start_second(step):
            if not second:
                second.append(pool.submit(install, "vllm", lambda step: waiting.set()))
                assert waiting.wait(60)

        assert install("vllm", start_second)
        assert second[0].result() is False


def test_other_platforms_are_told_what_works(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match="need Linux"):
        install("vllm", print)


def test_the_commands(steps, capsys):
    for state in ("is installed", "is already installed"):
        assert command.main(Namespace(action="install", engines=["vllm"])) == 0
        assert capsys.readouterr().out == f"vLLM {RELEASE} {state} in {own_folder('vllm')}\n"
    command.main(Namespace(action="list", json=True))
    vllm, sglang = json.loads(capsys.readouterr().out)
    assert vllm == {"engine": "vllm", "release": RELEASE, "python": find_python("vllm"), "problem": None}
    assert sglang["python"] is None and "engines install sglang" in sglang["problem"]
    command.main(Namespace(action="list", json=False))
    assert capsys.readouterr().out.splitlines()[0].split() == ["vllm", RELEASE, find_python("vllm")]
