from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st
from workload.support import hits, in_common, pieces

from dryserve.workload.draws import stream
from dryserve.workload.request import Request
from dryserve.workload.texts import BlockTree, History, PrefixGroups


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(-3, 3)), max_size=14))
def test_prompts_share_exactly_their_equal_leading_blocks(prompts):
    tree, made = BlockTree(4), []
    for ids, extra in prompts:
        length = 4 * len(ids) + extra
        tokens = [*[block for block in ids for _ in range(4)][:length], object()]
        made.append((Request(0, 0, tree.text(list(ids), length), length, 5, 5), tokens))
    for (a, a_tokens), (b, b_tokens) in combinations(made, 2):
        assert in_common(a, b) == next(at for at, token in enumerate(a_tokens) if token != b_tokens[at])


def test_a_long_conversation_stays_shallow():
    tree = BlockTree(4)
    for turn in range(1, 200):
        assert tree.text([*range(turn), -turn], 4 * turn + 1).depth == 2


def replay(turns, has_cached):
    history = History(PrefixGroups(None, 0), has_cached)
    return [
        Request(0, 0, history.text(session, min(cached, prompt), prompt, answer), prompt, answer, answer)
        for session, cached, prompt, answer in turns
    ]


@given(
    st.lists(st.tuples(st.sampled_from(["", "a", "b"]), st.integers(0, 12), st.integers(0, 12), st.integers(0, 3))),
    st.booleans(),
)
def test_no_two_requests_generate_the_same_tokens(turns, has_cached):
    requests = replay(turns, has_cached)
    generated = [(r.text, r.input_tokens + at) for r in requests for at in range(r.output_tokens)]
    assert len(set(generated)) == len(generated)
    assert all(pieces(r)[-1][0] is r.text and r.text.start <= r.input_tokens for r in requests if r.output_tokens)
    if has_cached:
        assert all(hit <= turn[1] for hit, turn in zip(hits(requests), turns, strict=True))


def test_a_session_continues_as_far_as_its_next_prompt_is_long():
    turns = [("a", 100, 20), ("b", 130, 5), ("a", 130, 0), ("a", 130, 20), ("a", 140, 5), ("a", 50, 5), ("", 99, 5)]
    requests = replay([(session, 0, prompt, answer) for session, prompt, answer in turns], False)
    assert hits(requests) == [0, 0, 0, 120, 130, 0, 0]


def test_logged_hits_come_back_once_an_earlier_request_could_supply_them():
    turns = [("", 30, 100, 20), ("", 30, 40, 5), ("", 90, 95, 5), ("", 0, 10, 5), ("", 110, 200, 5), ("", 300, 400, 5)]
    assert hits(replay(turns, True)) == [0, 30, 90, 0, 110, 205]


def test_logged_hits_of_a_long_log_keep_runs_shallow():
    random = stream(0, "test")
    turns = [("", random.randrange(1000), random.randrange(1000, 2000), 5) for _ in range(20_000)]
    requests = replay(turns, True)
    assert hits(requests)[1:] == [turn[1] for turn in turns[1:]]
    assert max(request.text.depth for request in requests) < 40
