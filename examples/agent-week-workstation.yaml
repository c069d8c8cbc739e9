# A small team's week of coding agents on one RTX PRO 6000, with vLLM's CPU offload.
gpu: rtx-pro-6000
serve: >
  vllm serve Qwen/Qwen3-30B-A3B-Instruct-2507 --quantization fp8 --kv-cache-dtype fp8 --max-model-len 131072
  --kv-offloading-size 64
workload:
  agents: {preset: coding-agent, duration_s: 604800, rate: 0.003, daily_swing: 0.7}
slo: {ttft_ms: 5000, tpot_ms: 60}
