"""What `dryserve train` prints."""

from dryserve.report.text import Json, figure, labelled, printable

_REMEDY = "Raise tp or pp, lower micro_batch, or set sharding: fsdp or recompute: full."


def format_training(summary: Json) -> str:
    layout = ", ".join(f"{kind.upper()} {size}" for kind, size in summary["layout"].items() if size > 1)
    step, memory = summary["step_seconds"], summary["memory_gib"]
    times = {name: summary[f"{name}_seconds"] for name in ("compute", "optimizer", "bubble")}
    times |= {f"exposed {kind.upper()}": seconds for kind, seconds in summary["exposed_seconds"].items()}
    stage = f" of stage {summary['fullest_stage']}" if summary["layout"]["pp"] > 1 else ""
    verdict = "fits" if summary["fits"] else f"DOES NOT FIT. {_REMEDY}"
    lines = [
        labelled("Model", f"{summary['model']}, {figure(summary['parameters'] / 1e9)}B parameters"),
        labelled("GPUs", f"{summary['gpus']:,} x {summary['gpu']}" + (f": {layout}" if layout else "")),
        labelled("Network", summary["network"]),
        labelled(
            "Throughput", "{tokens_per_second:,.0f} tokens/s, {tokens_per_gpu_second:,.0f} a GPU".format(**summary)
        ),
        labelled("MFU", "{mfu:.1%}, {tflops_per_gpu:,.0f} TFLOPS a GPU".format_map(summary)),
        "",
        labelled("Step", f"{step:,.3f} s"),
        *(labelled(f"  {name}", f"{time:8,.3f} s {time / step:6.1%}") for name, time in times.items() if time),
        "",
        labelled("Memory", f"{memory['total']:,.1f} of {memory['capacity']:,.1f} GiB on a GPU{stage}: {verdict}"),
        *(
            labelled(f"  {name}", f"{size:8,.1f} GiB")
            for name, size in memory.items()
            if name not in ("total", "capacity")
        ),
    ]
    return printable([lines])
