"""Generated lives, as Unity sends them: uneven decision rates, deaths between decisions, spawns,
same-tick respawns, and agents that join a group late or change groups.

Each report's observation is its number in `reports`, so a test can tell which row is which.
"""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pipeline.data.episodes import EpisodeTracker
from pipeline.data.returns import lambda_returns
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.data.table import Table
from toys import vector_spec

SPEC, SEATS = vector_spec(1, branches=(3,)), 4
seeds = st.integers(0, 10**6)
GAMMA, LAMBDA = 0.9, 0.8


@dataclass(eq=False, repr=False)
class Report:
    number: int
    tick: int
    slot: int
    group: int
    life: int
    episode: int
    age: int
    status: int
    reward: float
    group_reward: float
    previous: "Report | None" = None
    next: "Report | None" = None
    gain: float = 0.0  # what the tracker made of the copies of the group's reward


class Lives:
    def __init__(self, seed, ticks=30, groups=3, moves=None):
        self.rng, self.reports, self.ticks = np.random.default_rng(seed), [], []
        self.groups, self.latest, self.unreported, self.episode_of = groups, {}, {}, {}
        self.paid = []  # by episode, the group's reward so far after each tick
        self.pace = self.rng.choice([1.0, 0.6, 0.3])
        self.moves = self.rng.choice([0, 0.15]) if moves is None else moves
        for tick in range(ticks):
            before = len(self.reports)
            self.advance(tick)
            self.ticks.append(self.reports[before:])

    def members(self, group):
        return [slot for slot, report in self.latest.items() if report.group == group]

    def advance(self, tick):
        rng, due = self.rng, {}
        for group in range(self.groups):
            prize = float(rng.normal()) * (rng.random() < 0.4)
            everyone = rng.choice([ACTIVE, TERMINATED, TRUNCATED], p=[0.86, 0.07, 0.07])
            if living := self.members(group):
                paid = self.paid[self.episode_of[group]]
                paid[tick] = paid[tick - 1] + prize
            for slot in living:
                self.unreported[slot] += prize
                status = everyone or rng.choice(
                    [ACTIVE, TERMINATED, TRUNCATED], p=[0.85, 0.1, 0.05]
                )
                if status or rng.random() < self.pace:
                    moved = rng.random() < self.moves
                    due[slot] = int(rng.integers(self.groups)) if moved else group, int(status)
        for group in {group for group, _ in due.values()}:
            self.open(tick, group)
        for slot in sorted(due):
            self.report(tick, slot, *due[slot])
        for slot in range(self.groups * SEATS):
            if slot not in self.latest and rng.random() < 0.15:
                self.open(tick, slot // SEATS)
                self.unreported[slot] = 0.0
                self.report(tick, slot, slot // SEATS, ACTIVE)

    def open(self, tick, group):
        if not self.members(group):
            self.episode_of[group] = len(self.paid)
            self.paid.append({tick: 0.0})

    def report(self, tick, slot, group, status):
        before, number = self.latest.pop(slot, None), len(self.reports)
        life, age = (before.life, before.age + 1) if before else (number, 0)
        rewards = float(self.rng.normal()), self.unreported[slot]
        episode = self.episode_of[group]
        report = Report(number, tick, slot, group, life, episode, age, status, *rewards, before)
        self.unreported[slot] = 0.0
        self.reports.append(report)
        if before:
            before.next = report
        if status == ACTIVE:
            self.latest[slot] = report

    def steps(self):
        for reports in filter(None, self.ticks):
            fields = ("slot", "reward", "status", "group", "group_reward")
            given = {name: [getattr(report, name) for report in reports] for name in fields}
            yield Step.of(obs=[np.array([[r.number] for r in reports], np.float32)], **given)

    def feed(self, table, pooled=False):
        """Store the lives, yielding each tick's number once it is in."""
        tracker = EpisodeTracker(endless=False)
        for step in self.steps():
            entry = tracker.record(step)
            for number, gain in zip(step.obs[0][:, 0], entry.group_gain, strict=True):
                self.reports[int(number)].gain = float(gain)
            if pooled:
                step.group_reward = entry.group_gain
            table.add(step, entry)
            asking = step.deciding
            choices = asking.obs[0].astype(np.int64) % 3
            table.decide(asking.slot, Actions(np.zeros((len(asking), 0)), choices))
            yield self.reports[int(step.obs[0][0, 0])].tick

    def table(self, pooled=False):
        table = Table(SPEC)
        list(self.feed(table, pooled))
        return table

    def rows(self, table):
        """The report that each row holds."""
        return [self.reports[int(number)] for number in table.obs[0][:, 0]]

    def alive(self, episode, tick):
        """The latest decision of each member that is alive then."""
        return [
            r
            for r in self.reports
            if r.episode == episode and r.status == ACTIVE and r.tick <= tick
            if r.next is None or r.next.tick > tick
        ]


def value_of(report):
    return np.sin(report.number)


def fast_returns(lives, table, credit, **options):
    rows = lives.rows(table)
    reward = credit.pooled(*(table[name][table["next"]] for name in ("reward", "group_reward")))
    value = np.array([value_of(r) for r in rows], np.float32)
    returns = lambda_returns(table, credit, reward, value, gamma=GAMMA, lambd=LAMBDA, **options)
    return {rows[row].number: returns[row] for row in table.transitions()}


def assert_same(fast, slow):
    assert fast.keys() == slow.keys()
    assert_allclose([fast[key] for key in slow], list(slow.values()), atol=1e-4)


def blank(slots, **more):
    return Step.of(slots, [np.zeros((len(slots), 1), np.float32)], **more)
