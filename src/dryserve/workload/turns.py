"""Block ids of whole prompts as runs, such that a turn's answer is part of the next turn's prompt."""

from mypy_extensions import i64

from dryserve.workload.request import Run
from dryserve.workload.texts import branch


class Turn:
    """A call's text. Only one later call may go on in the same run, or two would generate the same tokens."""

    def __init__(self, text: Run, ids: list[int], total: i64) -> None:
        self.text = text
        self.ids = ids  # of its prompt's whole blocks
        self.total = total
        self.continued = False

    def text_sharing(self, tokens: i64) -> Run:
        if tokens < self.total or self.continued:
            return branch(self.text, min(tokens, self.total))
        self.continued = True
        return self.text


class _Node:
    def __init__(self, text: Run, first: i64, ids: list[int]) -> None:
        self.text = text
        self.first = first
        self.ids = ids
        self.children: dict[tuple[int, int], _Node] = {}
        self.last: Turn | None = None


class TurnTree:
    """If `one_program` has all the prompts, a turn may continue any other, and not only the one it is said to."""

    def __init__(self, block_size: i64, one_program: bool) -> None:
        self.block_size = block_size
        self.one_program = one_program
        self.top = _Node(Run(), 0, [])

    def knows(self, ids: list[int]) -> bool:
        return bool(ids) and (0, ids[0]) in self.top.children

    def turn(self, ids: list[int], prompt: i64, answer: i64, last: Turn | None, fresh: Run | None) -> Turn:
        """`fresh` is the text for a prompt that begins like no other."""
        ids = ids[: prompt // self.block_size]  # a short last block changes its id once the answer fills it
        node, at = self._find(ids)
        if self.one_program and not self._goes_on(last, ids, prompt, at):
            last = node.last
        if last is not None and self._goes_on(last, ids, prompt, at):
            text = last.text_sharing(prompt)
        else:
            text = fresh or branch(node.text, at * self.block_size)
        turn = Turn(text, ids, prompt + answer)
        if node.text is text and at == node.first + len(node.ids):
            node.ids.extend(ids[at:])
        elif at < len(ids):
            child = _Node(text, at, ids[at:])
            node.children[int(at), ids[at]] = child
            node = child
        if self.one_program:
            node.last = turn
        return turn

    def _goes_on(self, last: Turn | None, ids: list[int], prompt: i64, known: i64) -> bool:
        if last is None or last.continued or prompt < last.total or known * self.block_size > last.total:
            return False
        return ids[: len(last.ids)] == last.ids

    def _find(self, ids: list[int]) -> tuple[_Node, i64]:
        """The node with the longest match, and the blocks matched."""
        node = self.top
        at: i64 = 0
        count: i64 = len(ids)
        while True:
            known, first = node.ids, node.first
            stop: i64 = min(count, first + len(known))
            if ids[at:stop] == known[: stop - first]:
                at = stop
            while at < stop and known[at - first] == ids[at]:
                at += 1
            child = node.children.get((int(at), ids[at])) if at < count else None
            if child is None:
                return node, at
            node = child
