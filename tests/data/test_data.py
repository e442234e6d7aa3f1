"""The table, the episode tracker and returns, against slow and obvious twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lives import GAMMA, LAMBDA, SPEC, Lives, assert_same, blank, fast_returns, seeds, value_of
from pipeline.data.arrays import NONE
from pipeline.data.credit import AgentCredit
from pipeline.data.episodes import EpisodeTracker
from pipeline.data.sequences import chunks
from pipeline.data.step import TERMINATED, TRUNCATED
from pipeline.data.table import Table
from pipeline.errors import PipelineError
from toys import vector_spec


@given(seeds, st.sampled_from([None, 1, 3]), st.booleans())
def test_returns_match_gae_one_agent_at_a_time(seed, horizon, episodic):
    lives, advantage = Lives(seed), {}
    for report in reversed(lives.reports):
        if after := report.next:
            discount = 0 if after.status == TERMINATED and episodic else GAMMA
            delta = (
                after.reward + after.group_reward + discount * value_of(after) - value_of(report)
            )
            cut = horizon and after.age % horizon == 0
            later = 0 if cut else advantage.get(after.number, 0)
            advantage[report.number] = delta + discount * LAMBDA * later
    table = lives.table()
    fast = fast_returns(lives, table, AgentCredit(table), horizon=horizon, episodic=episodic)
    assert_same(fast, {n: a + value_of(lives.reports[n]) for n, a in advantage.items()})


@given(seeds, st.integers(60, 150))
def test_a_ring_never_links_to_an_overwritten_row(seed, size):
    lives, ring = Lives(seed, ticks=60), Table(SPEC, size)
    for _ in lives.feed(ring):
        rows = lives.rows(ring)
        assert len(ring) <= size
        for row in ring.transitions():
            assert rows[ring["next"][row]] is rows[row].next
            assert ring["discrete"][row, 0] == rows[row].number % 3
        for row in np.flatnonzero(ring["previous"] != NONE):
            assert rows[ring["previous"][row]].next is rows[row]
    assert len(ring.transitions()) > size / 4


@given(seeds, st.integers(1, 6))
def test_sequences_hold_every_transition_once_and_in_order(seed, length):
    lives = Lives(seed)
    table = lives.table()
    matrix, rows = chunks(table, length), lives.rows(table)
    assert sorted(matrix[matrix != NONE]) == list(table.transitions())
    for run in matrix:
        reports = [rows[row] for row in run if row != NONE]
        assert reports[0].age % length == 0
        assert [r.next for r in reports[:-1]] == reports[1:]


def test_an_end_with_no_beginning_is_refused():
    with pytest.raises(PipelineError, match="before it had asked for a decision"):
        EpisodeTracker().record(blank([0], status=TERMINATED))


def test_a_branch_with_no_legal_action_is_refused():
    with pytest.raises(PipelineError, match="no legal action in branch 0"):
        blank([0], mask=np.zeros((1, 3), bool)).check(SPEC, "Toy")


def test_a_final_mask_is_kept_in_each_branch_where_it_allows_something():
    tracker, table = EpisodeTracker(), Table(vector_spec(1, branches=(2, 2)))
    masks = np.array([[0, 1, 1, 0], [0, 1, 0, 0]], bool)
    for step in (blank([0, 1]), blank([0, 1], status=TRUNCATED, mask=masks)):
        table.add(step, tracker.record(step))
    assert table["mask"][2:].astype(int).tolist() == [[0, 1, 1, 0], [0, 1, 1, 1]]
