"""`algo=auto`: measuring the game, and putting a chosen learner in its own place."""

import logging
from collections.abc import Collection
from typing import Any, Literal, NoReturn

from pydantic import ConfigDict

from pipeline.algos.masac import MASACSettings
from pipeline.algos.ppo import PPOSettings
from pipeline.algos.sac import SACSettings
from pipeline.algos.settings import AlgoSettings
from pipeline.envs.protocol import Environment
from pipeline.errors import PipelineError
from pipeline.runs.sources import SourceReader
from pipeline.settings.amend import amend
from pipeline.settings.base import invalid
from pipeline.settings.changes import Change
from pipeline.settings.load import defaults_of
from pipeline.settings.nested import Block, flattened, merged, value_at
from pipeline.training import auto_rule, machine
from pipeline.training.auto_rule import Family, Wishes
from pipeline.training.probe import probe, update_seconds
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)
_WORTH_OVERLAP = 2e-4  # seconds a decision
_LEARNERS: dict[str, type[AlgoSettings]] = {
    "ppo": PPOSettings,
    "sac": SACSettings,
    "masac": MASACSettings,
}
_OWN = {"target", "name", "optimize", "overlap", "choose_copies", "detect_memory"}
#: Where these are null they are chosen. Any other null means what it always does.
_CHOSEN = (
    *("learning_rate", "learning_rate_schedule", "max_grad_norm", "batch_size"),
    *("hidden_units", "gamma", "memory"),
)


class AutoSettings(AlgoSettings):
    """It takes any key of a learner that it can become, and checks its values as that one does."""

    model_config = ConfigDict(extra="allow")

    learning_rate: Any
    learning_rate_schedule: Any
    batch_size: Any
    network: Any
    reward_signals: Any
    behavioral_cloning: Any
    self_play: Any
    optimize: Literal["time", "steps"]
    overlap: bool
    choose_copies: bool
    detect_memory: bool

    @classmethod
    def valid_keys(cls) -> list[str]:
        theirs = (key for kind in _LEARNERS.values() for key in kind.valid_keys())
        return list(dict.fromkeys([*super().valid_keys(), *theirs]))

    @property
    def takes_demos(self) -> bool:
        return self.family != "on-policy"

    @property
    def own_demos(self) -> str | None:
        return (self.model_extra or {}).get("demo_path")

    @property
    def candidates(self) -> list[str]:
        """The learners that have all the keys that were given."""
        given = set(self.model_extra or ())
        return [name for name, kind in _LEARNERS.items() if given <= set(kind.valid_keys())]

    @property
    def family(self) -> Family | None:
        """The one that the given keys leave."""
        if "ppo" not in self.candidates:
            return "replay"
        return "on-policy" if self.candidates == ["ppo"] else None

    def _check(self) -> None:
        if not self.candidates:
            keys = sorted(self.model_extra or ())
            raise invalid(keys[0], f"no one learner has all of {', '.join(keys)}. Leave some out.")
        name = self.candidates[0]
        try:
            _LEARNERS[name].parse(self.over(defaults_of("algo", name)))
        except PipelineError as error:
            raise invalid(*str(error).split(": ", 1)) from None

    def over(self, choice: Block) -> Block:
        """`choice`, with the values that the user gave."""
        given = _without_nulls(self.model_dump(exclude=_OWN))
        block = merged(choice, given)
        signals = block["reward_signals"]  # One that the user has left out stays out.
        block["reward_signals"] = {name: signals[name] for name in self.reward_signals}
        sizes = (block["batch_size"], block["buffer_size"])
        if all(isinstance(size, int | float) for size in sizes):
            if "buffer_size" not in given:
                block["buffer_size"] = max(sizes)
            elif "batch_size" not in given:
                block["batch_size"] = min(sizes)
        return block


def placeholder(settings: AutoSettings) -> NoReturn:
    """What `_target_: auto` names. Its annotation says how the block is checked."""
    raise AssertionError("`settle` puts a learner in its place before any is built.")


def is_pending(settings: RunSettings) -> bool:
    return bool(_autos(settings))


def keep_typed(values: Block, keys: Collection[str]) -> None:
    """`auto` would take a typed value that equals the default for no choice at all."""
    for block in (values["algo"], *(values["behaviors"] or {}).values()):
        if isinstance(block, dict) and block.get("name") == "auto":
            if "rollout" in keys:
                block["overlap"] = False
            if "env.num_envs" in keys:
                block["choose_copies"] = False


def _autos(settings: RunSettings) -> list[AutoSettings]:
    return [algo for algo in settings.algos if isinstance(algo, AutoSettings)]


def settle(settings: RunSettings, env: Environment, sources: SourceReader) -> RunSettings:
    """Play `env` a little, and replace each `auto` by its choice. Teammates get the same one."""
    assert settings.env is not None
    machine.configure(settings)
    autos = _autos(settings)
    steps = settings.max_ticks or max(auto.max_steps or settings.max_steps for auto in autos)
    game = probe(settings, env, steps, auto_rule.SLOW)
    steps = round(steps * game.agents) if settings.max_ticks else steps
    wishes = Wishes(
        steps,
        "steps" if any(auto.optimize == "steps" for auto in autos) else "time",
        next(filter(None, (auto.family for auto in autos)), None),
        any(settings.demos_of(auto) for auto in autos),
        any(auto.self_play is not None for auto in autos),
        any(auto.network["memory"] is not None for auto in autos),
        all(auto.detect_memory for auto in autos) and not settings.sources,
        any(value_at(auto.reward_signals, ("extrinsic", "gamma")) is None for auto in autos),
    )
    replay = SACSettings.parse(defaults_of("algo", "sac") | {"network": _network_of(autos[0])})
    update = max(update_seconds(spec, replay) for spec in env.specs.values())
    choice = auto_rule.choose(wishes, game, update)
    if choice.algo["name"] == "masac":
        _refuse_keys_of_sac_alone(autos)
    if settings.sources:  # Weights of another width would not load.
        stored = sources.read(settings.sources[0], *next(iter(env.specs.items())))
        network = next(iter(stored["policies"].values()))["network"]
        choice.algo["network"] = {"hidden_units": network["hidden_units"]}

    changes = {"rollout": _rollout(settings, game.seconds)}
    if choice.copies and _may_change_copies(settings):
        changes["env.num_envs"] = str(choice.copies)
    elif choice.copies and settings.env.name == "gym":  # There algo=sac would change the number.
        changes["env.num_envs"] = str(settings.env.num_envs)
    algo = merged(defaults_of("algo", choice.algo["name"]), choice.algo)
    kept = flattened(autos[0].over(algo))
    keys = [key for key in flattened(choice.algo) if key != "name" and key in kept]
    words = [f"algo={algo['name']}", *(f"algo.{key}={kept[key]}" for key in keys)]
    log.info(
        "In place of algo=auto, for %s steps of a game that takes %.2g ms a decision: %s\n  %s",
        *(f"{steps:,}", 1e3 * game.seconds),
        " ".join([*words, *(f"{key}={value}" for key, value in changes.items())]),
        "\n  ".join(choice.reasons),
    )
    more = [Change(tuple(key.split(".")), value) for key, value in changes.items()]
    return with_choice(settings, algo, more)


def _refuse_keys_of_sac_alone(autos: list[AutoSettings]) -> None:
    given = {key for auto in autos for key in auto.model_extra or ()}
    if keys := sorted(given - set(MASACSettings.valid_keys())):
        raise PipelineError(
            f"algo.{keys[0]}: only sac has this, and agents that share a group need masac. "
            "Leave it out, or set algo=sac."
        )


def with_choice(settings: RunSettings, choice: Block, more: Collection[Change] = ()) -> RunSettings:
    """With `choice` in place of each `auto`, under the values that the user gave."""
    learners = {("behaviors", name): algo for name, algo in settings.behaviors.items()}
    changes = [
        Change(place, algo.over(choice), "replace")
        for place, algo in [(("algo",), settings.algo), *learners.items()]
        if isinstance(algo, AutoSettings)
    ]
    return amend(RunSettings, settings.plain(), [*changes, *more])


def unmeasured(settings: RunSettings) -> RunSettings:
    """With any learner in place of `auto`, for when only the policy's shape matters."""
    autos = _autos(settings)
    if not autos:
        return settings
    name = "sac" if settings.demos_of(autos[0]) else autos[0].candidates[0]
    return with_choice(settings, defaults_of("algo", name))


def _network_of(auto: AutoSettings) -> Block:
    """For timing an update. Encoders are left out, since they name one behaviour's sensors."""
    given: Block = _without_nulls(auto.network) | {"encoders": {}}
    return merged(defaults_of("algo", "sac")["network"], given)


def _rollout(settings: RunSettings, seconds: float) -> str:
    assert settings.env is not None
    may_overlap = settings.rollout == "lockstep" and all(auto.overlap for auto in _autos(settings))
    elsewhere = settings.env.copies_are_processes or settings.env.num_workers > 0
    return (
        "overlap" if may_overlap and elsewhere and seconds >= _WORTH_OVERLAP else settings.rollout
    )


def _may_change_copies(settings: RunSettings) -> bool:
    """Only where they are all in this process, and their number was left as it is."""
    assert settings.env is not None
    env = settings.env
    is_default = env.num_envs == defaults_of("env", "gym")["num_envs"]
    is_here = not (env.copies_are_processes or env.num_workers or settings.rollout == "ray")
    return is_default and is_here and all(auto.choose_copies for auto in _autos(settings))


def _without_nulls(block: Block) -> Block:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if value is not None or key not in _CHOSEN
    }
