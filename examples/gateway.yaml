# A gateway's own log, and a command as it stands in a deployment script.
gpu: l40s
replicas: 3
serve: |
  docker run --gpus all -p 8000:8000 -e HF_TOKEN=$HF_TOKEN vllm/vllm-openai:v0.33.0 \
    --model Qwen/Qwen3-8B --max-model-len 32k --kv-cache-dtype fp8
workload:
  trace: traces/gateway.csv
  columns: {end: finished_at, duration: latency_ms, input: tokens_in, output: tokens_out, session: conversation_id}
  where: {status: 200}
slo: {ttft_ms: 1000, tpot_ms: 50}
