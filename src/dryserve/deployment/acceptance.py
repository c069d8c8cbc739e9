"""The chance that a verify step accepts at least one draft, at least two, and so on."""

from dryserve.deployment.replica import Replica
from dryserve.engines.features.settings import Speculation
from dryserve.errors import InputError
from dryserve.scenario.schema import SpeculationKeys

# The chance that a draft is accepted, given that those before it were. docs/speculation.md has the sources.
USUAL_RATES = {"eagle": 0.63, "eagle3": 0.77, "mtp": 0.8, "draft-model": 0.58, "ngram": 0.42}


def acceptance(speculation: Speculation, keys: SpeculationKeys | None, replica: Replica) -> tuple[float, ...]:
    if speculation.acceptance:
        if keys is not None:
            raise InputError("The command's synthetic acceptance leaves the key speculation no effect. Remove one.")
        return speculation.acceptance
    reach = min(speculation.depth, speculation.verified - 1)  # a small tree cannot be as deep as its steps
    if keys is None:
        chances = _chain(USUAL_RATES[speculation.method], reach)
        replica.note(
            f"Acceptance depends on the drafter and the text. An accept length of {1 + sum(chances):.2f} is assumed: "
            "give a measured one as speculation.accept_length."
        )
    elif keys.accept_length is not None:
        chances = _chain(_rate_for(keys.accept_length, keys.at_depth or reach), reach)
    elif isinstance(keys.acceptance, list):
        chances = _extended(keys.acceptance, reach)
    else:
        chances = _chain(keys.acceptance or 0, reach)
    return (*chances, *[0.0] * (speculation.depth - reach))


def _chain(rate: float, depth: int) -> list[float]:
    return [rate ** (position + 1) for position in range(depth)]


def _extended(logged: list[float], depth: int) -> list[float]:
    """Further positions fall off as the last one did."""
    before = logged[-2] if logged[1:] else 1
    further = _chain(logged[-1] / before if before else 0, depth - len(logged))
    return logged[:depth] + [logged[-1] * chance for chance in further]


def _rate_for(length: float, depth: int) -> float:
    if length > depth + 1:
        raise InputError(
            f"speculation.accept_length is {length:g}, but a step with {depth} drafts yields at most {depth + 1} "
            "tokens. If it was measured with more drafts, give their number as speculation.at_depth."
        )
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(_chain(middle, depth)) <= length - 1 else (low, middle)
    return low
