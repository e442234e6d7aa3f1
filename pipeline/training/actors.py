"""Who acts in training: each learner's recording actor, and in self-play its opponents."""

from typing import Any

from pipeline.algos.recording import RecordingActor
from pipeline.data.arrays import Array
from pipeline.data.episodes import StepInfo
from pipeline.data.state import Stateful
from pipeline.data.step import WALKOVER, Actions, Step
from pipeline.envs.protocol import Environment, Resumable, Tick
from pipeline.envs.teams import Teams
from pipeline.envs.wrappers import find, innermost_actions
from pipeline.nets.players import act_by_player
from pipeline.self_play.matchmaker import Matchmaker
from pipeline.self_play.opponents import LEARNER
from pipeline.training.collector import Collector, Experience, Observed
from pipeline.training.settings import TeamRule


class TrainingCollector(Collector, Stateful):
    """Also says what the learners are to store. It changes no table and no rating itself."""

    saved = ("trackers", "actors", "matchmaker")

    def __init__(self, env: Environment, may_team: TeamRule) -> None:
        settings = may_team.settings.env
        endless = settings.endless_groups if settings else None
        super().__init__(Teams(env, settings, may_team), endless)
        self.actors: dict[str, RecordingActor] = {}
        self.matchmaker = Matchmaker()
        self.finished: set[str] = set()  # behaviours that still play, but no longer learn
        self.was_lent = False  # Then the game is whole, though its next tick is a reset.

    def advance(self) -> Tick:
        self.was_lent = False
        return super().advance()

    def add(self, name: str, actor: RecordingActor) -> None:
        self.actors[name] = actor
        self.tracker(name)

    def remove(self, name: str) -> None:
        del self.actors[name], self.trackers[name]
        self.matchmaker.opponents.pop(name, None)

    def observe(self, tick: Tick, tag: int = 0) -> Experience:
        experience = super().observe(tick, tag)
        for name, slots in experience.lost.items():
            self.matchmaker.abandon(name, slots)
        if self.matchmaker.opponents:
            reports = {name: (o.step, o.info) for name, o in experience.behaviors.items()}
            for name, learning in self.matchmaker.assign(reports, experience.league).items():
                experience.behaviors[name].learning = learning
        for name, observed in experience.behaviors.items():
            actor, step = self.actors[name], observed.step
            if name not in self.finished:
                observed.stored = _rows_to_store(actor, observed)
            if step.ended:
                observed.demonstrated = actor.demonstrated(step.arena[: step.ended])
        return experience

    def decide(self, name: str, observed: Observed) -> Actions:
        step, age = observed.step, observed.info.age

        def act(player: int, step: Step, age: Array) -> Actions:
            if player != LEARNER:
                return self.matchmaker.opponents[name].player(player).act(step, age)
            if name in self.finished:
                return self.actors[name].actor.act(step, age)
            actions, observed.decided = self.actors[name].act(step, age)
            return actions

        if observed.learning is None:
            return act(LEARNER, step.deciding, age[step.ended :])
        players = self.matchmaker.players[name][step.slot]
        return act_by_player(act, players, step, age, self.teams.specs[name])

    def state_dict(self) -> dict[str, Any]:
        game = None
        if (self.actions is not None or self.was_lent) and (env := find(self.teams, Resumable)):
            actions = None
            if self.actions is not None:
                given = innermost_actions(self.teams, self.actions)
                actions = {name: [a.continuous, a.discrete] for name, a in given.items()}
            game = {"env": env.state_dict(), "actions": actions}
        return super().state_dict() | {"game": game}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With no saved game, episodes begin again."""
        super().load_state_dict(state)
        if (game := state["game"]) and (env := find(self.teams, Resumable)):
            env.load_state_dict(game["env"])
            if game["actions"] is not None:
                self.actions = {name: Actions(*parts) for name, parts in game["actions"].items()}


def _rows_to_store(actor: RecordingActor, observed: Observed) -> tuple[Step, StepInfo] | None:
    step, info, wanted = observed.step, observed.info, observed.learning
    if step.ended and WALKOVER in step.status[: step.ended].tolist():
        played = step.status != WALKOVER
        wanted = played if wanted is None else wanted & played
    if wanted is not None:
        own = wanted.nonzero()[0]
        if not len(own):
            return None
        step, info = step[own], info.among(own)
    return actor.to_store(step, info), info
