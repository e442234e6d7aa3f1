"""From a resolved trainer file to a run's settings: a new run's, or those of one that resumes."""

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.mlagents.keys import Keys
from pipeline.mlagents.resolving import trainers_in
from pipeline.settings.amend import amend
from pipeline.settings.base import Count, Settings
from pipeline.settings.changes import Change
from pipeline.settings.defaults import conf_file
from pipeline.settings.groups import Groups
from pipeline.settings.load import defaults_of, load
from pipeline.settings.nested import Block, Place, put, value_at
from pipeline.settings.overrides import Override
from pipeline.training.auto import AutoSettings
from pipeline.training.settings import RunSettings

log = logging.getLogger(__name__)


class _Intervals(Settings):
    """Each behaviour has these in ML-Agents. Here one checkpoint holds them all."""

    max_steps: Count
    summary_freq: Count
    checkpoint_interval: Count
    keep_checkpoints: int
    even_checkpoints: bool
    threaded: bool

    @property
    def interval(self) -> int:
        even = self.even_checkpoints and self.keep_checkpoints > 0
        return max(self.max_steps // self.keep_checkpoints, 1) if even else self.checkpoint_interval


class Checkpointing(Settings):
    """ML-Agents' `checkpoint_settings`."""

    run_id: str
    results_dir: Path
    resume: bool
    force: bool
    inference: bool
    initialize_from: str | None
    load_model: bool
    train_model: bool


def convert(resolved: Block, more: Sequence[Change], stored: Block | None = None) -> RunSettings:
    """Our defaults, or the `stored` settings of a run that resumes, under the file and `more`.

    What the file has no key for stays as it is.
    """
    resolved = _as_we_take_it(resolved)
    keys, base = Keys(resolved), stored or unity_defaults()
    given: Block = {"algo": None, "behaviors": {}, "curriculum": {"parameters": {}, "lessons": {}}}
    changes = []
    try:
        for place, learner in _learners(resolved, keys, stored):
            put(given, place, learner)
        for place, value in keys.values.items():
            if place[0] == "curriculum":
                put(given, place, value)
            elif place[0] not in given:
                changes.append(Change(place, value, "replace"))
        lessons = given["curriculum"]["lessons"]
        changes += [
            Change(("algo",), given["algo"], "replace"),
            Change(("behaviors",), given["behaviors"], "replace"),
            Change(("curriculum", "parameters"), given["curriculum"]["parameters"], "replace"),
            Change(
                ("curriculum", "lessons"), {k: [*v.values()] for k, v in lessons.items()}, "replace"
            ),
            *_of_the_whole_run(resolved, resuming=stored is not None),
        ]
        return amend(RunSettings, base, [*changes, *more])
    except PipelineError as error:
        raise PipelineError(keys.in_their_words(str(error))) from None


def unity_defaults() -> Block:
    """The settings of `python -m pipeline env=unity`."""
    values = load(Groups(), [Override("env", "unity")])
    return {key: value for key, value in values.items() if key in RunSettings.model_fields}


def _learners(resolved: Block, keys: Keys, stored: Block | None) -> Iterator[tuple[Place, Block]]:
    """The block of each behaviour, and `algo` for any default settings."""
    trainers: dict[Place, Block] = {("behaviors", n): b for n, b in resolved["behaviors"].items()}
    if resolved["default_settings"]:
        trainers["algo",] = resolved["default_settings"]
    for place, trainer in trainers.items():
        kind = trainer["trainer_type"]
        block = defaults_of("algo", kind) | conf_file("mlagents")["matching"].get(kind, {})
        earlier = value_at(stored, place)
        if earlier and earlier["name"] == block["name"]:
            block = earlier
        block = copy.deepcopy(block) | {"reward_signals": {}}
        for at, value in keys.values.items():
            if at[: len(place)] == place:
                put(block, at[len(place) :], value)
        if stored and kind == "auto":  # It has chosen, and teammates share the choice.
            choice = earlier or stored["algo"] or next(iter(stored["behaviors"].values()))
            block = AutoSettings.parse(block, ".".join(place)).over(choice)
        if earlier:  # As in ML-Agents, only a run's start reads it.
            block["init_from"] = earlier["init_from"]
        yield place, block


def _of_the_whole_run(resolved: Block, resuming: bool) -> Iterator[Change]:
    trainers = trainers_in(resolved)
    intervals = [
        _Intervals.parse({name: block[name] for name in _Intervals.model_fields}, key)
        for key, block in trainers.items()
    ]
    kept = [each.keep_checkpoints for each in intervals]
    values = {
        "max_steps": max(each.max_steps for each in intervals),
        "summary_freq": min(each.summary_freq for each in intervals),
        "checkpoint_interval": min(each.interval for each in intervals),
        "keep_checkpoints": max(kept) if min(kept) > 0 else 0,
        "rollout": "overlap" if any(each.threaded for each in intervals) else "lockstep",
    }
    may_have_chosen = any(each["hyperparameters"].get("overlap") for each in trainers.values())
    if resuming and may_have_chosen and values["rollout"] == "lockstep":
        del values["rollout"]  # `auto` decided it.
    return (Change((key,), value, "replace") for key, value in values.items())


def _as_we_take_it(resolved: Block) -> Block:
    """A copy without the values that ML-Agents reads in ways of its own."""
    resolved = copy.deepcopy(resolved)
    env, torch_settings = resolved["env_settings"], resolved["torch_settings"]
    if env["seed"] == -1:  # The caller draws one, or the run has one.
        del env["seed"]
    if env["env_path"] is None and env["env_args"]:
        log.warning("env_args has no effect in the Editor, as in ML-Agents.")
    if env["env_path"] is None or not env["env_args"]:
        env["env_args"] = []
    if isinstance(env["env_args"], list):
        env["env_args"] = [
            str(word) if isinstance(word, bool) else word for word in env["env_args"]
        ]
    if env["env_path"] is None and env["base_port"] == 5005:  # ML-Agents' default, for builds.
        env["base_port"] = None
    if torch_settings["device"] == "mps":
        log.warning("Apple's mps device is not supported, so the run uses the CPU.")
        torch_settings["device"] = "cpu"
    torch_settings["device"] = torch_settings["device"] or "auto"

    trainers = trainers_in(resolved).values()
    for kind in {trainer["trainer_type"] for trainer in trainers if trainer["time_horizon"]}:
        if "time_horizon" not in defaults_of("algo", kind):
            log.info("time_horizon does not apply to %s, which has its own bootstrapping.", kind)
    for trainer in trainers:
        _adapt_trainer(trainer)
    return resolved


def _adapt_trainer(trainer: Block) -> None:
    if "time_horizon" not in defaults_of("algo", trainer["trainer_type"]):
        del trainer["time_horizon"]
    numbers = trainer["hyperparameters"]
    sizes = numbers["batch_size"], numbers.get("buffer_size")
    if all(isinstance(size, int | float) for size in sizes) and sizes[0] > sizes[1] > 0:
        log.warning("batch_size (%d) is above buffer_size (%d), which is raised to it.", *sizes)
        numbers["buffer_size"] = sizes[0]
    signals = list(trainer["reward_signals"].values())
    for holder in (trainer, *signals):
        if holder["network_settings"]["num_layers"] == 0:  # It always builds one.
            holder["network_settings"]["num_layers"] = 1
    for block in filter(None, (*signals, trainer["behavioral_cloning"])):
        for key in [key for key, value in block.items() if value is None]:
            del block[key]  # Ours applies.
