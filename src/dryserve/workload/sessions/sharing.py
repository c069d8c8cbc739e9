"""From the hashed bytes of recorded prompts to the tokens that they share.

The hashes say at which byte two prompts part. The server's counts say at which token each prompt and answer ends, and
a parting is placed between those in proportion to its bytes.
"""

from collections import defaultdict
from itertools import accumulate
from math import gcd
from statistics import fmean, median_high

from msgspec import Struct

from dryserve.workload.asked import Asked, Picture
from dryserve.workload.recorded import BLOCK_BYTES, HASH_CHARS, ID_BYTES, Line, blocks

# How far a parting may be from its estimate: a block, a template's preamble, and a share of the way to a known token.
_SLACK_TOKENS = 32
_SLACK_SHARE = 0.25
_PRIOR_ENDS = 3  # as many ends as the usual rate of tokens counts for
_LARGEST_PAGE = 256
_TEMPLATE_TOKENS = 8  # of a generation prompt, which a template may write otherwise in the history


class Prompt(Struct, eq=False):
    """What is kept of a line."""

    number: int  # in order of time
    recorder: str
    id: int
    start_ns: int
    end_ns: int
    input_tokens: int
    answer: int
    max_tokens: int
    priority: int
    parent: "Prompt | None"
    asked: Asked | None
    # Its text has `shared` tokens of that of `base`. If it `goes_on`, it is the same run.
    base: "Prompt | None" = None
    shared: int = 0
    goes_on: bool = False

    @property
    def total(self) -> int:
        return self.input_tokens + self.answer


class _Bytes(Struct, eq=False):
    """A prompt's bytes. They equal those of `source` in the first `first` blocks, so only the rest are described."""

    prompt: Prompt
    source: "_Bytes | None"
    first: int
    hashes: str
    parts: tuple[int, ...]  # from the one that holds block `first`
    blocks_before: int  # those parts
    size: int
    token_ids: bool
    cached: int
    holds_answer: bool
    parent_bytes: int
    images: tuple[tuple[int, int], ...]  # the block and the byte of each
    known: tuple[tuple[int, int], ...] = ()  # (byte, token), rising

    def byte_at(self, block: int) -> int:
        """Where a prompt that first differs in this block is likeliest to part from this one."""
        start, left = self.size - sum(self.parts), block - self.blocks_before
        for size in self.parts:
            if left < blocks(size):
                before = left * BLOCK_BYTES
                return start + (before + min(BLOCK_BYTES, size - before) // 2 if left else 0)
            left -= blocks(size)
            start += size
        return start


class Sharing:
    """Of one recorder's prompts. They are added in order of time, and then all settled at once."""

    def __init__(self) -> None:
        self._all: list[_Bytes] = []
        self._children: dict[tuple[_Bytes | None, int, str], _Bytes] = {}  # by source, block and that block's hash
        self._parted: defaultdict[tuple[_Bytes, int], list[_Bytes]] = defaultdict(list)  # by source and block
        self._partings: dict[tuple[_Bytes, int], int] = {}
        self._continued: set[Prompt] = set()
        self._page = 0  # of the recorded cache, in tokens

    def add(self, prompt: Prompt, line: Line) -> None:
        hashes, at, source = line.hashes, 0, None
        while child := self._children.get((source, at, hashes[at * HASH_CHARS : (at + 1) * HASH_CHARS])):
            at += _equal_blocks(child.hashes, hashes, at)
            source = child
        part, blocks_before = len(line.parts), len(hashes) // HASH_CHARS
        while blocks_before > at:
            part -= 1
            blocks_before -= blocks(line.parts[part])
        new = _Bytes(
            prompt,
            source,
            at,
            hashes[at * HASH_CHARS :],
            tuple(line.parts[part:]),
            blocks_before,
            sum(line.parts),
            line.token_ids,
            0 if line.pictures else line.cached_tokens or 0,  # with images, hits say nothing of where texts part
            line.holds_answer,
            line.parent_bytes,
            _image_places(line),
        )
        self._all.append(new)
        if new.hashes:
            self._children[source, at, new.hashes[:HASH_CHARS]] = new
        if source:
            self._parted[source, at].append(new)

    def settle(self) -> None:
        """Gives each prompt what it shares, and its pictures their offsets."""
        self._children.clear()
        counts = gcd(*(one.cached for one in self._all))
        self._page = min(counts & -counts, _LARGEST_PAGE)
        keeps_answers = self._keeps_answers()
        for one in self._all:
            one.hashes = ""
            self._place(one, keeps_answers)

    def _keeps_answers(self) -> bool:
        """False if hits mostly end with the last prompt: the template then rewrites an answer that is sent back."""
        votes, slack = 0, self._page + _TEMPLATE_TOKENS
        for one in self._all:
            parent = one.prompt.parent
            if parent and one.cached and one.holds_answer and parent.answer > slack:
                beyond = one.cached - parent.input_tokens
                votes += 1 if beyond > 0 else -1 if beyond > -slack else 0
        return votes >= 0

    def _place(self, one: _Bytes, keeps_answers: bool) -> None:
        prompt, source, parent = one.prompt, one.source, one.prompt.parent
        byte, offsets = 0, []
        if source:
            byte = min(source.byte_at(one.first), one.size)
            # An image that both have stands at one token, before they part.
            offsets = [old.offset for old in _pictures(source)[: sum(block < one.first for block, _ in one.images)]]
            prompt.base = source.prompt
            prompt.shared = min(max([self._parting(source, one.first), *offsets]), prompt.input_tokens)
        holds_answer = one.holds_answer and keeps_answers and parent and parent.end_ns <= prompt.start_ns
        if parent and holds_answer and prompt.shared <= parent.total <= prompt.input_tokens:
            one.known = ((byte, prompt.shared),)
            byte = max(byte, min(one.parent_bytes, one.size))
            # Only one may go on in the same run, or two would generate the same tokens.
            prompt.base, prompt.shared, prompt.goes_on = parent, parent.total, parent not in self._continued
            self._continued.add(parent)
        one.known += ((byte, prompt.shared), (one.size, prompt.input_tokens))
        rate = (prompt.input_tokens - prompt.shared) / max(one.size - byte, 1)
        offsets += [prompt.shared + round(max(at - byte, 0) * rate) for _, at in one.images[len(offsets) :]]
        for picture, offset in zip(_pictures(one), offsets, strict=True):
            picture.offset = min(offset, prompt.input_tokens)

    def _parting(self, source: _Bytes, block: int) -> int:
        """One token for all that part here, so a prompt that missed the recorded cache still shares what it could."""
        if others := self._parted.pop((source, block), None):
            token, doubt = _estimate(source, block, others)
            # A hit that ends near the estimate ended because the prompts part, which holds on any deployment.
            near = [one.cached for one in others if max(0, token - doubt - self._page) < one.cached <= token + doubt]
            if near:
                token = min(max(token, median_high(near)), median_high(near) + self._page - 1)
            self._partings[source, block] = min(token, source.prompt.input_tokens)
        return self._partings[source, block]


def _pictures(one: _Bytes) -> list[Picture]:
    return one.prompt.asked.pictures if one.prompt.asked else []


def _equal_blocks(own: str, whole: str, first: int) -> int:
    """A hash covers all before it, so bisection finds the first that differs."""
    if whole.startswith(own, first * HASH_CHARS):
        return len(own) // HASH_CHARS
    low, high = 0, min(len(own), len(whole) - first * HASH_CHARS) // HASH_CHARS
    while low < high:
        middle = (low + high) // 2
        if whole.startswith(own[middle * HASH_CHARS : (middle + 1) * HASH_CHARS], (first + middle) * HASH_CHARS):
            low = middle + 1
        else:
            high = middle
    return low


def _image_places(line: Line) -> tuple[tuple[int, int], ...]:
    if not line.pictures:
        return ()
    starts = list(zip(accumulate(map(blocks, line.parts), initial=0), accumulate(line.parts, initial=0), strict=True))
    return tuple(sorted(starts[min(seen.part, len(line.parts))] for seen in line.pictures))


def _tokens_before(shared: int, ends: list[tuple[int, int]]) -> int:
    """In so many shared bytes, given each text's further bytes and its tokens in all.

    It fits a line through the ends, since a system prompt's tokens are not as long as those of the messages after it.
    Where the ends are few or alike, the slope stays near the tokens a byte of the whole texts.
    """
    weights = [more**-2 for more, _ in ends]
    tail, count = fmean([more for more, _ in ends], weights), fmean([tokens for _, tokens in ends], weights)
    spread = fmean([(more - tail) ** 2 for more, _ in ends], weights)
    rise = fmean([(more - tail) * (tokens - count) for more, tokens in ends], weights)
    prior = _PRIOR_ENDS * tail**2 / len(ends)
    slope = max(0, rise + prior * count / (shared + tail)) / (spread + prior)
    return max(0, round(count - slope * tail))


def _estimate(source: _Bytes, block: int, others: list[_Bytes]) -> tuple[int, float]:
    """The token at which prompts part, and how wrong that may be."""
    byte = source.byte_at(block)
    if source.token_ids:
        return byte // ID_BYTES, BLOCK_BYTES // ID_BYTES
    low, first = max((point for point in source.known if point[0] <= byte), default=source.known[0])
    ends = [point for point in source.known if point[0] > byte][:1]
    if low >= byte or not ends:
        return first, _SLACK_TOKENS
    # Every prompt that parts here tells of the text before, and the sooner it ends the more.
    ends += [(other.size, other.prompt.input_tokens) for other in others if other.size > byte]
    token = first + _tokens_before(byte - low, [(high - byte, last - first) for high, last in ends])
    return token, _SLACK_TOKENS + _SLACK_SHARE * max(0, min(token - first, ends[0][1] - token))
