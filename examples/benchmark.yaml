# What `vllm bench serve --max-concurrency 64` would print for a 70B model on four GPUs.
gpu: h100-sxm
serve: vllm serve meta-llama/Llama-3.1-70B-Instruct --tensor-parallel-size 4 --max-model-len 8k
workload:
  requests: 640
  concurrency: 64
  input_tokens: {min: 819, max: 1024}
  output_tokens: 256
