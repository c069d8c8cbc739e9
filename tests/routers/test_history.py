"""The routers' trees against tables of single tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.cluster.routers.active import ActivePrompts
from dryserve.cluster.routers.history import History
from dryserve.workload.request import Run
from dryserve.workload.texts import branch

small = st.integers(0, 12)
steps = st.lists(st.tuples(small, small, small, st.integers(0, 2), st.integers(0, 30), st.booleans()), max_size=30)


def prompts(steps):
    texts = [Run()]
    for source, shared, length, replica, limit, forks in steps:
        text = texts[source % len(texts)]
        if forks:
            texts.append(text := branch(text, shared))
        yield text.lineage(), [(text.at(token), token) for token in range(length)], replica, limit


@settings(derandomize=True, deadline=None)
@given(steps)
def test_history_is_an_lru_of_tokens_for_each_replica(steps):
    history, tables = History(), [{}, {}, {}]
    for now, (runs, tokens, replica, limit) in enumerate(prompts(steps)):
        known = {number: sum(token in table for token in tokens) for number, table in enumerate(tables)}
        levels = history.matches(runs, len(tokens), 0b111)
        assert {number: count for count, holders in levels for number in known if holders >> number & 1} == known
        matched, owner = history.longest(runs, len(tokens))
        assert matched == max(known.values()) == known.get(owner, 0)
        history.record(runs, len(tokens), replica, now)
        history.trim(replica, limit)
        history.expire(replica, now - 8)
        table = tables[replica]
        for token in reversed(tokens):
            table.pop(token, None)
            table[token] = now
        tables[replica] = {token: at for token, at in list(table.items())[max(len(table) - limit, 0) :] if at > now - 8}
    for replica in range(3):
        history.trim(replica, 0)
    assert not history._root.children


@settings(derandomize=True, deadline=None)
@given(steps)
def test_active_prompts_count_shared_tokens_once(steps):
    holders = {}
    active, flying = ActivePrompts(3, holders), []
    for runs, tokens, ends, which in prompts(steps):
        union = {token for _, held in flying for token in held}
        assert (active.tokens, active.shared(runs, len(tokens))) == (len(union), len(union & set(tokens)))
        active.add(runs, len(tokens))
        flying.append((runs, tokens))
        for _ in range(min(ends, len(flying))):
            gone, held = flying.pop(which % len(flying))
            active.remove(gone, len(held))
        assert holders == {run: 0b1000 for _, held in flying for run, _ in held}
    active.clear()
    assert (active.tokens, holders) == (0, {})
