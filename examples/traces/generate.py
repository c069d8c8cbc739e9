"""Writes the example traces beside this file: python examples/traces/generate.py [FOLDER]."""

import csv
import json
import sys
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

BLOCK = 512
SYSTEM_PROMPTS = (1024, 1536, 3072)


class Turn(NamedTuple):
    seconds: float
    conversation: int
    system: int
    prompt: int
    answer: int
    history: int


def chat(random: Random, conversations: int, per_second: float) -> list[Turn]:
    """Conversations that start with one of a few system prompts and grow by each question and answer."""
    turns, start = [], 0.0
    for conversation in range(conversations):
        system = random.randrange(len(SYSTEM_PROMPTS))
        seconds, history = start, SYSTEM_PROMPTS[system]
        for _ in range(1 + int(random.expovariate(1 / 3))):
            prompt = history + 1 + int(random.lognormvariate(5.3, 1.0))
            answer = 1 + int(random.lognormvariate(5.2, 0.7))
            turns.append(Turn(seconds, conversation, system, prompt, answer, history))
            history = prompt + answer
            seconds += 2 + answer / 40 + random.expovariate(1 / 12)
        start += random.expovariate(per_second)
    return sorted(turns)


def write_mooncake(path: Path, turns: list[Turn]) -> None:
    fresh = count()
    systems = [[next(fresh) for _ in range(tokens // BLOCK)] for tokens in SYSTEM_PROMPTS]
    whole_blocks: dict[int, list[int]] = {}
    with path.open("w", newline="\n") as file:
        for turn in turns:
            ids = whole_blocks.setdefault(turn.conversation, list(systems[turn.system]))
            ids += [next(fresh) for _ in range(turn.prompt // BLOCK - len(ids))]
            row = {
                "timestamp": round(turn.seconds * 1000),
                "input_length": turn.prompt,
                "output_length": turn.answer,
                "hash_ids": ids + ([next(fresh)] if turn.prompt % BLOCK else []),
            }
            print(json.dumps(row), file=file)


def write_gateway(path: Path, turns: list[Turn], random: Random) -> None:
    """A gateway logs each call when it ends, failures too."""
    opened = datetime(2025, 3, 3, 9, tzinfo=UTC)
    rows = []
    for turn in turns:
        failed = random.random() < 0.02
        latency_ms = 5 if failed else round(60 + (turn.prompt - turn.history) / 20 + turn.answer * 14)
        finished = opened + timedelta(seconds=turn.seconds, milliseconds=latency_ms)
        status, answer = (429, 0) if failed else (200, turn.answer)
        stamp = finished.isoformat(timespec="milliseconds")
        rows.append((stamp, latency_ms, status, f"c{turn.conversation:04}", turn.prompt, answer))
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("finished_at", "latency_ms", "status", "conversation_id", "tokens_in", "tokens_out"))
        writer.writerows(sorted(rows))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    write_mooncake(folder / "chat.jsonl", chat(Random(1), conversations=400, per_second=1.5))
    write_gateway(folder / "gateway.csv", chat(Random(2), conversations=600, per_second=2.0), Random(3))
