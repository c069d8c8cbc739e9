# A lighter week on two DGX Sparks. GPU and host share one memory, so the tier that adds room is the disk.
gpu: dgx-spark
serve: >
  python -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B-Instruct-2507 --quantization fp8
  --kv-cache-dtype fp8_e4m3 --page-size 64 --mem-fraction-static 0.55
  --enable-hierarchical-cache --hicache-ratio 1.1 --hicache-storage-backend file
replicas: 2
router: cache-aware
tiers: {storage_gb: 1000, storage_shared: false}
workload:
  agents: {preset: coding-agent, duration_s: 604800, rate: 0.001, daily_swing: 0.7}
slo: {ttft_ms: 20000, tpot_ms: 150}
