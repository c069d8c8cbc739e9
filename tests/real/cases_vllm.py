from hypothesis import strategies as st
from real.cases import MIXTURE, MODEL, pick, spell


@st.composite
def commands(draw):
    block, chunking = draw(pick(16, 4, 1, 32)), draw(pick(True, True, True, False))
    length = draw(pick(384, 384, 192))
    offload = draw(pick(None, None, None, 0.01, 0.03, 0.08, 1))  # a GiB holds 8,192 tokens of MODEL
    pool = draw(pick(20000, length, length, length + 64, 640, 1200))
    if offload:
        block = max(block, 2)  # with blocks of one token, vLLM loads a prompt of one token for ever
        pool = min(pool, 512)
    flags = {
        "max-model-len": length,
        "block-size": block,
        "num-gpu-blocks-override": 1 + pool // block,
        "max-num-batched-tokens": draw(pick(None, 32, 100, 12)) if chunking else draw(pick(None, length)),
        "max-num-seqs": draw(pick(None, None, 4, 12)),
        "max-num-active-seqs": draw(pick(*[None] * 6, 3)),
        "max-num-scheduled-tokens": draw(pick(None, None, None, None, 24, 3, 60)) if chunking else None,
        "no-enable-chunked-prefill": None if chunking else True,
        "no-enable-prefix-caching": draw(pick(*[None] * 5, True)),
        "no-async-scheduling": draw(pick(None, None, True)),
        "no-scheduler-reserve-full-isl": draw(pick(None, None, True)),
        "scheduling-policy": draw(pick(None, "priority")),
        "watermark": draw(pick(None, None, None, 0.15, 0.5)),
        "long-prefill-token-threshold": draw(pick(None, None, 10, 40, 2)),
        "long-prefill-token-threshold-adaptive": draw(pick(None, True)),
        "prefill-schedule-interval": draw(pick(None, None, None, 2, 6, 25)),
        "max-num-queued-reqs": draw(pick(*[None] * 6, 4)),
        "max-num-queued-tokens": draw(pick(*[None] * 6, 200)),
        "performance-mode": draw(pick(None, None, "throughput")),
        "pipeline-parallel-size": draw(pick(*[None] * 5, 2, 3)),
        "data-parallel-size": draw(pick(*[None] * 6, 2)),
        "stream-interval": draw(pick(None, None, None, 5)),
        "kv-offloading-size": offload,
    }
    if offload and flags["scheduling-policy"]:
        flags["no-scheduler-reserve-full-isl"] = None  # or vLLM can hang, with loads that hold each other's blocks
    return ["vllm", "serve", draw(pick(MODEL, MIXTURE)), "--quantization", "fp8", *spell(flags)]
