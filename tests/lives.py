"""Generated lives: deaths, spawns, same-tick respawns and uneven decision rates.

Each report's observation is its number in `reports`, so a test can tell which row is which.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.data.ledger import Ledger
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Actions, Step
from pipeline.data.table import Table
from toys import vector_spec

SPEC, SEATS = vector_spec(1, branches=(3,)), 4


@dataclass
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
    next: "Report | None" = None


class Lives:
    def __init__(self, seed, ticks=30, groups=3):
        self.rng, self.reports, self.ticks = np.random.default_rng(seed), [], []
        self.latest, self.owed, self.episode_of, self.paid = {}, {}, {}, []
        self.pace = self.rng.choice([1.0, 0.6])
        for tick in range(ticks):
            before = len(self.reports)
            for group in range(groups):
                self.advance(tick, group)
            self.ticks.append(self.reports[before:])

    def advance(self, tick, group):
        rng, seats = self.rng, range(group * SEATS, (group + 1) * SEATS)
        living = [slot for slot in seats if slot in self.latest]
        prize = float(rng.normal()) * (rng.random() < 0.4) * bool(living)
        if living:
            self.paid[self.episode_of[group]] += prize
        everyone = rng.choice([ACTIVE, TERMINATED, TRUNCATED], p=[0.86, 0.07, 0.07])
        for slot in living:
            self.owed[slot] += prize
            if everyone or rng.random() < self.pace:
                status = everyone or rng.choice(
                    [ACTIVE, TERMINATED, TRUNCATED], p=[0.85, 0.1, 0.05]
                )
                self.report(tick, slot, group, int(status))
        if not any(slot in self.latest for slot in seats):
            self.episode_of[group] = len(self.paid)
            self.paid.append(0.0)
        for slot in seats:
            if slot not in self.latest and rng.random() < 0.3:
                self.owed[slot] = 0.0
                self.report(tick, slot, group, ACTIVE)

    def report(self, tick, slot, group, status):
        before, number = self.latest.pop(slot, None), len(self.reports)
        life, age = (before.life, before.age + 1) if before else (number, 0)
        rewards = float(self.rng.normal()), self.owed[slot]
        report = Report(
            number, tick, slot, group, life, self.episode_of[group], age, status, *rewards
        )
        self.owed[slot] = 0.0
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

    def feed(self, table, ledger=None):
        """Store the lives, yielding each tick's number once it is in."""
        ledger = ledger or Ledger()
        for step in self.steps():
            table.add(step, ledger.record(step))
            asking = step.deciding
            choices = asking.obs[0].astype(np.int64) % 3
            table.decide(asking.slot, Actions(np.zeros((len(asking), 0)), choices))
            yield self.reports[int(step.obs[0][0, 0])].tick

    def table(self):
        table = Table(SPEC)
        list(self.feed(table))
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
