# Multi-turn chat on two SGLang replicas. Try --set replicas=1, or --set serve.disable-radix-cache=true.
gpu: h100-sxm
serve: python -m sglang.launch_server --model-path meta-llama/Llama-3.1-8B-Instruct
replicas: 2
workload: {trace: traces/chat.jsonl, speedup: 10}
slo: {ttft_ms: 500, tpot_ms: 40}
