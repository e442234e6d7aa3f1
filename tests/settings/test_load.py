"""Composing a new run's settings: users' own groups, what is typed, and what would be ignored."""

import ast
import importlib
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import pipeline
from helpers import QUIET, ROOT, SMALL, command_of, composed, config_of, settings, toy, train
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.settings.base import Settings
from pipeline.settings.components import BUILT_IN, locate_target
from pipeline.settings.migrate import RENAMED, migrate

GLOBAL = "# @package _global_\n"


def write(name, text):
    (path := Path("conf", f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_users_own_groups_compose_as_in_any_hydra_program():
    write("ablation/low", GLOBAL + "algo: {beta: 0.25}")
    write("experiment/base", GLOBAL + "defaults: [override /algo: sac]\nmax_steps: 77")
    write("size/big", "units: 24")
    chosen = settings("+ablation=low", "conf")
    assert (chosen.algo.name, chosen.algo.beta) == ("coma", 0.25)
    chosen = settings("+experiment=base experiment=mine", "conf")
    assert (chosen.algo.name, chosen.max_steps, chosen.experiment) == ("sac", 77, "mine")
    assert settings("+ablation=low algo.beta=0.5", "conf").algo.beta == 0.5
    chosen = settings("+size=big algo.network.hidden_units=${size.units}", "conf")
    assert chosen.algo.network.hidden_units == 24
    with pytest.raises(PipelineError, match="ablation: there is no 'lwo'. Did you mean 'low'"):
        settings("+ablation=lwo", "conf")


@pytest.mark.parametrize(
    ("group", "choices"), [("ablation", "low,high"), ("experiment", "glob(*)")]
)
def test_they_sweep_and_can_be_chosen_on_a_resume(group, choices):
    for name, beta in [("low", 0.25), ("high", 0.75)]:
        write(
            f"{group}/{name}", GLOBAL + f"defaults: [override /algo: ppo]\nalgo: {{beta: {beta}}}"
        )
    line = f"{QUIET} {SMALL} {toy('Echo')} max_steps=16 evaluation.final_episodes=0"
    run(["-m", "--config-dir=conf", *line.split(), f"+{group}={choices}", "experiment=mine"])
    jobs = {config_of(job)["algo"]["beta"]: job for job in Path().glob("outputs/*/[01]")}
    assert jobs.keys() == {0.25, 0.75}
    resumed = command_of(f"resume={jobs[0.25]} +{group}=high", "conf").settings
    assert (resumed.algo.beta, resumed.algo.batch_size) == (0.75, 64)
    run([f"resume={jobs[0.25].parent}", "seed=1"])
    grown = [config_of(job) for job in Path().glob("outputs/*/[23]")]
    found = {(job["algo"]["name"], job["algo"]["beta"], job["experiment"]) for job in grown}
    assert found == {("ppo", 0.25, "mine"), ("ppo", 0.75, "mine")}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "env=gym env.id=FrozenLake-v1 env.kwargs.slip=0.9 curriculum.lessons.l=[{name:a,parameters:{slip:0.1}}]",
            "env.kwargs.slip: 'slip' is set in two places.*curriculum.lessons.l.0",
        ),
        (
            "env=gym env.id=FrozenLake-v1 env.kwargs.slip=0.9 curriculum.parameters.slip=0.1",
            "'slip' is set in two places",
        ),
        ("env.difficulty.size.easy=4", "env.difficulty.size.easy: only curriculum=auto reads this"),
        ("algo=masac rollout=overlap max_lag=2", "max_lag: only on-policy learners read this"),
        ("preset=warehouse max_steps=9", "max_steps: the budget is max_ticks"),
        ("episodes=9", "episodes: only these stages read this: evaluate"),
        ("ray.collectors=2", "ray.collectors: only rollout=ray reads these"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(line, message):
    with pytest.raises(PipelineError, match=message):
        settings(line)


def test_an_argument_that_the_last_lesson_refers_to_is_not():
    assert settings("env.kwargs.size=9").curriculum.hardest("size")[1] == 9


def test_mlflows_own_variable_names_the_experiment(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
    assert (settings().experiment, settings("experiment=mine").experiment) == ("theirs", "mine")


@pytest.mark.parametrize(
    ("typed", "paths"),
    [
        ("[a,b]", ("a", "b")),
        ("[a, b]", ("a", "b")),
        ("['a,b',c]", ("a,b", "c")),
        (r"[C:\runs\a,D:\b c]", (r"C:\runs\a", r"D:\b c")),
    ],
)
def test_a_comma_means_the_same_whichever_files_exist(typed, paths):
    for made in ("nothing", "a,b", "a, b", "a", "b"):
        Path(made).mkdir()
        assert command_of(["stage=tournament", f"players={typed}"]).stage.players == paths
        assert command_of(["init_from=a, b"]).settings.init_from == "a, b"
        with pytest.raises(PipelineError, match="has several values. Add -m .* in quotes"):
            command_of(["init_from=a,b"])


def test_interpolations_that_multiply_are_refused_by_their_limit():
    levels = [f'  a{n + 1}: "{f"${{.a{n}}}" * 9}"' for n in range(9)]
    write("curriculum/deep", "\n".join(["parameters:", "  a0: xxxxxxxxxx", *levels]))
    with pytest.raises(PipelineError, match="more than 5,000 interpolations or 1 MB"):
        settings("curriculum=deep", "conf")


def test_so_is_long_text_that_is_aliased_many_times():
    write("curriculum/long", f"parameters:\n  long: &a {'x' * 200_000}\n  many: [{'*a,' * 50_000}]")
    with pytest.raises(PipelineError, match="long.yaml: with its aliases .* more than 2 MB"):
        settings("curriculum=long", "conf")


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_no_default_lives_outside_conf():
    for module in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
        if module.name not in ("pipeline.__main__", "pipeline.training.cluster"):
            importlib.import_module(module.name)
    ours = [kind for kind in subclasses(Settings) if kind.__module__.startswith("pipeline.")]
    with_defaults = [
        f"{kind.__name__}.{name}"
        for kind in ours
        for name, field in kind.model_fields.items()
        if not field.is_required()
    ]
    assert len(ours) > 30 and not with_defaults


def test_a_class_has_a_name_of_its_own():
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "pipeline").rglob("*.py")]
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_stored_settings_name_no_module_and_every_old_path_still_leads_somewhere():
    stored = settings("algo.reward_signals.rnd=true").plain()
    assert "pipeline." not in str(stored) and migrate(stored) == stored
    assert all(callable(locate_target(name)) for name in (*BUILT_IN, *RENAMED.values()))
    assert settings("algo._target_=pipeline.algos.ppo.PPO") == settings()


def test_settings_are_composed_without_torch():
    code = "import sys, pipeline.settings.load, pipeline.settings.amend; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_behaviour_can_have_the_only_learner():
    found = settings("~algo algo@behaviors.CartPole=ppo env=gym env.id=CartPole-v1")
    assert found.algo is None and found.behaviors["CartPole"].name == "ppo"


@pytest.mark.parametrize("group", ["preset", "curriculum", "launcher", "search"])
def test_null_chooses_none_of_a_groups_files(group):
    assert settings(f"{group}=null") == settings(f"~{group}")


def test_a_choice_after_null_wins_and_a_resume_never_ignores_null():
    assert composed("preset=null", "preset=cartpole") == composed("preset=cartpole")
    assert composed("preset=cartpole", "preset=null")["algo"]["name"] == "coma"
    folder = train(f"{SMALL} max_steps=100").folder
    assert not command_of(f"resume={folder} curriculum=null").settings.curriculum.lessons
    for word in ("algo=null", "~curriculum"):
        with pytest.raises(PipelineError, match="a run that exists cannot go without this"):
            command_of(f"resume={folder} {word}")


def test_a_search_takes_a_null_preset():
    search = (
        "search=optuna preset=null hydra.sweeper.n_trials=1 confirmations=1 algo.beta=interval(0,1)"
    )
    run(f"-m {QUIET} {SMALL} {toy('Echo')} max_steps=100 {search}".split())
    assert list(Path("outputs").glob("*/0/summary.json"))
