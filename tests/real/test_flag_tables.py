import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest

from dryserve.engines.real.environments import find_python
from dryserve.errors import InputError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_table_is_what_the_parser_gives(engine, tmp_path):
    try:
        python = find_python(engine)
    except InputError as error:
        if os.environ.get("DRYSERVE_REQUIRE_ENGINES"):
            raise
        pytest.skip(str(error))
    # The engine's own variables would change its defaults.
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    script = [python, ROOT / "scripts/flag_tables.py", engine]
    generated = subprocess.run(script, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert generated.returncode == 0, generated.stderr
    committed = (ROOT / f"src/dryserve/scenario/tables/{engine}.json").read_text()
    assert json.loads(generated.stdout) == json.loads(committed), "see docs/new-release.md"


def test_the_manual_is_current():
    page = runpy.run_path(ROOT / "scripts/flag_docs.py")["page"]()
    assert (ROOT / "docs/flags.md").read_text() == page, "run: python scripts/flag_docs.py > docs/flags.md"
