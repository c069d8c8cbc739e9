"""The one error that users are meant to see."""

from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message names the file, the line or key, and the remedy."""


def did_you_mean(word: str, known: Iterable[str], alike: float = 0.5) -> str:
    """A sentence to append that suggests the nearest known word, or "" where none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(known), n=1, cutoff=alike)
    return f" Did you mean {nearest[0]}?" if nearest else ""
