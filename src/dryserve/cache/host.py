"""vLLM's CPU tier: copies of KV blocks, named as in the GPU's pool and kept as pieces that share their fate.

The tier ranks a block by the request that used it last, and evicts the oldest rank first, from its last block. Unlike
the GPU's pool it can have holes, since a request does not touch the blocks before those that it loads.
"""

from bisect import bisect_left, bisect_right
from heapq import heapify, heappop, heappush

from mypy_extensions import i64

from dryserve.workload.request import Run


class Piece:
    """The blocks `start` to `end` of one run. It is empty once it has left the tier."""

    def __init__(self, run: Run, start: i64, end: i64, rank: i64, writing: bool) -> None:
        self.run = run
        self.start = start
        self.end = end
        self.rank = rank
        self.writing = writing
        self.readers: i64 = 0

    def in_transit(self) -> bool:
        return self.writing or self.readers > 0


class Visit:
    """One request's use of the tier. Ranges of blocks are flat lists: start, end, start, end."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.rank: i64 = 0  # given at its first access
        self.seen: list[int] = []

    def see(self, start: int, end: int) -> list[int]:
        """Add a range, and return the parts of it that are new. Some may be empty."""
        seen = self.seen
        if not seen or seen[-1] < start:
            seen.append(start)
            seen.append(end)
            return [start, end]
        low, high = bisect_left(seen, start), bisect_right(seen, end)
        first, last = [] if low % 2 else [start], [] if high % 2 else [end]
        new = first + seen[low:high] + last
        seen[low:high] = first + last
        return new


class HostCache:
    def __init__(self, blocks: i64, block_size: i64) -> None:
        self.free = blocks
        self.evictable: i64 = 0
        self._block_size = block_size
        self._cached: dict[Run, list[Piece]] = {}  # in order of position
        self._ranks: i64 = 0
        # (rank, -end, serial, piece). A piece only ever moves back in this order, so it is moved when it comes up.
        self._order: list[tuple[int, int, int, Piece]] = []
        self._serial = 0
        self._merged: i64 = 0  # entries of pieces that have become part of another

    def lookup(self, runs: list[Run], start: i64, limit: i64) -> tuple[i64, bool, bool]:
        """Where the blocks from `start` on stop being here, and whether any of them is being written, or read."""
        writing = reading = False
        depth = self._depth(runs, start)
        while start < limit:
            end = self._end(runs, depth, limit)
            pieces = self._cached.get(runs[depth]) if start < end else None
            if pieces is not None:
                for piece in pieces:
                    if piece.start <= start < piece.end and start < end:
                        start = min(piece.end, end)
                        writing = writing or piece.writing
                        reading = reading or piece.readers > 0
            if start < end:
                break
            depth += 1
        return start, writing, reading

    def start_load(self, visit: Visit, start: i64, end: i64) -> None:
        for piece in self._pieces(visit.runs, start, end):
            if piece.readers == 0:
                self.evictable -= piece.end - piece.start
            piece.readers += 1
        self._access(visit, start, end)

    def end_load(self, visit: Visit, start: i64, end: i64) -> None:
        for piece in self._pieces(visit.runs, start, end):
            piece.readers -= 1
            if piece.readers == 0:
                self.evictable += piece.end - piece.start

    def start_store(self, visit: Visit, start: i64, end: i64) -> list[int] | None:
        """The ranges that have to be copied, or None if there is no room for them all."""
        missing: list[int] = []
        needed, spare = end - start, self.free + self.evictable
        at = unseen = start
        present = self._pieces(visit.runs, start, end)
        for piece in present:
            if piece.start > at:
                missing += [int(at), int(piece.start)]
            at = piece.end
            needed -= piece.end - piece.start
            if piece.writing:
                self._access(visit, unseen, piece.start)
                unseen = piece.end
            elif piece.readers == 0:
                spare -= piece.end - piece.start
        if at < end:
            missing += [int(at), int(end)]
        self._access(visit, unseen, end)
        if needed > spare:
            return None
        if needed > self.free:
            self._evict(needed, visit.runs, start, end)
        self.free -= needed
        for index in range(0, len(missing), 2):
            self._insert(visit, missing[index], missing[index + 1])
        return missing

    def end_store(self, visit: Visit, start: i64, end: i64) -> None:
        for piece in self._pieces(visit.runs, start, end):
            piece.writing = False
        self.evictable += end - start

    def leave(self, visit: Visit) -> None:
        """The request has ended, and what it has seen becomes the newest."""
        self._ranks += 1
        for index in range(0, len(visit.seen), 2):
            before: Piece | None = None
            for piece in self._pieces(visit.runs, visit.seen[index], visit.seen[index + 1]):
                piece.rank = self._ranks
                if before is not None and before.run is piece.run and before.end == piece.start:
                    self._merge(before, piece)
                before = piece

    def _access(self, visit: Visit, start: i64, end: i64) -> None:
        if start == end:
            return
        if visit.rank == 0:
            self._ranks += 1
            visit.rank = self._ranks
        new = visit.see(start, end)
        for index in range(0, len(new), 2):
            for piece in self._pieces(visit.runs, new[index], new[index + 1]):
                piece.rank = max(piece.rank, visit.rank)

    def _depth(self, runs: list[Run], block: i64) -> i64:
        """Of the run that names a block."""
        depth: i64 = len(runs) - 1 if block else 0
        while depth and runs[depth].start // self._block_size > block:
            depth -= 1
        return depth

    def _end(self, runs: list[Run], depth: i64, limit: i64) -> i64:
        return limit if depth + 1 == len(runs) else min(runs[depth + 1].start // self._block_size, limit)

    def _pieces(self, runs: list[Run], start: i64, limit: i64) -> list[Piece]:
        """What is here of a range, split at its ends."""
        found: list[Piece] = []
        depth = self._depth(runs, start)
        while start < limit:
            end = self._end(runs, depth, limit)
            pieces = self._cached.get(runs[depth]) if start < end else None
            at: i64 = 0
            while pieces is not None and at < len(pieces) and pieces[at].start < end:
                piece = pieces[at]
                if piece.start < start < piece.end:
                    self._split(pieces, at, start)
                elif piece.start >= start:
                    if piece.end > end:
                        self._split(pieces, at, end)
                    found.append(pieces[at])
                at += 1
            start = max(start, end)
            depth += 1
        return found

    def _insert(self, visit: Visit, start: i64, limit: i64) -> None:
        depth = self._depth(visit.runs, start)
        while start < limit:
            end = self._end(visit.runs, depth, limit)
            if start < end:
                piece = Piece(visit.runs[depth], start, end, visit.rank, True)
                pieces = self._cached.setdefault(piece.run, [])
                at: i64 = len(pieces)
                while at and pieces[at - 1].start > start:
                    at -= 1
                pieces.insert(at, piece)
                self._queue(piece)
                start = end
            depth += 1

    def _split(self, pieces: list[Piece], at: i64, block: i64) -> None:
        later = pieces[at]
        earlier = Piece(later.run, later.start, block, later.rank, later.writing)
        earlier.readers = later.readers
        later.start = block
        pieces.insert(at, earlier)
        self._queue(earlier)

    def _merge(self, earlier: Piece, later: Piece) -> None:
        if earlier.in_transit() or later.in_transit():
            return
        later.start = earlier.start
        self._drop(earlier)
        self._merged += 1
        if 2 * self._merged > len(self._order) + 64:
            self._order = [entry for entry in self._order if entry[3].start < entry[3].end]
            heapify(self._order)
            self._merged = 0

    def _evict(self, needed: i64, runs: list[Run], start: i64, end: i64) -> None:
        """Make that many blocks free, and spare the given range."""
        spared: list[Piece] = []
        while self.free < needed:
            rank, last, _, piece = heappop(self._order)
            if piece.start == piece.end:
                self._merged -= 1
            elif piece.rank != rank or piece.end != -last:
                self._queue(piece)
            elif piece.in_transit() or (start < piece.end <= end and self._names(runs, piece)):
                spared.append(piece)
            else:
                taken = min(needed - self.free, piece.end - piece.start)
                self.free += taken
                self.evictable -= taken
                piece.end -= taken
                if piece.start == piece.end:
                    self._drop(piece)
                else:
                    self._queue(piece)
        for piece in spared:
            self._queue(piece)

    def _names(self, runs: list[Run], piece: Piece) -> bool:
        """Whether a piece's last block belongs to this text."""
        depth = piece.run.depth
        return depth < len(runs) and runs[depth] is piece.run and self._end(runs, depth, piece.end) == piece.end

    def _queue(self, piece: Piece) -> None:
        self._serial += 1
        heappush(self._order, (int(piece.rank), -int(piece.end), self._serial, piece))

    def _drop(self, piece: Piece) -> None:
        piece.end = piece.start
        pieces = self._cached[piece.run]
        pieces.remove(piece)
        if not pieces:
            del self._cached[piece.run]
