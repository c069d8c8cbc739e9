"""Each reader of settings, with a file past its limits or awkward below them, under a cap on time and memory."""

import json
import resource
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dryserve.errors import InputError
from dryserve.scenario.fabric import read_fabric
from dryserve.scenario.load import load_scenario

GPU = "gpu: h100\nworkload: {requests: 1, input_tokens: 9, output_tokens: 2}\n"
BASE = GPU + "serve: vllm serve Qwen/Qwen3-8B\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}]\n" for at in range(20))
YAML = {
    "larger than 1 MiB": "#" * (2 << 20),
    "levels deep|nesting depth": "a: " + "[" * 500_000,
    "aliases repeat": ALIASES,
}
READERS = {
    "scenario": ["run", "file"],
    "fabric": ["net", "flows", "--fabric", "file"],
    "job": ["train", "file"],
}
COMMANDS = {
    "longer than 131,072": "vllm serve m " + "--seed 1 " * 20_000,
    "expand to more|longer than 1 MiB": "a=12345678; " + "a=$a$a; " * 60 + "vllm serve $a",
    "more than 8 shells": "bash -c true; " * 9 + "vllm serve m",
    "nested too deeply": "vllm serve m --compilation-config " + "[" * 100_000,
    "starts no vLLM": "--a " * 32_000,
}
CASES = [
    *((message, text, words) for message, text in YAML.items() for words in READERS.values()),
    *((message, GPU + f"serve: {json.dumps(text)}", ["run", "file"]) for message, text in COMMANDS.items()),
    ("aliases repeat", ALIASES, ["run", "base", "--set", "serve.config=file"]),
    ("unknown key", "<<: [" + ",".join(f"{{k{at}: 1}}" for at in range(45_000)) + "]", ["run", "file"]),
    ("not JSON", "[" * 500_000, ["run", "base", "--set", "profile=file"]),
    ("larger than 1 MiB", "", ["run", "base", "--set", "profile=huge/config.json"]),
    ("larger than 64 MiB", "", ["run", "base", "--set", "serve.model=./huge"]),
]
DRIVER = """
import json, sys
from dryserve.cli.main import main
for text, words in json.load(sys.stdin):
    with open("file", "w") as file:
        file.write(text)
    assert main(words) == 2
"""


def capped():
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


def test_each_gets_one_message(tmp_path):
    (tmp_path / "base").write_text(BASE)
    (tmp_path / "huge").mkdir()
    with open(tmp_path / "huge/config.json", "wb") as file:
        file.truncate(4 << 30)  # which takes no room
    cases = json.dumps([case[1:] for case in CASES])
    done = subprocess.run(
        [sys.executable, "-c", DRIVER], input=cases, cwd=tmp_path, capture_output=True, text=True, preexec_fn=capped
    )
    assert done.returncode == 0, done.stderr[-2000:]
    for (messages, *_), line in zip(CASES, done.stderr.splitlines(), strict=True):
        assert any(message in line for message in messages.split("|")), line[:300]
        assert len(line) < 1000


KEYS = ["gpu", "node", "serve", "prefill", "router", "name", "network", "scale_up", "slow_links", "nic", "workload"]
KEYS += ["classes", "agents", "preset", "events", "trace", "where", "hosts", "predictor", "engine-version", "<<"]
WORDS = [
    "",
    "~",
    "1",
    "-1",
    "0.10",
    "1e999",
    "nan",
    "no",
    "chat",
    "llm-d",
    "x",
    "''",
    "é",
    "*a",
    "&a 1",
    "!t 1",
    "a: b",
]
VALUES = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2).map(
            lambda items: "{" + ", ".join(f"{key}: {value}" for key, value in items.items()) + "}"
        )
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("read", "start"), [(load_scenario, "<<: {gpu: h100, serve: vllm serve m}\n"), (read_fabric, "")]
)
@given(st.sampled_from(KEYS), VALUES)
def test_any_keys_give_settings_or_a_message_that_names_the_file(tmp_path_factory, read, start, key, value):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(f"{start}{key}: {value}\n", encoding="utf-8")
    try:
        read(str(path))
    except InputError as error:
        assert str(error).startswith(str(path))
