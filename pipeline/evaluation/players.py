"""Who plays an evaluation: policies, an exported file, chance, or a team of two sources."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pipeline.data.arrays import Array, grown, required_length
from pipeline.data.seeds import derived_seed
from pipeline.data.specs import BehaviorSpec
from pipeline.data.state import Stateful
from pipeline.data.step import Actions, Step
from pipeline.errors import PipelineError
from pipeline.evaluation.matches import PlayerFactory
from pipeline.nets.players import Actor, OnnxPlayer, Player, RandomPlayer, act_by_player
from pipeline.nets.policy import Policy
from pipeline.runs.checkpoints import Checkpoint
from pipeline.system.files import safe_name


def player_factory(policies: Mapping[str, Policy], seed: int, deterministic: bool) -> PlayerFactory:
    """Each behaviour is played by the policy of its name, or else by the only one."""

    def make(name: str, spec: BehaviorSpec) -> Player:
        policy = policies.get(name, next(iter(policies.values())) if len(policies) == 1 else None)
        if policy is None:
            raise PipelineError(f"The run has no policy for '{name}', only for {list(policies)}.")
        if difference := spec.difference(policy.spec):
            raise PipelineError(
                f"The policy does not fit the behaviour '{name}': {difference}. The game's comes "
                f"first. The run trained {', '.join(policies)}, so check the game and its scene."
            )
        # Teammates with one seed would explore in step with each other.
        own_seed = derived_seed(seed, name) if len(policies) > 1 else seed
        return Actor(policy, own_seed, deterministic)

    return make


def random_players(seed: int) -> PlayerFactory:
    names: dict[str, int] = {}
    return lambda name, spec: RandomPlayer(spec, seed + names.setdefault(name, len(names)))


def players_in(checkpoint: Checkpoint, seed: int, deterministic: bool) -> PlayerFactory:
    policies = {name: Policy.from_checkpoint(p) for name, p in checkpoint["policies"].items()}
    return player_factory(policies, seed, deterministic)


def onnx_players(
    path: Path, own: str | None, behaviors: list[str], seed: int, deterministic: bool
) -> PlayerFactory:
    """The file is `own`'s, of its run's `behaviors`. The others' files lie beside it."""

    def make(name: str, spec: BehaviorSpec) -> Player:
        file = path
        if own is not None and name != own and name in behaviors:
            suffix = path.name.removeprefix(safe_name(own))
            file = path.with_name(safe_name(name) + (".onnx" if suffix == path.name else suffix))
            if not file.is_file():
                raise PipelineError(f"{path} plays only '{own}'. '{name}' needs {file} beside it.")
        return OnnxPlayer(
            file, spec, noise_seed=None if deterministic else derived_seed(seed, name)
        )

    return make


class CrossPlay:
    """Two sources as one team. They take turns at its behaviours, or else at its members."""

    def __init__(self, ours: PlayerFactory, theirs: PlayerFactory, behaviors: list[str]) -> None:
        self._factories, self._behaviors = (ours, theirs), sorted(behaviors)
        self._mixed: list[_Alternating] = []

    def __call__(self, name: str, spec: BehaviorSpec) -> Player:
        if len(self._behaviors) > 1 and name in self._behaviors:
            return self._factories[self._behaviors.index(name) % 2](name, spec)
        self._mixed.append(_Alternating([make(name, spec) for make in self._factories], spec))
        return self._mixed[-1]

    def check(self) -> None:
        """After it has played."""
        if self._mixed and not any(player.had_teammates for player in self._mixed):
            raise PipelineError("teammates: every agent of this game plays alone. Leave it out.")


class _Alternating(Stateful):
    """The members of a group go to each of two players in turn, as they begin."""

    def __init__(self, players: list[Player], spec: BehaviorSpec) -> None:
        self._players, self._spec, self.had_teammates = players, spec, False
        self._turns: Counter[int] = Counter()  # by group
        self._player_of = np.zeros(0, np.int64)  # by slot

    def act(self, step: Step, age: Array) -> Actions:
        self._player_of = grown(self._player_of, required_length(step.slot))
        groups = step.group[age == 0].tolist()
        for slot, group in zip(step.slot[age == 0].tolist(), groups, strict=True):
            self._player_of[slot] = self._turns[group] % 2
            self._turns[group] += 1
        self.had_teammates |= len(np.unique(step.group)) < len(step)
        numbers, players = self._player_of[step.slot], self._players
        return act_by_player(lambda n, *seen: players[n].act(*seen), numbers, step, age, self._spec)
