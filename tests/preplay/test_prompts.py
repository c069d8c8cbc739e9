import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve import InputError
from dryserve.cli import preplay
from dryserve.cli.main import main
from dryserve.preplay.prefixes import shared_prefixes
from dryserve.preplay.prompts import read_prompts

ASK = {"role": "user", "content": "Why?"}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "prompts").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_prompts(str(tmp_path / "prompts"))

    return read


def test_lines_of_text(read):
    assert [one.text for one in read(b"\xef\xbb\xbf[1] a, b\r\n\r\n{c} \xc3\xa9\r\n")] == ["[1] a, b", "{c} \xe9"]


def test_autobench_rows(read):
    rows = [{"prompt": "a", "output_len": 7}, {"prompt": [1, 2]}, {"messages": [ASK], "max_tokens": 3}]
    found = read([row | {"timestamp": time} for row, time in zip(rows, (12, 10.5, 20), strict=True)])
    assert [one.text or one.ids or one.messages for one in found] == ["a", [1, 2], [ASK]]
    assert [(one.max_tokens, one.arrival_ns) for one in found] == [(7, 1_500_000), (0, 0), (3, 9_500_000)]


def test_a_conversation_is_read_up_to_its_first_question(read):
    turns = [{"from": role, "value": "Why?"} for role in ("system", "human", "gpt", "human")]
    (found,) = read([{"conversations": []}, {"conversations": turns}])
    assert (found.messages, found.arrival_ns) == ([ASK | {"role": "system"}, ASK], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "no prompts"),
        ("a".encode("utf-16"), "not UTF-8"),
        ([{"text": "a"}], "record 1: no prompt"),
        ([{"prompt": "a", "timestamp": 1}, {"prompt": "b"}], "record 2: timestamp is missing"),
        ([{"prompt": "a", "image_data": "cat.png"}], "only text"),
    ],
)
def test_bad_prompts(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--out a", "dryserve[transformers]"), ("--out p", "the command reads it"), ("--out no/a", "cannot write")],
)
def test_the_command_stops_before_it_loads_a_model(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preplay, "find_spec", lambda name: None)
    (tmp_path / "p").write_text("Why?")
    assert main(["preplay", "model", "p", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), max_size=12))
def test_each_prompt_names_its_longest_earlier_match(prompts):
    for at, (parent, shared) in enumerate(shared_prefixes(prompts)):
        own = prompts[at]
        common = [max(n for n in range(len(own) + 1) if other[:n] == own[:n]) for other in prompts[:at]] or [0]
        assert shared == max(common) == common[parent]
