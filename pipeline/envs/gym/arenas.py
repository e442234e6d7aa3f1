"""Many copies of a game that is written agent by agent, as one environment."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.arrays import Array
from pipeline.data.step import ACTIVE, TERMINATED, WALKOVER, Actions, Step
from pipeline.envs.gym.copies import Copy, GameFactory, options_of, targets_of
from pipeline.envs.gym.global_state import GlobalState
from pipeline.envs.gym.infos import InfoStatistics, outcome_in
from pipeline.envs.gym.lives import Lives
from pipeline.envs.gym.seating import Member, Seating
from pipeline.envs.gym.third_party import MISTAKEN, PAID_LATE, ArenaSettings, Game, Report
from pipeline.envs.gym.wrappers import Wrapping
from pipeline.envs.parameters import Constant, Parameters
from pipeline.envs.protocol import EnvContext, Tick
from pipeline.errors import PipelineError

log = logging.getLogger(__name__)
_NOTHING = np.zeros(2)


@dataclass
class _Arena:
    number: int
    copy: Copy
    lives: Lives = field(default_factory=Lives)
    members: dict[Hashable, Member] = field(default_factory=dict)
    #: By member, the group reward that it has not yet been told: the game's, and the wrappers'.
    untold: dict[Hashable, Array] = field(default_factory=dict)
    dealt_out: list[Report] = field(default_factory=list)  # ends that came with the reset
    state: Any = None  # the latest global state


class _Row(NamedTuple):
    report: Report
    member: Member
    arena: int
    group_reward: Array  # the game's own, and as the wrappers give it
    state: Any


class Arenas:
    """Steps each copy of a Gymnasium or PettingZoo game in turn. One copy is one arena.

    `first` is a copy that `new` has made already, with the constructor or function `create`.
    """

    def __init__(
        self,
        first: Game,
        new: GameFactory,
        create: Callable[..., Any],
        settings: ArenaSettings,
        context: EnvContext,
        wrapping: Wrapping,
    ) -> None:
        self._settings, self._seed, self._scoring = settings, context.seed, context.scoring
        self._targets = targets_of(context.parameters, first, create, settings)
        self._rounded = tuple(name for name, target in self._targets.items() if target.is_whole)
        self._parameters: Parameters = {}
        sample = partial(first.reset, seed=0, **options_of(settings))
        self._state = GlobalState(first, sample()) if settings.global_state else None
        state = self._state.sensors if self._state else ()
        self._seating = Seating(first, settings, wrapping, state, partial(_observation_in, sample))
        self.specs, self.seats = self._seating.specs, self._seating.seats

        games = [first, *(new() for _ in range(settings.num_envs - 1))]
        copies = (Copy(game, new, self._targets, settings) for game in games)
        self._arenas = [_Arena(number, copy) for number, copy in enumerate(copies)]
        self._statistics = InfoStatistics(settings.statistics)
        self._pays_late = self._told_of_remaking = False
        self._rows: dict[str, list[_Row]] = defaultdict(list)  # of the tick that is being made
        self._lost: dict[str, list[int]] = defaultdict(list)
        self._asking: dict[str, list[_Row]] = {}
        metadata = getattr(first.env, "metadata", {})
        renders = "rgb_array" in metadata.get("render_modes", ())
        renders |= getattr(first.env, "render_mode", None) == "rgb_array"
        self.frames_per_second = max(metadata.get("render_fps") or 10, 4) if renders else 0
        self.reseed()

    def reseed(self) -> None:
        self._rng = np.random.default_rng(self._seed)
        for arena in self._arenas:
            arena.copy.is_seeded = False

    def set_scoring(self, scoring: bool) -> None:
        self._scoring = scoring

    def check_parameters(self, parameters: Parameters) -> None:
        """Before the first episode, the first copy tries a lesson's arguments."""
        arena, targets = self._arenas[0], self._targets
        if not arena.copy.is_seeded:
            means = {n: targets[n].given(s.mean_value(), s) for n, s in parameters.items()}
            self._set(arena, {n: v for n, v in means.items() if targets[n].place == "argument"})

    def set_parameters(self, parameters: Parameters) -> None:
        self._parameters = parameters
        for name, sampler in parameters.items():
            is_drawn = not isinstance(sampler, Constant)
            if is_drawn and self._targets[name].place == "argument" and not self._told_of_remaking:
                self._told_of_remaking = True
                log.warning(
                    "'%s' is an argument of the constructor, so the game is made and seeded again "
                    "for each new draw. If setting its attribute will do, set "
                    "env.lessons_remake=false.",
                    name,
                )

    def reset(self) -> Tick:
        self._rows.clear()
        for arena in self._arenas:
            for agent in list(arena.members):
                self._leave(arena, agent)
        for arena in self._arenas:
            self._begin(arena)
        return self._tick(0)

    def step(self, actions: Mapping[str, Actions]) -> Tick:
        moves: list[dict[Hashable, Any]] = [{} for _ in self._arenas]
        for name, asking in self._asking.items():
            given = self._seating.spaces[name].unstack(actions[name]) if asking else []
            for row, action in zip(asking, given, strict=True):
                moves[row.arena][row.report.agent] = action
        changed = []
        for arena, own in zip(self._arenas, moves, strict=True):
            reports = arena.copy.game.step(own) if own else []
            if arena.dealt_out:
                reports, arena.dealt_out = arena.dealt_out + reports, []
            ended, reborn = self._take(arena, reports)
            if ended or reborn:
                changed.append((arena, ended, reborn))
        # Only now are numbers used again, so that no slot or group ends twice in one tick.
        for arena, ended, reborn in changed:
            for agent in ended:
                self._leave(arena, agent)
            for report in reborn:
                self._add_row(arena, report)
            if not arena.members:
                self._begin(arena)
        return self._tick(len(self._arenas))

    def render(self) -> Array | None:
        env = self._arenas[0].copy.game.env
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        for arena in self._arenas:
            arena.copy.game.env.close()

    def _set(self, arena: _Arena, values: Mapping[str, Any]) -> None:
        if arena.copy.set(values):
            self._seating.follow_change(arena.copy.game)

    def _begin(self, arena: _Arena) -> None:
        values = {
            name: self._targets[name].given(float(sampler.draw(self._rng, 1)[0]), sampler)
            for name, sampler in self._parameters.items()
        }
        self._set(arena, values)
        reports = arena.copy.reset(values, self._rng, self._scoring)
        if not reports:
            raise PipelineError("The environment has no agents after its reset().")
        arena.lives = Lives()
        arena.dealt_out = [report for report in reports if report.status != ACTIVE]
        self._read_state(arena, reports)
        for report in arena.lives.follow([r for r in reports if r.status == ACTIVE], hold=False):
            self._add_row(arena, report)

    def _take(self, arena: _Arena, reports: list[Report]) -> tuple[list[Hashable], list[Report]]:
        """Add a step's rows. Returns the agents that ended, and the reports of those now back."""
        self._read_state(arena, reports)
        sharing = "mean" if arena.copy.game.one_reward else self._settings.shared_reward
        if sharing == "mean":  # An ended agent's reward is only one more copy.
            reports = [report for report in reports if report.status != PAID_LATE]
        reports = arena.lives.follow(reports, hold=self._pays_late)
        if sharing == "none" and all(report.status == ACTIVE for report in reports):
            for report in reports:
                self._add_row(arena, report)
            return [], []

        ended: dict[Hashable, None] = {}
        present, reborn, playing = [], [], {member.group for member in arena.members.values()}
        for report in reports:
            if report.agent in ended and report.status == ACTIVE:
                reborn.append(report)
            elif report.status == MISTAKEN and self._forget(arena, report.agent):
                ended[report.agent] = None
            elif (settled := self._settle(arena, report, playing, sharing)) is not None:
                present.append(settled)
                if settled.status != ACTIVE:
                    ended[report.agent] = None
        if sharing != "none":
            present = self._share(arena, present, mean=sharing == "mean")
        for report in present:
            self._add_row(arena, report)
        return list(ended), reborn

    def _settle(
        self, arena: _Arena, report: Report, playing: set[Hashable], sharing: str
    ) -> Report | None:
        """The report as its row has it. None if it has no row, since its agent is not playing."""
        if report.status == MISTAKEN:
            return report._replace(status=TERMINATED)
        if report.status == ACTIVE or (report.agent in arena.members and report.status > ACTIVE):
            return report
        group = self._seating.member(arena.copy.game, report.agent).group
        if group in playing and sharing != "mean":
            self._pay(arena, group, _both_rewards(report))
        if report.status == PAID_LATE:
            self._expect_late_rewards(
                report, counted=group in playing and group != ("alone", report.agent)
            )
        elif group not in playing:
            self._enter(arena, report.agent)
            return report._replace(status=WALKOVER)
        return None

    def _expect_late_rewards(self, report: Report, counted: bool) -> None:
        if not self._pays_late:
            self._pays_late = True
            log.warning(
                "A reward came for '%s' after it had ended. From now on, an agent's end waits for "
                "the game's, so that it gets all that it is paid. For the agents that have ended "
                "already, such rewards %s.",
                report.agent,
                "go to their group" if counted else "are dropped",
            )

    def _forget(self, arena: _Arena, agent: Hashable) -> bool:
        """Drop its episode unscored, unless that is also its groupmates'."""
        member = arena.members[agent]
        alone = sum(other.group == member.group for other in arena.members.values()) == 1
        if alone:
            self._lost[member.behavior].append(member.slot)
        return alone

    def _read_state(self, arena: _Arena, reports: list[Report]) -> None:
        if self._state:
            state = self._state.read(arena.copy.game, reports)
            if state is None and any(report.status == ACTIVE for report in reports):
                raise PipelineError("env.global_state: put 'state' in the info of every step.")
            arena.state = arena.state if state is None else state

    def _add_row(self, arena: _Arena, report: Report) -> None:
        member = arena.members.get(report.agent) or self._enter(arena, report.agent)
        shared = arena.untold.pop(report.agent, _NOTHING)
        self._rows[member.behavior].append(_Row(report, member, arena.number, shared, arena.state))

    def _enter(self, arena: _Arena, agent: Hashable) -> Member:
        member = arena.members[agent] = self._seating.enter(arena.number, arena.copy.game, agent)
        return member

    def _leave(self, arena: _Arena, agent: Hashable) -> None:
        arena.untold.pop(agent, None)
        self._seating.leave(arena.number, agent, arena.members.pop(agent))

    def _pay(self, arena: _Arena, group: Hashable, reward: Array, mean: bool = False) -> None:
        agents = [agent for agent, member in arena.members.items() if member.group == group]
        for agent in agents:
            share = reward / len(agents) if mean else reward
            arena.untold[agent] = arena.untold.get(agent, 0.0) + share

    def _share(self, arena: _Arena, reports: list[Report], mean: bool) -> list[Report]:
        """Turn each group's own rewards into one reward for the group."""
        earned = defaultdict[Hashable, Array](_NOTHING.copy)
        for report in reports:
            if report.agent in arena.members:
                earned[arena.members[report.agent].group] += _both_rewards(report)
        for group, total in earned.items():
            self._pay(arena, group, total, mean)
        if arena.copy.game.takes_turns and any(own != shaped for own, shaped in earned.values()):
            raise PipelineError(
                "env.shared_reward: in a turn-based game, it cannot go with a wrapper that changes "
                "rewards. Share them in a wrapper too."
            )
        return [report.unpaid() for report in reports]

    def _tick(self, ticks: int) -> Tick:
        tick = Tick({}, ticks, rounded=self._rounded)
        tick.lost = {name: np.array(slots) for name, slots in self._lost.items()}
        self._asking, last_infos = {}, []
        for name, rows in self._rows.items():
            tick.steps[name] = self._step(name, rows)
            self._asking[name] = [row for row in rows if not row.report.status]
            if tick.steps[name].ended:
                last_infos += [(r.arena, r.report.info or {}) for r in rows if r.report.status]
        tick.statistics = self._statistics.read(last_infos)
        self._rows.clear()
        self._lost.clear()
        return tick

    def _step(self, behavior: str, rows: Sequence[_Row]) -> Step:
        spaces = self._seating.spaces[behavior]
        reports, members, arena, group_reward, states = zip(*rows, strict=True)
        _, observations, infos, rewards, status, masks, own = zip(*reports, strict=True)
        _, _, team, seat, slot, group = zip(*members, strict=True)
        shared, shaped, outcome = np.array(group_reward), None, None
        if self._arenas[0].copy.game.own_rewards:
            shaped, rewards = np.stack([rewards, shared[:, 1]], 1), tuple(r or 0 for r in own)
        if any(ended and "outcome" in (i or ()) for i, ended in zip(infos, status, strict=True)):
            outcome = list(map(outcome_in, infos))
        obs = spaces.stack(observations)
        obs += self._state.spaces.stack(states) if self._state else []
        step = Step.of(
            slot,
            obs,
            rewards,
            status,
            mask=spaces.masks(masks),
            group=group,
            group_reward=shared[:, 0],
            shaped=shaped,
            arena=arena,
            team=team,
            outcome=outcome,
            seat=seat,
        )
        spaces.check_codes(step)
        return step


def _both_rewards(report: Report) -> Array:
    """The game's own, and as the wrappers give it."""
    own = report.reward if report.own_reward is None else report.own_reward
    return np.array([own, report.reward])


def _observation_in(reset: Callable[[], list[Report]], agent: Hashable) -> Any:
    """The agent's first, or in a turn-based game the first player's."""
    reports = reset()
    return next((r for r in reports if r.agent == agent), reports[0]).observation
