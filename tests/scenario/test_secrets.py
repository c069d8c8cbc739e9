import pytest

from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario

SECRET = "s3cr3tVALUE"


def load(tmp_path, text):
    (tmp_path / "s.yaml").write_text("gpu: h100-sxm\n" + text.replace("SECRET", SECRET))
    return load_scenario(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --api-key SECRET other-SECRET",
        "vllm serve m --api_k=SECRET --hf-token SECRET",
        "vllm serve m --api-key -SECRET",
        "vllm serve m --api-key <your SECRET>",
        "vllm serve m --served-model-name $MY_TOKEN",
        "vllm serve m --served-model-name hf_SECRETaaaaaaaaaaaaaaaaaaaaaaa",
        "vllm serve m --port $(echo SECRET)",
        "vllm serve s3://me:SECRET@bucket/m",
        "vllm serve m --otlp-traces-endpoint 'https://host/?token=SECRET&a=1'",
        """vllm serve m --kv-transfer-config '{"a": {"aws_secret_access_key": "SECRET", "b": "redis://:SECRET@h"}}'""",
        "vllm serve m --model-loader-extra-config.password SECRET",
        "HF_TOKEN=SECRET VLLM_API_KEY=SECRET S3_ACCESS_KEY_ID=SECRET ANY=SECRET vllm serve m",
        "docker run -e HUGGING_FACE_HUB_TOKEN=SECRET -e MY_TOKEN --label SECRET vllm/vllm-openai m",
        "hf auth login --token SECRET && vllm serve m",
        "sglang serve m --admin-api-key SECRET --ssl-keyfile-password SECRET",
        """sglang serve m --hicache-storage-backend-extra-config "{'password': 'SECRET'}" """,
        """sglang serve m --watermark-config '{"key_b": "SECRET"}'""",
        "vllm serve m --config c.yaml",
    ],
)
def test_a_result_holds_no_secret(command, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    (tmp_path / "c.yaml").write_text(f"api-key: {SECRET}\nhf_token: {SECRET}")
    assert SECRET not in repr(load(tmp_path, f"serve: |\n  {command}"))


@pytest.mark.parametrize(
    "text",
    [
        "serve: vllm serve m --apikey SECRET",
        "serve: vllm serve m --api-kye=SECRET",
        "serve: vllm serve m --api-keySECRET",
        "serve: vllm serve m --api-key:SECRET",
        "serve: vllm serve m api-key SECRET",
        "serve: vllm serve m -tp SECRET",
        "serve: vllm serve m --api-key 'SECRET",
        "serve: sglang serve m --api-key a SECRET",
        "serve: sglang serve m --hf-token SECRET",
        "serve: HF_TOKEN=SECRET trtllm-serve m",
        """serve: vllm serve m -cc '{"token":"SECRET"'""",
        "serve: vllm serve m --api-key SECRET: x",
        'serve: "vllm serve m --api-key SECRET',
        "serve: vllm serve m\n--api-key SECRET: x",
        "serve: vllm serve m\nhf_token: SECRET",
        "serve: [vllm, serve, m, --apikey SECRET]",
        "serve: [vllm, serve, m, --api-key, *SECRET]",
    ],
)
def test_a_message_holds_no_secret(text, tmp_path):
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    assert SECRET not in str(caught.value)
