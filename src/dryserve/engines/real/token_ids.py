"""Token ids for texts that have none. Equal texts get equal ids."""

from dryserve.workload.request import Request, Run

_FIRST_ID = 1 << 20  # above any vocabulary


class TokenIds:
    """A token's id is the first, plus the serial number of its run, plus its position."""

    def __init__(self, keys_pairs: bool) -> None:
        """With `keys_pairs`, storage goes by pairs of tokens."""
        self._keys_pairs = keys_pairs
        self._serials: dict[Run, int] = {}
        self._stored: list[Run] = []  # by serial

    def at(self, run: Run, position: int) -> int:
        serial = self._serials.setdefault(run, len(self._stored))
        if serial == len(self._stored):
            self._stored.append(run.pairs() if self._keys_pairs else run)
        return _FIRST_ID + serial + position

    def prompt(self, request: Request) -> list[tuple[int, int]]:
        """As ranges."""
        if not request.input_tokens:
            return []
        runs = request.text.at(request.input_tokens - 1).lineage()
        ends = [run.start for run in runs[1:]] + [request.input_tokens]
        return [(self.at(run, run.start), self.at(run, end)) for run, end in zip(runs, ends, strict=True)]

    def stored_text(self, token: int, position: int) -> Run:
        """What storage knows the text by that has this token there."""
        return self._stored[token - _FIRST_ID - position]
