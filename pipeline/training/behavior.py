"""One behaviour in training: its agents, who plays each, and what they earn."""

import logging
from collections import Counter, deque

import numpy as np

from pipeline.algos.learner import Learner
from pipeline.data.arrays import Array
from pipeline.data.ledger import Entry, Episodes, Ledger
from pipeline.data.step import Actions, Step
from pipeline.state import Stateful
from pipeline.training.curriculum import UNCOUNTED
from pipeline.training.opponents import LEARNER, Roster
from pipeline.training.tally import Tally

log = logging.getLogger(__name__)
_ENOUGH_EPISODES = 32


class Behavior(Stateful):
    saved = (
        "learner",
        "ledger",
        "tally",
        "roster",
        "recent",
        "recent_stages",
        "grouped",
        "reported",
    )

    def __init__(
        self, name: str, learner: Learner, ledger: Ledger, summary_freq: int, remembered: int
    ) -> None:
        self.name, self.learner, self.summary_freq = name, learner, summary_freq
        self.spec = learner.policy.spec
        self.ledger, self.tally = ledger, Tally()
        self.roster: Roster | None = None  # with self-play
        self.recent: deque[float] = deque(maxlen=remembered)  # the latest episodes' scores
        self.recent_stages: deque[int] = deque(maxlen=remembered)  # and their curriculum tags
        self.grouped = False
        self.updated = False  # since the run started or resumed
        self.reported = 0  # the step of the latest report
        self._learning = True  # whether the learner saw this tick's reports
        self._cancelled = 0  # episodes in a row whose members' rewards added up to nothing

    def record(self, step: Step, tag: int | Array) -> Entry:
        endless = self.ledger.endless
        entry = self.ledger.record(step, tag)
        if self.ledger.endless and not endless:
            self.recent.clear()
            self.recent_stages.clear()
            log.warning(
                "The groups of '%s' do not end: their members end one at a time. From now on, an "
                "episode is one life for each member.%s If the groups do end later, set "
                "env.endless_groups=false.",
                self.name,
                " Self-play cannot rate a game that never ends." * bool(self.roster),
            )
        return entry

    def observe(self, step: Step, entry: Entry, players: Array | None) -> Episodes | None:
        """Hand the learner its agents' reports. Returns the episodes of theirs that ended."""
        own = None if players is None else players == LEARNER
        self._learning = not self.learner.finished
        if not self._learning:
            self.learner.table.abandon()
        elif own is None:
            self.learner.observe(step, entry)
        elif np.count_nonzero(own):
            (rows,) = own.nonzero()
            self.learner.observe(step[rows], entry.among(rows))
        return self._score(step, entry, own) if step.ended else None

    def _score(self, step: Step, entry: Entry, own: Array | None) -> Episodes | None:
        tally, episodes, ended = self.tally, entry.finished, slice(step.ended)
        earned, length = entry.earned, entry.age[ended]
        if (shown := self.learner.demonstrated(step.arena[ended])) is not None:
            tally.add("Teacher/Cumulative Reward", earned[shown])
            tally.add("Teacher/Episode Length", length[shown])
            own = ~shown
        if own is not None:
            earned, length = earned[own[ended]], length[own[ended]]
            episodes = None if episodes is None else episodes[own[episodes.last]]
        tally.add("Environment/Cumulative Reward", earned, "spread")
        tally.add("Environment/Episode Length", length)
        if not episodes:
            return None
        self._check_for_opponents(episodes, earned)
        counted = episodes.tag != UNCOUNTED  # Not those that revisit an easier lesson.
        self.recent.extend(episodes.score[counted].tolist())
        self.recent_stages.extend(episodes.tag[counted].tolist())
        self.grouped = self.grouped or bool(
            np.count_nonzero(episodes.members > 1) or np.count_nonzero(episodes.group_reward)
        )
        tally.add("Environment/Return", episodes.score)
        tally.add("Environment/Episodes", len(episodes), "sum")
        if self.grouped:
            tally.add("Environment/Group Cumulative Reward", episodes.group_reward, "spread")
        return episodes

    def _check_for_opponents(self, episodes: Episodes, earned: Array) -> None:
        if self._cancelled >= _ENOUGH_EPISODES:
            return
        if np.count_nonzero((np.abs(episodes.score) > 1e-6) | (episodes.members == 1)):
            self._cancelled = _ENOUGH_EPISODES
        elif np.count_nonzero(earned):
            self._cancelled += len(episodes)
            if self._cancelled >= _ENOUGH_EPISODES:
                log.warning(
                    "The rewards within each group of '%s' cancel out, so its score is always 0 "
                    "and a group critic has nothing to learn. Its members seem to be opponents. "
                    "Give each side its own group with env.groups, and consider algo.self_play.",
                    self.name,
                )

    def learn(self) -> None:
        if self._learning:
            for name, value in self.learner.learn().items():
                self.tally.add(name, value)
                self.updated = True

    def act(self, step: Step, entry: Entry, players: Array | None) -> Actions:
        """Decide for the agents that ask, with one batch for each player."""
        learner = self.learner if self._learning else self.learner.actor
        if players is None or self.roster is None:
            return learner.act(step.deciding, entry.age[step.ended :])
        # In order of player, so that each one's agents are a slice.
        order = players[step.ended :].argsort(kind="stable")
        rows = order + step.ended
        deciding, age, start = step[rows], entry.age[rows], 0
        actions = Actions.zeros(len(rows), self.spec)
        for number, count in Counter(players[rows].tolist()).items():
            player = learner if number == LEARNER else self.roster.opponents[number].player
            own, start = slice(start, start + count), start + count
            actions[order[own]] = player.act(deciding[own], age[own])
        return actions

    def abandon(self, slots: Array | None) -> None:
        self.ledger.abandon(slots)
        self.learner.table.abandon(slots)

    def report(self, final: bool) -> tuple[dict[str, float], int] | None:
        """The metrics and their step, if a report is due. Steps are multiples of the period."""
        steps = self.learner.steps
        step = steps if final else steps - steps % self.summary_freq
        if step <= self.reported:
            return None
        self.reported = step
        if self.roster:
            self.tally.add("Self-play/ELO", self.roster.elo)
        return self.tally.report(), step
