"""Writes GOAL files, and runs them."""

from dryserve.network.schedules.flows import read_flows
from dryserve.network.schedules.run import run_schedule


def duration_ps(folder, ranks, fabric):
    """Each rank is a list of stages, and each stage a list of operations that wait for the stage before."""
    lines = [f"num_ranks {len(ranks)}"]
    for rank, stages in enumerate(ranks):
        lines.append(f"rank {rank} {{")
        for at, stage in enumerate(stages):
            for one, operation in enumerate(stage):
                lines.append(f"s{at}_{one}: {operation}")
                lines += [f"s{at}_{one} requires s{at - 1}_{n}" for n in range(len(stages[at - 1]) if at else 0)]
        lines.append("}")
    (folder / "run.goal").write_text("\n".join(lines))
    return run_schedule(read_flows(str(folder / "run.goal")), fabric)["duration_us"] * 1e6
