"""A group's clock, return and episodes, against twins that follow docs/algorithms.md."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lives import GAMMA, LAMBDA, SPEC, Lives, assert_same, blank, fast_returns, seeds, value_of
from pipeline.data.arrays import NONE
from pipeline.data.credit import GroupCredit
from pipeline.data.episodes import EpisodeTracker
from pipeline.data.returns import lambda_returns
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Step
from pipeline.data.table import Table


def walk(lives, episode, tick, now, horizon=None):
    """The return of a group's decision, one tick at a time, from the reports up to `now`."""
    reports = [r for r in lives.reports if r.tick <= now]
    reward, last = 0.0, None
    for later in range(tick + 1, now + 1):
        arriving = [
            r for r in reports if r.tick == later and r.age and r.previous.episode == episode
        ]
        reward += sum(r.reward for r in arriving) + (arriving[0].gain if arriving else 0)
        here = [r for r in reports if (r.tick, r.episode) == (later, episode)]
        if arriving and not here and not lives.alive(episode, later):  # All left for other groups.
            episode = max(arriving, key=lambda r: r.previous.number).episode
            here = [r for r in reports if (r.tick, r.episode) == (later, episode)]
        if not (here or arriving):
            continue
        alive = lives.alive(episode, later)
        order = [TERMINATED, TRUNCATED, ACTIVE].index
        last = max(here or alive[:1], key=lambda r: (order(r.status), r.age, r.number))
        if not alive:
            return reward + GAMMA * value_of(last) * (last.status == TRUNCATED)
        if here and last.status == ACTIVE:
            future = walk(lives, episode, later, now, horizon)
            if future is not None and not (horizon and last.age % horizon == 0):
                return reward + GAMMA * ((1 - LAMBDA) * value_of(last) + LAMBDA * future)
            break
    return last and reward + GAMMA * value_of(last)


@settings(max_examples=25)
@given(seeds, st.sampled_from([None, 3]))
def test_group_returns_match_a_walk_through_each_episode(seed, horizon):
    lives = Lives(seed, ticks=24)
    table = lives.table(pooled=True)
    slow = {r.number: walk(lives, r.episode, r.tick, 23, horizon) for r in lives.reports if r.next}
    assert_same(fast_returns(lives, table, GroupCredit(table), horizon=horizon), slow)


@given(seeds)
def test_the_critic_sees_exactly_the_living_groupmates(seed):
    lives = Lives(seed)
    table = lives.table()
    credit, rows = GroupCredit(table), lives.rows(table)
    for row, report in enumerate(rows):
        members = credit.members[credit.moment[row]]
        ends = [r for r in rows if (r.episode, r.tick) == (report.episode, report.tick)]
        truncated = [r for r in ends if r.status == TRUNCATED]
        wanted = lives.alive(report.episode, report.tick) or truncated or ends
        assert {rows[m].number for m in members if m != NONE} == {r.number for r in wanted}
        assert report.status != ACTIVE or members[credit.position[row]] == row


@settings(max_examples=25)
@given(seeds, st.sampled_from([1, 2, 8]))
def test_rollouts_learn_from_every_transition_once_with_its_whole_context(seed, length):
    lives, table, learnt = Lives(seed, ticks=24, moves=0), Table(SPEC), []
    for tick in lives.feed(table, pooled=True):
        if tick % length == length - 1:
            rows, credit = lives.rows(table), GroupCredit(table)
            reports = [rows[row] for row in table.transitions()]
            slow = {r.number: walk(lives, r.episode, r.tick, tick) for r in reports}
            assert_same(fast_returns(lives, table, credit), slow)
            for row, report in zip(table.transitions(), reports, strict=True):
                seen = {rows[m].number for m in credit.members[credit.moment[row]] if m != NONE}
                assert seen == {r.number for r in lives.alive(report.episode, report.tick)}
            learnt += slow
            table.carry_over()
    learnt += [lives.rows(table)[row].number for row in table.transitions()]
    assert sorted(learnt) == [report.number for report in lives.reports if report.next]


@given(seeds)
def test_an_agent_that_changed_groups_is_not_seen_in_the_old_one_a_rollout_later(seed):
    lives, table = Lives(seed, moves=0.3), Table(SPEC)
    for tick in lives.feed(table):
        if tick % 3 == 2:
            rows, credit = lives.rows(table), GroupCredit(table)
            for row in table.transitions():
                seen = {rows[m].number for m in credit.members[credit.moment[row]] if m != NONE}
                assert seen == {r.number for r in lives.alive(rows[row].episode, rows[row].tick)}
            table.carry_over()


@given(seeds)
def test_every_life_and_every_reward_is_scored_once(seed):
    lives, tracker, scored, merged = Lives(seed), EpisodeTracker(endless=False), {}, 0
    for step in lives.steps():
        entry = tracker.record(step)
        reports = [lives.reports[int(number)] for number in step.obs[0][:, 0]]
        assert entry.age.tolist() == [report.age for report in reports]
        merged += len(entry.merged)
        for index in range(len(entry.finished or ())):
            episode = reports[entry.finished.last[index]].episode
            assert episode not in scored
            scored[episode] = entry.finished[np.array([index])]
    going = {report.episode for report in lives.latest.values()}
    assert len(scored) + merged + len(going) == len(lives.paid) == tracker.begun
    own = sum(found.score[0] - found.group_reward[0] for found in scored.values())
    own += (
        tracker.unfinished()[1].sum() - tracker.groups["shared"][tracker.groups["living"] > 0].sum()
    )
    assert own == pytest.approx(sum(r.reward for r in lives.reports if r.age), abs=1e-3)
    for episode, found in scored.items() if not lives.moves else ():
        reports = [r for r in lives.reports if r.episode == episode]
        assert found.members[0] == len({r.life for r in reports})
        own = sum(r.reward for r in reports if r.age)
        assert found.score[0] - found.group_reward[0] == pytest.approx(own, abs=1e-4)


@given(seeds)
def test_a_group_reward_counts_once_by_the_time_that_a_first_member_reports_it(seed):
    lives = Lives(seed, moves=0)
    lives.table()
    for episode, paid in enumerate(lives.paid):
        reports = [r for r in lives.reports if r.episode == episode]
        first = {r.life for r in reports if r.tick == reports[0].tick}
        gains = {r.tick: r.gain for r in reports if r.age}
        for report in reports:
            if report.life in first or lives.pace == 1:
                counted = sum(gain for tick, gain in gains.items() if tick <= report.tick)
                assert counted == pytest.approx(paid[report.tick], abs=1e-4)


def stored(steps):
    tracker, table = EpisodeTracker(), Table(SPEC)
    for step in steps:
        entry = tracker.record(step)
        step.group_reward = entry.group_gain
        table.add(step, entry)
    return table


def returns_of(table, value=0.0, lambd=1.0):
    credit = GroupCredit(table)
    reward = credit.pooled(*(table[name][table["next"]] for name in ("reward", "group_reward")))
    values = np.full(len(table), value, np.float32)
    return lambda_returns(table, credit, reward, values, gamma=0.9, lambd=lambd)


def test_a_death_between_decisions_inherits_the_win_and_counts_each_reward_once():
    table = stored(
        [
            blank([0, 1], group=0),
            blank([0], group=0, status=TERMINATED, reward=-1, group_reward=2),
            blank([1], group=0, reward=0.5, group_reward=2),
            blank([1], group=0, status=TERMINATED, group_reward=10),
        ]
    )
    assert returns_of(table)[[0, 1, 3]] == pytest.approx([1.5 + 0.9 * 10, 1.5 + 0.9 * 10, 10])


@pytest.mark.parametrize("lambd", [0.0, 0.95])
def test_members_with_decision_periods_1_and_5_have_one_target(lambd):
    table = stored(
        blank([0], group=0, group_reward=1)
        if tick % 5
        else blank([0, 1], group=0, group_reward=[1, 5])
        for tick in range(21)
    )
    assert returns_of(table, 10.0, lambd)[table.transitions()] == pytest.approx(10)


def test_agents_that_join_after_their_first_decision_are_one_episode_with_one_return():
    steps = [
        blank([0, 1], group=[0, 1]),
        blank([0, 1], group=2, reward=[1, 2], group_reward=4),
        blank([0, 1], group=2, status=TERMINATED, group_reward=10),
    ]
    tracker = EpisodeTracker()
    finished = [tracker.record(step).finished for step in steps]
    assert finished[:2] == [None, None]
    assert (finished[2].score.tolist(), finished[2].members.tolist()) == ([17.0], [2])
    assert returns_of(stored(steps))[:4] == pytest.approx([5 + 9, 6 + 9, 10, 10])


def test_three_of_four_die_and_the_survivor_wins_once():
    tracker = EpisodeTracker()
    tracker.record(blank([0, 1, 2, 3], group=0))
    assert tracker.record(blank([0, 1, 2, 3], status=[1, 1, 1, 0], group=0)).finished is None
    finished = tracker.record(blank([3], status=TERMINATED, group=0, group_reward=1.0)).finished
    assert (finished.score.tolist(), finished.members.tolist()) == ([1.0], [4])


def one_at_a_time(tracker, ticks, tag=lambda tick: 0):
    """A group of three, in which one member earns 1 and begins again at every tick."""
    tracker.record(blank([0, 1, 2], group=0))
    for tick in range(ticks):
        ending = blank([tick % 3], group=0, status=TERMINATED, reward=1)
        step = Step.join([ending, blank([0, 1, 2], group=0)])
        if finished := tracker.record(step, tag(tick)).finished:
            yield tick, finished


@pytest.mark.parametrize(("endless", "first"), [(None, 15), (True, 2)])
def test_members_that_end_one_at_a_time_make_episodes_of_one_life_each(endless, first):
    episodes = dict(one_at_a_time(EpisodeTracker(endless), 30))
    assert list(episodes) == list(range(first, 30, 3))
    assert {(e.score[0], e.reward[0]) for e in episodes.values()} == {(3.0, 1.0)}
    assert not list(one_at_a_time(EpisodeTracker(endless=False), 30))


def test_such_an_episode_counts_for_a_lesson_only_if_all_its_lives_began_in_it():
    episodes = one_at_a_time(EpisodeTracker(endless=True), 15, tag=lambda tick: int(tick >= 4))
    assert [finished.tag[0] for _, finished in episodes] == [0, 0, 0, 1, 1]
