# `dryserve plan` finds the cheapest of these that meets the SLO. `dryserve sweep` simulates them all.
gpu: h100-sxm
serve: vllm serve Qwen/Qwen3-8B
workload:
  requests: 600
  rate: 20
  input_tokens: 2048
  output_tokens: 200
  shared_prefix: {groups: 8, tokens: 1024}
slo: {ttft_ms: 300, tpot_ms: 25}
prices: {h100-sxm: 2.80}
search:
  gpu: [h100-sxm, a100-sxm-80gb, l40s]
  serve:
    - vllm serve Qwen/Qwen3-8B
    - python -m sglang.launch_server --model-path Qwen/Qwen3-8B
  serve.tensor-parallel-size: [1, 2]
  replicas: {min: 1, max: 6}
