"""The pool of stretches, against a pool that keeps every block by itself."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st
from rig import calls

from dryserve.cache.blocks import BlockPool, BlockTable

SIZE = 4


class SingleBlocks:
    def __init__(self, blocks):
        self.queue, self.users, self.names = list(range(blocks)), [0] * blocks, {}

    def lookup(self, text, limit):
        found = []
        for at in range(limit):
            copies = [block for block, name in self.names.items() if name == (text.at(at * SIZE + SIZE - 1), at)]
            if not copies:
                break
            found.append(copies[0])
        return found

    def take(self, block):
        if self.users[block] == 0:
            self.queue.remove(block)
        self.users[block] += 1
        return block

    def append(self, text, held):
        block = self.take(self.queue[0])
        self.names.pop(block, None)
        self.names[block] = (text.at(len(held) * SIZE + SIZE - 1), len(held))
        held.append(block)

    def release(self, held):
        for block in reversed(held):
            self.users[block] -= 1
            if self.users[block] == 0:
                self.queue.append(block)


@given(calls(), st.sampled_from([12, 30, 200]), st.integers(0, 1000))
def test_stretches_behave_as_single_blocks(requests, blocks, seed):
    random = Random(seed)
    pool, model, running = BlockPool(blocks, SIZE), SingleBlocks(blocks), []
    for _ in range(120):
        action = random.choice(["admit", "grow", "grow", "release"]) if running else "admit"
        if action == "admit":
            text = random.choice(requests)[1]
            table, limit = BlockTable(text), random.randrange(20)
            found = model.lookup(text, limit)
            assert pool.lookup(table, limit) == (len(found), sum(model.users[block] == 0 for block in found))
            pool.reuse(table, len(found))
            running.append((text, table, [model.take(block) for block in found]))
        elif action == "grow":
            text, table, held = random.choice(running)
            count = min(random.randint(1, 5), pool.free)
            for _ in range(count):
                model.append(text, held)
            pool.allocate(count)
            pool.publish(table, len(held))
        else:
            _, table, held = running.pop(random.randrange(len(running)))
            pool.release(table, len(held))
            model.release(held)
        assert pool.free == len(model.queue)
