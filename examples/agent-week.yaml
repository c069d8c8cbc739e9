# A week of coding agents, over a million calls, on a fleet with a host tier and a cache-aware router.
gpu: h200-sxm
serve: >
  python -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B-Instruct-2507 --kv-cache-dtype fp8_e4m3 --page-size 64
  --enable-hierarchical-cache --hicache-ratio 1.5
replicas: 12
# By default this router lets a shared system prompt pull 64 more requests to one replica, too many for long contexts.
router: {name: cache-aware, balance_abs_threshold: 8}
workload:
  agents: {preset: coding-agent, duration_s: 604800, rate: 0.03, daily_swing: 0.7}
slo: {ttft_ms: 3000, tpot_ms: 40}
