"""The constants as a vector of logarithms, their prior, and the robust least squares that moves them."""

import copy
import json
from collections import Counter
from pathlib import Path

import numpy as np
from fit_cases import estimate

from dryserve.cost.constants import default_constants
from dryserve.cost.kernels import Kernels

PRIORS = Path(__file__).with_name("fit_priors.json")
# How far the logarithm of each fitted constant is expected to lie from its prior. The others keep theirs.
SPREADS = {
    "generations": {
        "bandwidth": 0.025, "kv_bandwidth": 0.03, "expert_bandwidth": 0.04, "matmul": 0.05, "expert_matmul": 0.15,
        "attention": 0.08, "kernel_us": 0.12, "attention_us": 0.15, "routing_us": 0.25, "link_time": 0.15,
        "wait_us": 0.5, "launch": 0.15, "unpack_rate": 0.12, "mixed_head_rows": 0.2,
    },
    "formats": {
        "bandwidth": 0.04, "matmul": 0.08, "expert_bandwidth": 0.03, "expert_matmul": 0.12, "routing_us": 0.4,
        "kernels": 0.12, "expert_sm_tflops": 0.12,
    },
    "kernels": {
        "ridge": 0.1, "expert_ridge": 0.15, "expert_independence": 0.06, "block_kernels": 0.25, "latent_kernels": 0.5,
        "sampling_kernels": 0.5, "fused_kernels": 0.3, "elementwise": 0.1, "logit_bytes": 0.4, "head_ns": 0.3,
        "latent_attention": 0.2, "expert_skew": 0.7, "expert_padding": 0.4, "narrow_width": 0.4, "piece_us": 0.6,
        "sm_gb_s": 0.25, "split_kernels": 0.2, "launch_spread": 0.6,
    },
    "early": {"latent_serial": 0.8, "ring_latency": 0.5},
    "engines": {
        "step_us": 0.4, "request_us": 0.4, "token_us": 0.5, "gap_us": 0.5, "gap_request_us": 0.6, "launch_us": 0.3,
        "routing_launches": 0.5, "piece_launch_us": 0.3, "http_us": 0.5, "tokenize_us": 0.4, "latency_us": 0.6,
        "stream_us": 0.7,
    },
}  # fmt: skip
AMD = ("cdna3", "cdna4")
AMD_SPREAD = 3  # times as wide, as no kernel timings stand behind its priors
WIDEST = 0.5
PCIE_SPREAD = 0.25  # two tables of all-reduce times on this generation's cards differ by a factor of 2.4
NOISE = np.array([0.03, 0.12])  # of TPOT and TTFT
DOUBTFUL_TTFT = "aic_nvidia"  # this source gives neither its request counts nor its statistic
STEP = 0.03
MOST_BANDWIDTH = 0.96


class Space:
    """A constant's logarithm is its prior's plus a sum of standard normal `effects`, each times a spread.

    What all generations share is an effect, so one that was never measured gains from the others.
    """

    def __init__(self):
        self.prior = json.loads(PRIORS.read_text())
        columns = []
        for section, spreads in SPREADS.items():
            for name, spread in spreads.items():
                if section in ("kernels", "early"):
                    columns.append({(section, name): spread})
                    continue
                owners = [
                    owner for owner, values in self.prior[section].items() if owner != "16-bit" and name in values
                ]
                own, common = (1, 0.5) if section == "formats" else (0.6, 1)
                columns += [{(section, owner, name): own * spread} for owner in owners]
                columns.append({(section, owner, name): common * spread for owner in owners})
                if section == "generations":
                    columns.append({(section, owner, name): min(AMD_SPREAD * spread, WIDEST) for owner in AMD})
        columns.append({("generations", "blackwell-rtx", "link_time"): PCIE_SPREAD})
        self.paths = sorted({path for column in columns for path in column})
        self.spreads = np.array([[column.get(path, 0) for column in columns] for path in self.paths])

    def table(self, logs):
        table = copy.deepcopy(self.prior)
        for path, log in zip(self.paths, logs, strict=True):
            owner = table[path[0]] if len(path) == 2 else table[path[0]][path[1]]
            value = owner[path[-1]] * np.exp(log)
            if path[0] == "generations" and path[-1].endswith("bandwidth"):
                value = min(value, MOST_BANDWIDTH)
            owner[path[-1]] = float(f"{value:.4g}")
        return table

    def constants(self, effects):
        return self.table(self.spreads @ effects)

    def jacobian(self, cases, effects):
        """Of each case's metrics by each effect."""
        logs = self.spreads @ effects
        base = estimate(cases, self.table(logs))
        slopes = np.zeros((*base.shape, len(self.paths)))
        for column, path in enumerate(self.paths):
            rows = [row for row, case in enumerate(cases) if len(path) == 2 or path[1] in _owners(case, path[0])]
            if rows:
                moved = estimate(
                    [cases[row] for row in rows], self.table(logs - STEP * (np.arange(len(logs)) == column))
                )
                slopes[rows, :, column] = (base[rows] - moved) / STEP
        return slopes @ self.spreads


def _owners(case, section):
    replica = case.deployment.replica
    if section == "formats":
        kernels = Kernels(replica.gpu, replica.model, default_constants(), case.scales, early=False)
        used = [kernels.format(kind)[0] for group in replica.model.groups for kind in group.precisions.values()]
        return [name for name, kind in default_constants().formats.items() if any(kind is one for one in used)]
    return replica.gpu.generation, replica.command.engine


def weights(cases):
    """The errors of one group are alike, so its n cases count as about 2 sqrt(n) independent ones."""
    sizes = Counter(case.group for case in cases)
    return np.array([2 / np.sqrt(sizes[case.group]) for case in cases])


def solve(cases, errors, jacobian, effects, kept=None, damping=0.0):
    """The most probable effects under heavy-tailed noise, if errors move linearly from those at `effects`."""
    counts = np.outer(weights(cases) * (1 if kept is None else kept), np.ones(2)) * ~np.isnan(errors[:, :2])
    counts[[case.id.startswith(DOUBTFUL_TTFT) for case in cases], 1] /= 5
    scaled = np.nan_to_num(errors[:, :2] / NOISE).ravel()
    slopes = (jacobian[:, :2] / NOISE[:, None]).reshape(len(scaled), -1)
    # What a recorded run did is known request by request, so it is no outlier.
    recorded = np.array([["sweep" not in case.record] * 2 for case in cases])
    tails = np.where(recorded, 0, 0.9)
    move = np.zeros_like(effects)
    for _ in range(25):
        weight = counts.ravel() / (1 + (scaled + slopes @ move) ** 2 / 4) ** tails.ravel()
        normal = slopes.T @ (weight[:, None] * slopes) + (1 + damping) * np.eye(len(effects))
        move = -np.linalg.solve(normal, slopes.T @ (weight * scaled) + effects)
    return effects + move
