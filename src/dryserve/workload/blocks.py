"""How many tokens a block id stands for."""

from dryserve.errors import InputError
from dryserve.workload.files import Page

POWERS_OF_TWO = tuple(1 << power for power in range(17))
_SAMPLE_PROMPTS = 32


def check_blocks(page: Page, at: int, ids: list[int], tokens: int, size: int, setting: str = "the block size") -> None:
    """A short last block may have an id or not."""
    if ids and not tokens // size <= len(ids) <= -(-tokens // size):
        problem = f"{len(ids)} ids for {tokens} tokens do not fit blocks of {size} tokens"
        raise page.error(at, f"{problem}. Correct them, or {setting}.")


def fitting_size(path: str, inputs: list[int], ids: list[list[int]], usual: int) -> int:
    """The size that fits most of the longest prompts."""
    pairs = {(tokens, len(blocks)) for tokens, blocks in zip(inputs, ids, strict=True) if blocks and tokens}
    sample = sorted(pairs)[-_SAMPLE_PROMPTS:]
    sizes = {*POWERS_OF_TWO, *(-(-tokens // count) for tokens, count in sample)}
    sizes |= {tokens // count or 1 for tokens, count in sample}
    scores = {size: _fit(size, sample) for size in sizes}
    top = max(scores.values())
    best = sorted(size for size in sizes if scores[size] == top)
    if usual in best:
        return usual
    if len(best) > 1:
        raise InputError(
            f"{path}: the hash counts fit blocks of {best[0]} tokens as well as {best[-1]}. Set workload.block_size."
        )
    return best[0]


def _fit(size: int, sample: list[tuple[int, int]]) -> tuple[int, bool, bool]:
    """How many (tokens, ids) pairs a block size fits. Ties go to a power of two, then to an id for a short block."""
    with_short = sum(-(-tokens // size) == count for tokens, count in sample)
    without = sum(tokens // size == count for tokens, count in sample)
    return max(with_short, without), size in POWERS_OF_TWO, with_short >= without
