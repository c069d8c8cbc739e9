"""Keyed hashes of a prompt's blocks, and the earlier request that a prompt continues."""

import asyncio
import secrets
from base64 import urlsafe_b64encode
from collections import OrderedDict
from hashlib import blake2b
from time import perf_counter

from dryserve.workload.recorded import BLOCK_BYTES, HASH_CHARS

_DIGEST_BYTES = HASH_CHARS * 3 // 4
_STRETCH_BYTES = 64 * BLOCK_BYTES
_SHORTEST_TURN_S = 30e-6
_ENDS_KEPT = 200_000  # a chat request has two


class Chain:
    """A text being hashed. Its last block stays open, since an answer may fill it."""

    def __init__(self, state: blake2b) -> None:
        self.state = state
        self.heads = [state.digest()]  # before any block, and after each closed one
        self.tail = b""
        self.size = 0
        self.ends: list[tuple[int, int, bool]] = []  # of earlier texts within it: byte, request, with its answer

    def digest(self, more: bytes) -> bytes:
        state = self.state.copy()
        state.update(more)
        return state.digest()

    def close_block(self) -> None:
        if self.tail:
            self.state.update(self.tail)
            self.heads.append(self.state.digest())
            if len(self.tail) < BLOCK_BYTES:
                self.state.update(b"\xff")  # ends a short block: no UTF-8 text has this byte
            self.tail = b""

    def hashes(self) -> str:
        return urlsafe_b64encode(b"".join(self.heads[1:]) + (self.digest(self.tail) if self.tail else b"")).decode()


class Hasher:
    """The key is random and stays in this object, so nobody can test a guess at a prompt against the file."""

    def __init__(self, ends_kept: int = _ENDS_KEPT) -> None:
        self._key = secrets.token_bytes(32)
        self._ends_kept = ends_kept
        self._turn_ends = 0.0
        # Where recent texts end: the request and whether its answer is included; and, by the hash before their last
        # block, a bit for each size that the block has.
        self._ends: OrderedDict[bytes, tuple[int, bool]] = OrderedDict()
        self._tails: OrderedDict[bytes, int] = OrderedDict()

    def begin(self, scope: bytes) -> Chain:
        return Chain(blake2b(scope, key=self._key, digest_size=_DIGEST_BYTES))

    def name(self, data: bytes) -> str:
        """For an image or a grammar."""
        return urlsafe_b64encode(blake2b(data, key=self._key, digest_size=9, person=b"name").digest()).decode()

    async def add(self, chain: Chain, data: bytes, new_part: bool) -> None:
        if not data:
            return
        if new_part:
            chain.close_block()
        origin, data = chain.size - len(chain.tail), chain.tail + data
        last = (len(data) - 1) // BLOCK_BYTES * BLOCK_BYTES
        update, digest, heads, tails = chain.state.update, chain.state.digest, chain.heads, self._tails
        for start in range(0, last, _STRETCH_BYTES):
            for at in range(start, min(last, start + _STRETCH_BYTES), BLOCK_BYTES):  # most of the proxy's time
                block = data[at : at + BLOCK_BYTES]
                if heads[-1] in tails:
                    self._link(chain, block, origin + at)
                update(block)
                heads.append(digest())
            if perf_counter() > self._turn_ends:
                await self._give_way()
        chain.tail, chain.size = data[last:], origin + len(data)
        self._link(chain, chain.tail, origin + last)

    def remember(self, chain: Chain, request: int, holds_answer: bool) -> None:
        """A later prompt that begins with the text so far continues this request."""
        digest, head = chain.digest(chain.tail), chain.heads[-1]
        self._ends[digest] = request, holds_answer
        self._ends.move_to_end(digest)
        self._tails[head] = self._tails.pop(head, 0) | 1 << len(chain.tail)
        for table in (self._ends, self._tails):
            if len(table) > self._ends_kept:
                table.popitem(last=False)

    async def _give_way(self) -> None:
        """Short turns keep the traffic's latency low. They grow with the traffic's own, or hashing would starve."""
        paused = perf_counter()
        await asyncio.sleep(0)
        now = perf_counter()
        self._turn_ends = now + max(_SHORTEST_TURN_S, (now - paused) / 3)

    def _link(self, chain: Chain, block: bytes, start: int) -> None:
        """Notes the earlier texts that end within the chain's next block."""
        sizes = self._tails.get(chain.heads[-1], 0)
        for size in range(1, min(len(block) + 1, sizes.bit_length())):
            if sizes >> size & 1 and (end := self._ends.get(chain.digest(block[:size]))):
                chain.ends.append((start + size, *end))
