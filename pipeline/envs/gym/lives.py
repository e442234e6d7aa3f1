"""Keeping the rewards that a game pays before an agent's first move, or after its end."""

from collections.abc import Hashable

from pipeline.data.step import ACTIVE
from pipeline.envs.gym.third_party import PAID_LATE, Report


class Lives:
    """Follows the agents of one copy through one game."""

    def __init__(self) -> None:
        self._living: set[Hashable] = set()
        self._paid_early: dict[Hashable, Report] = {}
        self._held: dict[Hashable, Report] = {}  # ends that wait for the end of the game

    def follow(self, reports: list[Report], hold: bool) -> list[Report]:
        """The reports, with such rewards moved into their agents' lives where that is possible.

        With `hold`, an agent's end is kept back while the game goes on, to take in late rewards.
        """
        followed = []
        for report in reports:
            agent = report.agent
            if agent in self._held:
                if report.status == PAID_LATE:
                    self._held[agent] = self._held[agent].plus(report)
                    continue
                followed.append(self._held.pop(agent))  # It has come back.
            if agent in self._paid_early:
                report = report.plus(self._paid_early.pop(agent))
            if report.status == ACTIVE:
                if agent not in self._living:
                    report = self._begin(report)
            else:
                self._living.discard(agent)
                if hold and report.status > ACTIVE:
                    self._held[agent] = report
                    continue
            followed.append(report)
        if self._held and not self._living:
            followed += self._held.values()
            self._held = {}
        return followed

    def _begin(self, first: Report) -> Report:
        """A first report follows no action, so its reward waits for the second."""
        self._living.add(first.agent)
        if not (first.reward or first.own_reward):
            return first
        self._paid_early[first.agent] = first
        return first.unpaid()
