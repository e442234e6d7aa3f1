"""One behaviour in training: its learner, its opponents, and the statistics of its episodes."""

import logging
from collections import deque

import numpy as np

from pipeline.algos.base import Learner
from pipeline.algos.recording import GroupRecordingActor, RecordingActor
from pipeline.curriculum.curriculum import UNCOUNTED
from pipeline.data.action_change import action_changes
from pipeline.data.arrays import NONE, Array
from pipeline.data.episodes import Episodes
from pipeline.data.metrics import MetricAccumulator
from pipeline.data.outliers import Outliers
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.teams import TeamSpec, members_of, rows_by_member
from pipeline.findings.evidence import Evidence
from pipeline.nets.model_check import Examples
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.nets.teams import policies_of
from pipeline.self_play.opponents import OpponentPool
from pipeline.training.collector import Observed
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_ENOUGH_EPISODES = 32
_EXAMPLES, _EXAMPLE_BYTES, _ROWS_FOR_EXAMPLES = 32, 2**17, 1024
_CHANGE_EVERY = 13  # ticks; a prime, so that it does not keep to one moment of every episode
_OWN = "Member/"  # Marks what a team gathers for one of its members.


class Behavior(Stateful):
    """A behaviour is a kind of agent, as in Unity: all its agents share one policy.

    A team of several behaviours is one of these too, and then has several `members`.
    """

    saved = (
        *("learner", "outliers", "opponents", "metrics", "reported"),
        *("recent", "recent_phases", "grouped", "endless"),
    )

    def __init__(
        self, name: str, spec: BehaviorSpec, learner: Learner, settings: RunSettings, seed: int
    ) -> None:
        self.name, self.spec, self.learner, self._seed = name, spec, learner, seed
        self.members, self.policies = members_of(name, spec), policies_of(name, learner.policy)
        periods = (settings.algo_for(member).summary_freq for member in self.members)
        self.summary_freq = min(period or settings.summary_freq for period in periods)
        algo = settings.algo_for(next(iter(self.members)))
        self.outliers = Outliers(spec, algo.scales_values, algo.network.normalize)
        self.opponents: OpponentPool | None = None  # with self-play
        self.metrics = MetricAccumulator()
        self.reported = 0  # the step of the latest report
        kept = settings.evaluation.most_episodes
        self.recent: deque[float] = deque(maxlen=kept)  # the latest episodes' scores
        self.recent_phases: deque[int] = deque(maxlen=kept)  # and their curriculum tags
        self._first_phase = UNCOUNTED + 1  # of the episodes that count there
        self.grouped, self.endless = False, bool(settings.env and settings.env.endless_groups)
        self.evidence = Evidence(spec, learner, algo, self.outliers)
        self.ended = 0  # episodes, since it started or resumed
        self.updated = False  # since the run started or resumed
        self._cancelled = 0  # episodes in a row whose members' rewards added up to nothing

    def recording_actor(self, policy: Policy) -> RecordingActor:
        """One that plays the learner's policy, or a copy of it."""
        actor = Actor(policy, self._seed, policy.settings.deterministic, explores=True)
        recording = self.learner.recording_actor(actor)
        self.evidence.credits_groups = isinstance(recording, GroupRecordingActor)
        return recording

    def examples(self) -> dict[str, Examples]:
        """By member, some of its latest observations, to check its exported model on."""
        table, spec, examples = self.learner.table, self.spec, {}
        most = int(np.clip(_EXAMPLE_BYTES // table.row_bytes(spec), 1, _EXAMPLES))
        for index, own in table.by_member(table.latest(_ROWS_FOR_EXAMPLES)):
            seen = table.seen_by(index, own[:: -max(len(own) // most, 1)][:most])
            name = list(self.members)[index]
            mask = np.zeros((len(seen), 0), bool) if seen.mask is None else seen.mask
            obs = list(seen.obs[: len(self.policies[name].spec.sensors)])
            examples[name] = Examples(obs=obs, mask=mask)
        return examples

    def receive(self, observed: Observed) -> Episodes | None:
        """Store the learner's new rows. Returns the episodes of its agents that ended."""
        if observed.endless and not self.endless:
            self.forget_scores(before=self._first_phase)
            log.warning(
                "The groups of '%s' do not end: their members end one at a time. From now on, an "
                "episode is one life for each member.%s If the groups do end later, set "
                "env.endless_groups=false.",
                self.name,
                " Self-play cannot rate a game that never ends." if self.opponents else "",
            )
        self.endless = observed.endless
        self.ended += len(observed.info.finished or ())
        rows = None
        if observed.stored is not None:
            step, info = observed.stored
            rows = self.learner.table.add(self.outliers.limit(step), info)
            self.learner.receive(rows)
            if self.spec.actions.continuous:
                self._sample_action_change(rows)
        self.evidence.see(observed.step, observed.info, rows)
        return self._score(observed) if observed.step.ended else None

    def _sample_action_change(self, rows: slice) -> None:
        table = self.learner.table
        if table["tick"][rows.start] % _CHANGE_EVERY == 0:
            acted = table["previous"][rows]
            self.metrics.add("Policy/Action Change", action_changes(table, acted[acted != NONE]))

    def forget_scores(self, before: int) -> None:
        """Those so far, and those to come of episodes that began `before` a phase."""
        self.recent.clear()
        self.recent_phases.clear()
        self._first_phase = before

    def learn(self) -> None:
        if metrics := self.learner.learn():
            self.learner.version += 1
            self.updated = True
            self.evidence.note_update(metrics)
            for name, value in metrics.items():
                self.metrics.add(name, value)

    def _score(self, observed: Observed) -> Episodes | None:
        metrics, episodes, ended = self.metrics, observed.info.finished, slice(observed.step.ended)
        earned, length = observed.info.earned, observed.info.age[ended]
        own = observed.learning
        if (demonstrated := observed.demonstrated) is not None:
            metrics.add("Teacher/Cumulative Reward", earned[demonstrated])
            metrics.add("Teacher/Episode Length", length[demonstrated])
            own = ~demonstrated
        if own is not None:
            earned, length = earned[own[ended]], length[own[ended]]
            episodes = None if episodes is None else episodes[own[episodes.last]]
        metrics.add("Environment/Cumulative Reward", earned, "distribution")
        metrics.add("Environment/Episode Length", length)
        for member, rows in self.ended_members(observed).items():
            prefix = f"{_OWN}{member}/Environment"
            metrics.add(f"{prefix}/Cumulative Reward", observed.info.earned[rows], "distribution")
            metrics.add(f"{prefix}/Episode Length", observed.info.age[rows])
        if not episodes:
            return None
        self._check_for_opponents(episodes, earned)
        counted = episodes.tag >= self._first_phase  # Not those that revisit an easier lesson.
        self.recent.extend(episodes.score[counted].tolist())
        self.recent_phases.extend(episodes.tag[counted].tolist())
        self.grouped = self.grouped or bool(
            np.count_nonzero(episodes.members > 1) or np.count_nonzero(episodes.group_reward)
        )
        metrics.add("Environment/Return", episodes.score)
        metrics.add("Environment/Episodes", len(episodes), "sum")
        if self.grouped:
            metrics.add(
                "Environment/Group Cumulative Reward", episodes.group_reward, "distribution"
            )
        return episodes

    def ended_members(self, observed: Observed) -> dict[str, Array]:
        """In a team, the rows of each member's learning agents that have just ended."""
        if not observed.step.ended or not isinstance(spec := self.spec, TeamSpec):
            return {}
        rows = np.arange(observed.step.ended)
        if observed.learning is not None:
            rows = rows[observed.learning[rows]]
        return {spec.names[i]: rows[own] for i, own in rows_by_member([observed.step.obs[0][rows]])}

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

    def report(
        self, final: bool
    ) -> tuple[dict[str, float], dict[str, dict[str, float]], int] | None:
        """If a report is due: the metrics, each member's own, and a multiple of the period."""
        steps = self.learner.steps
        step = steps if final else steps - steps % self.summary_freq
        if step <= self.reported:
            return None
        self.reported = step
        if self.opponents:
            self.metrics.add("Self-play/ELO", self.opponents.elo)
        values = self.metrics.report() | self.learner.recorded
        own: dict[str, dict[str, float]] = {member: {} for member in self.members}
        for member in own:
            for key in [key for key in values if key.startswith(f"{_OWN}{member}/Environment/")]:
                own[member][key.removeprefix(f"{_OWN}{member}/")] = values.pop(key)
        return values, own, step
