from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.cluster.clock import Actor, Clock
from dryserve.units import NEVER

moves = st.lists(st.tuples(st.integers(0, 19), st.integers(0, 12) | st.just(NEVER)), max_size=80)


@settings(derandomize=True, deadline=None)
@given(moves)
def test_actors_come_up_by_time_then_phase_then_as_they_were_last_moved(moves):
    clock, actors, pending = Clock(), [Actor(number % 3) for number in range(20)], {}
    for turn, (number, due) in enumerate(moves):
        clock.set(actors[number], due)
        if pending.get(number, [NEVER])[0] != due:
            pending[number] = due, number % 3, turn
    for number in sorted(pending, key=pending.get):
        assert clock.next_due() == pending[number][0]
        assert clock.next_due() == NEVER or actors[number].place == 0
        clock.set(actors[number], NEVER)
