"""How much of their answers SGLang expects requests to generate yet."""

from operator import itemgetter

from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.budget import PrefillBudget
from dryserve.engines.sglang.reserve import expected_share


def project(engine: FastEngine, budget: PrefillBudget, candidate: Sequence, ratio: float) -> None:
    """Put a candidate in the budget's outlook, and with the first one all that hold memory."""
    outlook = budget.outlook
    if outlook:
        # SGLang's search for the place stops before the last entry, even if the candidate outlasts it.
        entry = _prospect(engine, candidate, ratio)
        at = 0
        while at < len(outlook) - 1 and outlook[at][0] < entry[0]:
            at += 1
        outlook.insert(at, entry)
    else:
        prospects = [_prospect(engine, one, ratio) for one in [candidate, *engine.running, *budget.batch]]
        outlook.extend([prospect for prospect in prospects if prospect[0] > 0])
        outlook.sort(key=itemgetter(0))


def _prospect(engine: FastEngine, sequence: Sequence, ratio: float) -> tuple[float, int]:
    generated = engine.generated(sequence)
    expected = float(sequence.max_tokens) * expected_share(sequence, ratio)
    return expected - float(generated), sequence.input_tokens + generated
