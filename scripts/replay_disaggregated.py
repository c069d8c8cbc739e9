"""Replays dstack's runs of SGLang with separate prefill and decode, and prints the errors as a table."""

import argparse
import csv
from pathlib import Path
from statistics import median

import dryserve

FIGURES = {"mean_ttft_ms": "ttft_mean_ms", "mean_tpot_ms": "tpot_mean_ms", "output_throughput": "output_tok_s"}
RELEASE = "0.5.2"  # the newest when the runs were made


def errors(row: dict[str, str]) -> list[float]:
    """Answers stopped at EOS, and only their total is known. They are spread evenly around its mean."""
    requests, cap = int(row["num_requests"]), int(row["osl"])
    mean = int(row["total_output_tokens"]) / requests
    reach = min(mean - 1, cap - mean)
    workload = {"requests": requests, "concurrency": int(row["concurrency"]), "input_tokens": int(row["isl"])}
    workload |= {"output_tokens": {"min": round(mean - reach), "max": round(mean + reach)}}
    summary = dryserve.simulate(
        {
            "gpu": "h200-sxm",
            "serve": f"sglang serve --model-path {row['model']} --tp-size {row['tp']}",
            "engine_version": RELEASE,
            "replicas": int(row["decode_workers"]),
            "prefill": {"replicas": int(row["prefill_workers"])},
            "workload": workload | {"max_tokens": cap, "ignore_eos": False},
        }
    ).summary
    return [summary[ours] / float(row[theirs]) - 1 for ours, theirs in FIGURES.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    groups: dict[str, list[list[float]]] = {}
    for row in csv.DictReader(parser.parse_args().table.read_text().splitlines()):
        found = errors(row)
        for name in (f"{row['prefill_workers']} prefill, {row['decode_workers']} decode", "all"):
            groups.setdefault(name, []).append(found)
    print("| replicas | runs | mean TTFT | mean TPOT | output tokens a second |\n" + "|---" * 5 + "|")
    for name, runs in sorted(groups.items()):
        cells = (f"{median(map(abs, one)):.0%} ({median(one):+.0%})" for one in zip(*runs, strict=True))
        print(f"| {name} | {len(runs)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
