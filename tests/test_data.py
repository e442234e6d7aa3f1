"""The table, the ledger and returns, against slow and obvious twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from lives import SPEC, Lives
from pipeline.data.arrays import NONE
from pipeline.data.credit import Alone, Together
from pipeline.data.ledger import Ledger
from pipeline.data.returns import lambda_returns
from pipeline.data.sequences import chunks
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Step
from pipeline.data.table import Table
from pipeline.errors import PipelineError

seeds = st.integers(0, 10**6)
GAMMA, LAMBDA = 0.9, 0.8


def value_of(report):
    return np.sin(report.number)


def fast_returns(lives, table, credit, **options):
    rows = lives.rows(table)
    own, shared = (table[name][table["next"]] for name in ("reward", "group_reward"))
    reward, value = credit.pooled(own) + shared, np.array([value_of(r) for r in rows], np.float32)
    returns = lambda_returns(table, credit, reward, value, gamma=GAMMA, lambd=LAMBDA, **options)
    return {rows[row].number: returns[row] for row in table.transitions()}


def assert_same(fast, slow):
    assert fast.keys() == slow.keys()
    assert_allclose([fast[key] for key in slow], list(slow.values()), atol=1e-4)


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
    fast = fast_returns(lives, table, Alone(table), horizon=horizon, episodic=episodic)
    assert_same(fast, {n: a + value_of(lives.reports[n]) for n, a in advantage.items()})


def team_reward(lives, report):
    mates = [r for r in lives.reports if r.episode == report.episode and r.age]
    earned = sum(r.reward for r in mates if report.tick < r.tick <= report.next.tick)
    return earned + report.next.group_reward


@given(seeds)
def test_group_returns_match_a_walk_through_each_episode(seed):
    lives = Lives(seed)

    def slow(report):
        after = report.next
        alive = lives.alive(after.episode, after.tick)
        ends = [r for r in lives.reports if (r.episode, r.tick) == (after.episode, after.tick)]
        if not alive and all(r.status == TERMINATED for r in ends):
            return team_reward(lives, report)
        heirs = [r for r in alive if r.tick == after.tick and r.next]
        onward = after if after.status == ACTIVE else heirs[-1] if heirs else None
        future = slow(onward) if onward and onward.next else value_of(after)
        return team_reward(lives, report) + GAMMA * (
            (1 - LAMBDA) * value_of(after) + LAMBDA * future
        )

    table = lives.table()
    wanted = {report.number: slow(report) for report in lives.reports if report.next}
    assert_same(fast_returns(lives, table, Together(table)), wanted)


@given(seeds)
def test_the_critic_sees_exactly_the_living_groupmates(seed):
    lives = Lives(seed)
    table = lives.table()
    credit, rows = Together(table), lives.rows(table)
    for row, report in enumerate(rows):
        members = credit.members[credit.moment[row]]
        ends = [r for r in rows if (r.episode, r.tick) == (report.episode, report.tick)]
        truncated = [r for r in ends if r.status == TRUNCATED]
        wanted = lives.alive(report.episode, report.tick) or truncated or ends
        assert sorted(rows[m].number for m in members if m != NONE) == sorted(
            r.number for r in wanted
        )
        assert report.status != ACTIVE or members[credit.seat[row]] == row


@given(seeds)
def test_rollouts_learn_from_every_transition_once_with_its_whole_context(seed):
    lives, table, learnt = Lives(seed, ticks=40), Table(SPEC), []
    rollout_began = [0, 0]
    for tick in lives.feed(table):
        if tick % 8 == 7:
            rows, credit = lives.rows(table), Together(table)
            reward = (
                credit.pooled(table["reward"][table["next"]]) + table["group_reward"][table["next"]]
            )
            for row in table.transitions():
                report = rows[row]
                learnt.append(report.number)
                assert rows[table["next"][row]] is report.next
                if report.tick > rollout_began[-2]:  # Context is kept for one rollout.
                    seen = {rows[m].number for m in credit.members[credit.moment[row]] if m != NONE}
                    assert seen == {r.number for r in lives.alive(report.episode, report.tick)}
                    assert reward[row] == pytest.approx(team_reward(lives, report), abs=1e-4)
            table.carry_over()
            rollout_began.append(tick)
    learnt += [lives.rows(table)[row].number for row in table.transitions()]
    assert sorted(learnt) == [report.number for report in lives.reports if report.next]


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


@given(seeds)
def test_the_ledger_scores_each_episode_once(seed):
    lives, ledger, scored = Lives(seed), Ledger(), {}
    for step in lives.steps():
        entry = ledger.record(step)
        reports = [lives.reports[int(number)] for number in step.obs[0][:, 0]]
        assert entry.age.tolist() == [report.age for report in reports]
        for index in range(len(entry.finished or ())):
            episode = reports[entry.finished.last[index]].episode
            assert episode not in scored
            scored[episode] = entry.finished[np.array([index])]
    going = {report.episode for report in lives.latest.values()}
    assert scored.keys() == {report.episode for report in lives.reports} - going
    for episode, found in scored.items():
        reports = [r for r in lives.reports if r.episode == episode]
        assert found.members[0] == len({r.life for r in reports})
        own = sum(r.reward for r in reports if r.age)
        assert found.score[0] - found.group_reward[0] == pytest.approx(own, abs=1e-4)
        if lives.pace == 1:  # Otherwise a reward can be paid while nobody is listening.
            assert found.group_reward[0] == pytest.approx(lives.paid[episode], abs=1e-4)


def blank(slots, **more):
    return Step.of(slots, [np.zeros((len(slots), 1), np.float32)], **more)


def test_three_of_four_die_and_the_survivor_wins_once():
    ledger = Ledger()
    ledger.record(blank([0, 1, 2, 3], group=0))
    assert ledger.record(blank([0, 1, 2, 3], status=[1, 1, 1, 0], group=0)).finished is None
    finished = ledger.record(blank([3], status=TERMINATED, group=0, group_reward=1.0)).finished
    assert (finished.score.tolist(), finished.members.tolist()) == ([1.0], [4])


def test_an_end_with_no_beginning_is_refused():
    with pytest.raises(PipelineError, match="before it had asked for a decision"):
        Ledger().record(blank([0], status=TERMINATED))


def test_a_branch_with_no_legal_action_is_refused():
    with pytest.raises(PipelineError, match="no legal action in branch 0"):
        blank([0], mask=np.zeros((1, 3), bool)).check(SPEC, "Toy")
