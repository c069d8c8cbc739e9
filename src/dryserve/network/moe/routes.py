"""Where tokens go whose experts are known: the work on each rank, and the messages between ranks."""

import numpy as np

from dryserve.network.moe.experts import Indices

# Each choice takes some 40 bytes while it is routed, and a wide prefill step has tens of millions.
_CHOICES_AT_ONCE = 1 << 20


class Owners:
    """`held` is the expert in each slot of each layer. The slots fill one rank before the next."""

    def __init__(self, held: Indices, ranks: int) -> None:
        self.ranks = ranks
        self.layers, self.slots = held.shape
        self.rank = (np.arange(self.slots) * ranks // self.slots).astype(np.int32)
        self._by_expert = np.argsort(held, axis=1, kind="stable").astype(np.int32)
        self._copies = np.array([np.bincount(layer) for layer in held])
        self._first = self._copies.cumsum(axis=1) - self._copies

    def slots_of(self, choices: Indices, layers: range) -> Indices:
        """For experts by token, layer and pick. Tokens take an expert's copies in turn."""
        choices = choices[:, layers.start : layers.stop]
        layer, turn = np.array(layers)[:, None], np.arange(len(choices))[:, None, None]
        places = self._first[layer, choices]
        if self._copies.max() > 1:
            places += turn % self._copies[layer, choices]
        slots: Indices = self._by_expert[layer, places]
        return slots


class Routed:
    """One pass of tokens through every layer. `sources` has the rank that each token starts from.

    It is worked out by `slabs` of consecutive layers, and a small pass is one slab.
    """

    def __init__(self, owners: Owners, choices: Indices, sources: Indices) -> None:
        self.layers = owners.layers
        depth = max(1, _CHOICES_AT_ONCE // max(1, choices[:, 0].size))
        self.slabs = [range(self.layers)[first : first + depth] for first in range(0, self.layers, depth)]
        self._owners = owners
        self._choices = choices
        self._last_slots: tuple[range, Indices] | None = None
        self._last_targets: tuple[range, Indices] | None = None
        self._sources = sources

    def work(self) -> tuple[Indices, Indices]:
        """The experts that it reads and the rows that it multiplies, by layer and rank."""
        rows = np.concatenate([self._rows(slab) for slab in self.slabs])
        starts = np.unique(self._owners.rank, return_index=True)[1]
        return np.add.reduceat(np.minimum(rows, 1), starts, axis=1), np.add.reduceat(rows, starts, axis=1)

    def messages(self, slab: range, width: int = 1, merged: bool = True) -> tuple[Indices, Indices, Indices]:
        """The (layers, sources, targets) of a slab's dispatch in order of layer, where a target is `width` ranks.

        A token goes to each target that has any of its experts, which may be its own: once if `merged`, and otherwise
        once for each of those experts.
        """
        targets = self._targets(slab) // width
        first = np.ones(targets.shape, bool)
        if merged:
            first[..., 1:] = targets[..., 1:] != targets[..., :-1]
        layers: Indices = np.repeat(np.arange(len(slab), dtype="i4"), first.sum(axis=(1, 2)))
        return layers, np.broadcast_to(self._sources[:, None], first.shape)[first], targets[first]

    def _rows(self, slab: range) -> Indices:
        places = self._slots(slab) + np.arange(len(slab))[:, None] * self._owners.slots
        return np.bincount(places.ravel(), minlength=len(slab) * self._owners.slots).reshape(len(slab), -1)

    def _slots(self, slab: range) -> Indices:
        if self._last_slots is None or self._last_slots[0] != slab:
            self._last_slots = slab, self._owners.slots_of(self._choices, slab)
        return self._last_slots[1]

    def _targets(self, slab: range) -> Indices:
        if self._last_targets is None or self._last_targets[0] != slab:
            self._last_targets = slab, np.sort(self._owners.rank[self._slots(slab).transpose(1, 0, 2)])
        return self._last_targets[1]
