"""Commands in the shapes that manuals, model cards and servers give them."""

import json

import pytest

from dryserve.catalog.hardware import find_gpu, gpus
from dryserve.catalog.prices import own_prices, usual_prices
from dryserve.catalog.sources import find_config
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario
from dryserve.scenario.parse import parse_command

SERVE = "vllm serve org/m \\\n  -tp 2"
DOCKER = "docker run vllm/vllm-openai org/m -tp 2"


@pytest.mark.parametrize(
    "command",
    [
        f"{SERVE}\n\nvllm bench serve \\\n  --model other --num-prompts 64",
        f"{SERVE}\n$ curl localhost:8000/v1/models -H 'Accept: */*'",
        f"{SERVE}\nKEY=none python3 -m evals --model other",
        f"{DOCKER}\ndocker logs -f server",
        f"docker run --gpus all\nmine:latest\n{SERVE}",
        "vllm serve org/m `\n  --port 80 `\n  -tp 2",
        'CMD ["vllm", "serve", \\\n "org/m", "-tp", "2"]',
        "python3 -m dynamo.vllm --model org/m -tp 2",
        "vllm serve org/m ^\r\n  -tp 2",
        f"{SERVE} --port <port> --host <address of this node> --tokenizer-mode mistral",
    ],
)
def test_what_stands_around_a_server_changes_nothing(command):
    parsed = parse_command(command)
    assert (parsed.model, parsed.flags["tensor_parallel_size"], parsed.unmodelled) == ("org/m", 2, [])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"# node 0\n{SERVE}\n\n# node 1\nA=1 {SERVE} --headless", "more than one server.*first node"),
        (f"{DOCKER}\nsudo {DOCKER}", "more than one container"),
        ("vllm serve <MODEL>", "the model depends on a <placeholder>"),
        (f"{SERVE} --max-model-len <tokens>", "--max-model-len depends on a <placeholder>"),
        (f"{SERVE} ...", "left words out"),
        (f"{SERVE} --omni", "no flag --omni. Remove it, or set engine_version"),
    ],
)
def test_a_refusal_names_the_cause(command, message):
    with pytest.raises(InputError, match=message):
        parse_command(command)


@pytest.mark.parametrize("folder", ["/nowhere/qwen3-8b", "/nowhere/hub/models--Qwen--Qwen3-8B/snapshots/0a1b"])
def test_a_folder_on_another_machine_suggests_its_model(folder):
    with pytest.raises(InputError, match="If it holds Qwen/Qwen3-8B,"):
        find_config(folder)


def test_every_gpu_has_a_price_and_is_found_as_people_write_it():
    assert {gpu.name for gpu in gpus()} == usual_prices().keys()
    assert all(find_gpu(name) == gpu for gpu in gpus() for name in (gpu.name, gpu.device, *gpu.aliases))
    found = [find_gpu(name).name for name in ("RTX4090", "NVIDIA H100", "AMD MI300X")]
    assert found == ["rtx-4090", "h100-sxm", "mi300x"]
    assert own_prices({"rtx4090": 1, "my_card": 2}, {"My Card"}) == {"rtx-4090": 1, "My Card": 2}


def test_vllm_serves_longrope_at_its_short_length_unless_told_otherwise(tmp_path):
    stretched = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    config = find_config("phi-4")[1] | stretched | {"rope_scaling": {"type": "longrope"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def settings(serve):
        return deploy(load_scenario({"gpu": "h100", "serve": serve})).settings

    assert settings(f"vllm serve {tmp_path}").max_model_len == 4096
    assert settings(f"vllm serve {tmp_path} --max-model-len 100k").max_model_len == 100_000
    assert settings(f"sglang serve --model-path {tmp_path}").context_length == 131072


@pytest.mark.parametrize(
    ("flag", "precision"), [("AWQ", "int4"), ("fp4", "nvfp4"), ("int8_per_channel_weight_only", "int8")]
)
def test_quantization_as_recipes_spell_it(flag, precision):
    scenario = load_scenario({"gpu": "b200", "serve": f"vllm serve Qwen/Qwen3-8B -q {flag}"})
    assert deploy(scenario).facts["model"]["precision"] == precision


def test_a_pool_of_no_tokens_is_refused():
    with pytest.raises(InputError, match="kv_tokens must be a whole number >= 1"):
        load_scenario({"gpu": "h100", "serve": SERVE, "kv_tokens": 0})
