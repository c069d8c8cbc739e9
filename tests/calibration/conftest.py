import json

import pytest

from dryserve.cli.main import main


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes records as JSON lines into the working directory, and returns the file's name."""
    monkeypatch.chdir(tmp_path)

    def write(name, *records):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return name

    return write


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its one message."""

    def refusal(*words):
        assert main(list(words)) == 2
        output = capsys.readouterr()
        assert (output.out, output.err.count("\n")) == ("", 1)
        return output.err

    return refusal
