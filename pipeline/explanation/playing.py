"""Playing some episodes, and keeping all that an explanation needs of them."""

import copy
import io
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipeline.algos.base import Learner
from pipeline.algos.recording import RecordingActor
from pipeline.data.arrays import NONE, Array
from pipeline.data.episodes import StepInfo
from pipeline.data.specs import BehaviorSpec
from pipeline.data.step import WALKOVER, Actions, Step
from pipeline.data.table import Table
from pipeline.data.teams import TeamSpec
from pipeline.envs.protocol import Environment, ListsAgents, Renderable, Statistic, Tick
from pipeline.envs.teams import Teams
from pipeline.envs.wrappers import Wrapper, find
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import EvalEnvFactory, if_it_renders
from pipeline.evaluation.matches import Match
from pipeline.evaluation.outcomes import Evaluation
from pipeline.evaluation.players import players_in
from pipeline.nets.players import Actor
from pipeline.nets.policy import Policy
from pipeline.runs.checkpoints import Checkpoint
from pipeline.runs.sources import matching, policy_in

log = logging.getLogger(__name__)
_MOST_BYTES, _MOST_FRAMES, _FRAME_SIZE = 2**30, 2000, 360


class Record:
    """Of one behaviour or team: every report, whether or not its episode is to be explained."""

    def __init__(
        self, spec: BehaviorSpec, policy: Policy, learner: Learner | None, names: list[str]
    ) -> None:
        self.policy, self.learner, self.names = policy, learner, names
        columns: dict[str, int] = {}
        if learner:
            columns = {name: learner.table[name].shape[1] for name in learner.table.extra}
        columns |= {
            "outputs": 2 * spec.actions.continuous + spec.actions.choices,
            "memory": policy.settings.memory_size,
            "earned": 2,  # The game's own rewards, which wrappers may change for the learner.
            "when": 1,  # the match's tick
            "seat": 1,  # its place among `names`, or NONE
        }
        self.table, self.row_bytes = Table(spec, None, **columns), Table.row_bytes(spec, **columns)
        self._actor = Actor(policy, 0, deterministic=True)  # It only follows what is played.
        self._stores = RecordingActor(self._actor, self.table)
        if learner:
            learner.table = self.table
            self._stores = learner.recording_actor(self._actor)
        self.scores: dict[int, float] = defaultdict(float)  # of the episodes to explain
        self.statistics: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, step: Step, info: StepInfo, actions: Actions, scored: Array, tick: int) -> None:
        if ended := info.finished:
            for last, score in zip(ended.last.tolist(), ended.score.tolist(), strict=True):
                if scored[last]:
                    self.scores[int(info.episode[last])] += score
        if (played := step.status != WALKOVER).any():
            rows = self.table.add(self._stores.to_store(step, info)[played], info.among(played))
            self.table["earned"][rows] = np.stack([step.reward, step.group_reward], 1)[played]
            self.table["when"][rows] = tick
            self.table["seat"][rows, 0] = NONE if step.seat is None else step.seat[played]
        if len(deciding := step.deciding):
            seen = self._actor.decide(deciding, info.age[step.ended :])
            self.table.decide(deciding.slot, actions, outputs=seen.outputs, memory=seen.memory)

    def attribute(self, statistic: Statistic, step: Step, info: StepInfo) -> None:
        """To its arena's episodes. Unity does not say the arena, so there it must be plain."""
        rows, arenas = np.arange(len(step)), statistic.arena
        if arenas is None:
            arenas = np.unique(step.arena[: step.ended or None])
            if len(arenas) > 1 or len(statistic.values) > 1:
                return
        for arena, value in zip(arenas.tolist(), statistic.values.tolist(), strict=False):
            there = step.arena == arena
            ended = there & (rows < step.ended)
            for episode in set(info.episode[ended if ended.any() else there].tolist()):
                self.statistics[episode][statistic.name].append(value)


class Film:
    """The game's frames by tick. Once it is full, it keeps every second one."""

    def __init__(self, game: Renderable) -> None:
        self._game, self._stride = game, 1
        self.frames: dict[int, bytes] = {}

    def shoot(self, tick: int) -> None:
        if tick % self._stride or tick in self.frames or (frame := self._game.render()) is None:
            return
        self.frames[tick] = as_jpeg(frame)
        if len(self.frames) > _MOST_FRAMES:
            self._stride *= 2
            self.frames = {at: each for at, each in self.frames.items() if at % self._stride == 0}


def as_jpeg(frame: Array) -> bytes:
    """`frame` is [H, W, 3] bytes."""
    image, file = Image.fromarray(frame).convert("RGB"), io.BytesIO()
    image.thumbnail((_FRAME_SIZE, _FRAME_SIZE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


@dataclass(frozen=True)
class Played:
    records: dict[str, Record]
    evaluation: Evaluation
    frames: dict[int, bytes]  # by tick, where the game renders


class _Latest(Wrapper):
    """Counts the ticks, and holds the latest one's statistics."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self.ticks = 0
        self.statistics: list[Statistic] = []

    def tick(self, tick: Tick) -> Tick:
        self.ticks, self.statistics = self.ticks + 1, tick.statistics
        return tick


def play(
    envs: EvalEnvFactory,
    checkpoint: Checkpoint,
    learners: Mapping[str, Learner],
    seed: int,
    episodes: int,
    deterministic: bool,
    with_frames: bool = False,
) -> Played:
    records: dict[str, Record] = {}
    renders = with_frames and _renders(envs, seed)
    with envs.open(seed, episodes, renders) as env:
        film = Film(find(env, Renderable)) if renders else None
        listed = find(env, ListsAgents)
        names = [seat.name for seat in listed.seats] if listed else []
        teams = Teams(latest := _Latest(env))
        for learner in learners.values():
            if isinstance(learner.table.spec, TeamSpec):
                teams.add(learner.table.spec)

        def watch(name: str, step: Step, info: StepInfo, actions: Actions, scored: Array) -> None:
            if name not in records:
                learner = _learner_of(name, teams.specs[name], learners, checkpoint)
                policy = learner.policy if learner else policy_in(checkpoint, name)
                records[name] = Record(teams.specs[name], policy, learner, names)
            records[name].add(step, info, actions, scored, latest.ticks)
            for statistic in latest.statistics:
                records[name].attribute(statistic, step, info)
            if film:
                film.shoot(latest.ticks)

        def is_full() -> bool:
            return sum(len(each.table) * each.row_bytes for each in records.values()) > _MOST_BYTES

        players = players_in(checkpoint, seed, deterministic)
        match = Match(teams, episodes, players, None, envs.settings.endless_groups, watch)
        evaluation = match.play(envs.max_ticks, is_full)
    if is_full():
        log.warning("Play stopped at 1 GB of decisions, so there are fewer episodes.")
    if not (records := {name: record for name, record in records.items() if record.scores}):
        raise PipelineError(
            "No episode ended, so there is none to explain. Give them a time limit."
        )
    return Played(records, evaluation, film.frames if film else {})


def _learner_of(
    name: str, spec: BehaviorSpec, learners: Mapping[str, Learner], checkpoint: Checkpoint
) -> Learner | None:
    """One that learnt from recordings alone may know its behaviour by another name."""
    learner = learners.get(name) or learners.get(matching(checkpoint, name) or "")
    if learner and (difference := learner.table.spec.difference(spec)):
        log.warning("'%s' has no values, since its critic does not fit (%s).", name, difference)
        return None
    return learner and copy.copy(learner)  # Each behaviour gives it a table.


def _renders(envs: EvalEnvFactory, seed: int) -> bool:
    if envs.settings.copies_are_processes:
        return False
    with if_it_renders("frames"), envs.open(seed, 1, render=True) as env:
        env.reset()
        return bool(game := find(env, Renderable)) and game.render() is not None
    return False
