from hypothesis import strategies as st
from real.cases import MODEL, pick, spell


@st.composite
def commands(draw):
    block, chunking = draw(pick(16, 4, 1)), draw(pick(True, True, True, False))
    flags = {
        "max-model-len": 384,
        "block-size": block,
        "num-gpu-blocks-override": 1 + draw(pick(20000, 384, 448, 640, 1200)) // block,
        "max-num-batched-tokens": draw(pick(None, 32, 100)) if chunking else draw(pick(None, 384)),
        "max-num-seqs": draw(pick(None, None, 4, 12)),
        "max-num-active-seqs": draw(pick(*[None] * 6, 3)),
        "max-num-scheduled-tokens": draw(pick(*[None] * 6, 24)) if chunking else None,
        "no-enable-chunked-prefill": None if chunking else True,
        "no-enable-prefix-caching": draw(pick(*[None] * 5, True)),
        "no-async-scheduling": draw(pick(None, None, True)),
        "no-scheduler-reserve-full-isl": draw(pick(None, None, True)),
        "scheduling-policy": draw(pick(None, "priority")),
        "watermark": draw(pick(None, None, None, 0.15)),
        "long-prefill-token-threshold": draw(pick(None, None, 10, 40)),
        "long-prefill-token-threshold-adaptive": draw(pick(None, None, True)),
        "prefill-schedule-interval": draw(pick(None, None, None, 6)),
        "max-num-queued-reqs": draw(pick(*[None] * 6, 8)),
        "max-num-queued-tokens": draw(pick(*[None] * 6, 400)),
        "stream-interval": draw(pick(None, None, None, 5)),
    }
    return ["vllm", "serve", MODEL, *spell(flags)]
