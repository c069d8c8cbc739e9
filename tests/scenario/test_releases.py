import pytest

from dryserve.errors import InputError
from dryserve.scenario import releases
from dryserve.scenario.flags import table
from dryserve.scenario.parse import parse_command


def vllm(flags, version):
    return parse_command(f"vllm serve m {flags}", version=version)


def test_old_defaults_are_flags_that_nobody_gave():
    command = parse_command("docker run vllm/vllm-openai:v0.10.2 --model m")
    assert command.flags == {
        "async_scheduling": False,
        "compilation_config": {"cudagraph_mode": "PIECEWISE", "pass_config": {"fuse_allreduce_rms": False}},
        "gpu_memory_utilization": 0.9,
    }
    assert (command.text, command.unmodelled) == ("vllm serve m", [])
    assert "scheduling rules are always those of 0.33.0" in releases.notes(command)[0]
    assert releases.notes(vllm("", "0.33.0rc1")) == []


@pytest.mark.parametrize(("version", "flag"), [("0.13.9", False), ("0.14.0rc1", None), ("0.9.0.1", False)])
def test_a_change_starts_at_its_release(version, flag):
    assert vllm("", version).flags.get("async_scheduling") is flag


def test_what_is_given_wins_in_old_spellings_too():
    given = "--async-scheduling -cc.pass_config.enable_fi_allreduce_fusion true -cc.full_cuda_graph true"
    flags = vllm(given + " --cuda-graph-sizes 2048", "0.10.2").flags
    assert (flags["async_scheduling"], flags["max_cudagraph_capture_size"]) == (True, 2048)
    assert flags["compilation_config"] == {"cudagraph_mode": "FULL", "pass_config": {"fuse_allreduce_rms": True}}
    for flag, off in (("", True), ("--enable-piecewise-cuda-graph", None)):
        command = parse_command(f"sglang serve --model-path m {flag}", version="0.5.9")
        assert command.flags.get("disable_prefill_cuda_graph") is off


def test_a_newer_release_may_have_unknown_flags():
    given = "--novel-switch --novel-size 3 --novel-config.depth 2 --novel-token s3cret -tp 2"
    command = vllm(given, "0.40.0")
    assert sorted(command.unmodelled) == ["--novel-config", "--novel-size", "--novel-switch", "--novel-token"]
    assert command.flags["tensor_parallel_size"] == 2
    assert "s3cret" not in repr(command)
    with pytest.raises(InputError, match="no flag --novel-switch"):
        vllm(given, "0.33.0")


@pytest.mark.parametrize(("engine", "oldest"), [("vllm", "0.8.0"), ("sglang", "0.4.6")])
def test_the_table_names_real_flags(engine, oldest):
    flags = parse_command([engine, "serve", "m"], version=oldest).flags
    assert flags.keys() <= {flag.name for flag in table(engine).flags.values()}
