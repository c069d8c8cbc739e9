import pytest

from dryserve.scenario import effects
from dryserve.scenario.flags import table
from dryserve.scenario.parse import parse_command
from dryserve.scenario.secrets import is_secret

pytestmark = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def test_classes_name_real_flags(engine):
    names = {flag.name for flag in (table(engine).flags | table(engine).former).values()}
    assert set(effects.MODELLED[engine]) <= names
    assert {name for name in effects.USUAL[engine] if name.islower()} <= names
    for entry in effects.NO_EFFECT[engine].split():
        assert entry in names or (entry[-1] == "*" and any(name.startswith(entry[:-1]) for name in names)), entry


def test_no_flag_has_two_classes(engine):
    assert not [name for name in effects.MODELLED[engine] if effects.has_no_effect(engine, name)]


def test_only_credentials_are_hidden(engine):
    hidden = {flag.name for flag in table(engine).flags.values() if is_secret(flag.name) and flag.kind != "switch"}
    assert hidden <= {"api_key", "admin_api_key", "hf_token", "ssl_keyfile_password", "watermark_config"}


def test_former_spellings_are_gone_from_the_parser(engine):
    assert not table(engine).former.keys() & table(engine).flags.keys()


def test_no_flag_at_its_default_is_unmodelled(engine):
    for spelling, flag in table(engine).flags.items():
        if flag.default is not None and flag.name != "model" and flag.kind != "switch":
            command = parse_command([engine, "serve", "m", spelling, str(flag.default)])
            assert command.unmodelled == [], spelling
