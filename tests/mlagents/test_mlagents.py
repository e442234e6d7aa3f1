"""The front end that stands in for `mlagents-learn`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import PLAYER, QUIET, ROOT, build, command_of, composed, settings, stage, start, values
from pipeline import load_policy
from pipeline.algos.sac import SACSettings
from pipeline.cli.learn import run
from pipeline.errors import PipelineError
from pipeline.runs.folder import saved_config
from pipeline.system.files import read_json

FILE = """\
behaviors:
  Reach:  # größer
    trainer_type: ppo
    hyperparameters:
      batch_size: 64
      buffer_size: 256
      learning_rate: 0.0003
    max_steps: 500000
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")


@pytest.fixture
def dry(capsys):
    def resolved(text, *arguments, name="config.yaml"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        capsys.readouterr()
        run([name, "--dry-run", *map(str, arguments)])
        return yaml.safe_load(capsys.readouterr().out)

    return resolved


def test_an_algorithm_that_ml_agents_lacks_gets_our_defaults(dry):
    own = "hyperparameters: {n_step: 5}, network_settings: {num_layers: 3}"
    found = dry(f"behaviors: {{Rescue: {{trainer_type: masac, max_steps: 7, {own}}}}}")
    line = "algo=masac algo.n_step=5 algo.network.num_layers=3 algo.max_steps=7 algo.summary_freq=50000"
    assert found["behaviors"]["Rescue"] == settings(line).algo.plain()


def test_sac_in_a_trainer_file_or_a_released_run_has_the_papers_settings(dry):
    found = dry("behaviors: {Reach: {trainer_type: sac}}")["behaviors"]["Reach"]
    stored = saved_config(ROOT / "tests/format_1/sac")["algo"]
    for block in (found, stored):
        sac = SACSettings.parse(block)
        assert (sac.policy_delay, sac.target_entropy, sac.scale_rewards) == (1, -1, False)


def test_auto_chooses_once_the_game_is_seen_and_a_resume_keeps_its_choice(said):
    text = "behaviors:\n  Reach:\n    trainer_type: auto\n    max_steps: 500000"
    learn(text=text)
    assert "algo=sac" in said.text
    learn("--resume", steps=900, text=text)
    assert said.text.count("In place of algo=auto") == 1


def test_what_ml_agents_takes_is_taken(dry, said):
    text = (
        FILE.replace("0.0003", "0").replace("size: 64", "size: 512")
        + "    self_play: {swap_steps: 0}\n"
    )
    text += "env_settings: {env_args: [--fast, true]}\nengine_settings: {time_scale: 0}"
    editor, game = dry(text, "--torch-device=mps"), dry(text, "--env=Game")
    assert (editor["env"]["args"], game["env"]["args"]) == ([], ["--fast", "True"])
    assert (editor["device"], editor["behaviors"]["Reach"]["buffer_size"]) == ("cpu", 512)
    for warning in ("env_args has no effect", "mps device is not", "above buffer_size"):
        assert warning in said.text
    learn(text=text)
    assert set(values(Path("results/ppo"), "Policy/Learning Rate")) == {0}


def test_defaults_are_ml_agents(dry):
    algo = dry("behaviors: {Reach: }")["behaviors"]["Reach"]
    assert algo.items() >= {
        "batch_size": 1024, "buffer_size": 10240, "learning_rate": 3e-4, "num_epoch": 3,
        "epsilon_schedule": "linear", "time_horizon": 64, "max_steps": 500_000,
        "max_grad_norm": None, "normalize_values": False,
    }.items()  # fmt: skip
    assert (algo["network"]["hidden_units"], algo["network"]["normalize"]) == (128, False)
    assert (
        dry("behaviors: {A: {trainer_type: poca}}")["behaviors"]["A"]["critic"] == "counterfactual"
    )


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("0.0003", "3e-4").replace("500000", "5e5").replace("256", "2.56e+2"),
        FILE.replace("500000", "500_000") + "\n\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, dry):
    assert dry(saved) == dry(FILE)


@pytest.mark.parametrize("name", ["No", "007", "1.10", "null", "2024-01-31"])
def test_names_and_numbers_are_read_as_typed(name, dry):
    found = dry(FILE.replace("Reach", name).replace("500000", "0500000"))["behaviors"]
    assert list(found) == [name] and found[name]["max_steps"] == 500_000


def test_default_settings_are_inherited_as_in_ml_agents(dry):
    behaviors = dry("""
default_settings: {hyperparameters: {batch_size: 32, beta: 0.1}}
behaviors:
  A: {hyperparameters: {learning_rate_schedule: constant}, reward_signals: {rnd: {encoding_size: 7}}}
  B: {trainer_type: sac}
""")["behaviors"]
    assert (behaviors["A"]["beta"], behaviors["A"]["beta_schedule"]) == (0.1, "linear")
    assert list(behaviors["A"]["reward_signals"]) == ["extrinsic", "rnd"]
    assert behaviors["A"]["reward_signals"]["rnd"]["network"]["hidden_units"] == 7
    assert (behaviors["B"]["batch_size"], behaviors["B"]["buffer_size"]) == (32, 50_000)
    alone = dry("behaviors: {A: {reward_signals: {rnd: {}}}}")["behaviors"]["A"]
    assert list(alone["reward_signals"]) == ["rnd"]


def test_merges_can_chain_and_a_block_can_be_repeated(dry):
    behaviors = dry("""
behaviors:
  A:
    network_settings: &narrow {hidden_units: 8, num_layers: 1}
    network_settings: {num_layers: 1, hidden_units: 8}
    reward_signals: {rnd: {network_settings: &broad {<<: *narrow, hidden_units: 32}}}
    max_steps: 1e3
    max_steps: 1000
  B:
    network_settings: {<<: *broad, num_layers: 4}
""")["behaviors"]
    sizes = [(b["network"]["hidden_units"], b["network"]["num_layers"]) for b in behaviors.values()]
    assert sizes == [(8, 1), (32, 4)]


@pytest.mark.slow
def test_a_dry_run_prints_nothing_but_yaml_in_utf_8():
    Path("a.yaml").write_text("behaviors: {Läufer走: {trainer_type: sac, framework: x}}", "utf-8")
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}  # As a redirect is on Windows.
    process = start(
        "a.yaml", "--dry-run", module="pipeline.learn", env=variables, stderr=PIPE, errors="replace"
    )
    output, notes = process.communicate()
    assert "Läufer走:" in output and next(iter(yaml.safe_load(output))) == "seed"
    assert "framework" in notes and "time_horizon does not apply" in notes


def test_flags_beat_the_file(dry):
    text = FILE + "env_settings: {num_envs: 2, seed: 4}\nengine_settings: {time_scale: 5}"
    found = dry(
        text, "--num-envs=3", "--env", "G", "--deterministic", "--env-args", "-a", "--seed", 9
    )
    assert (found["seed"], found["env"]["num_envs"], found["env"]["engine"]["time_scale"]) == (
        4,
        3,
        5,
    )
    assert found["env"]["args"] == ["-a", "--seed", "9"]
    assert found["behaviors"]["Reach"]["network"]["deterministic"]


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        (
            "    network_settings: {hiden_units: 3}",
            "network_settings.hiden_units: .*Did you mean 'hidden_units'",
        ),
        ("    self_play: {windows: 3}", "self_play.windows"),
        ("    framework: pytorch", "framework"),
        (
            "    reward_signals: {curiosity: {network_settings: {memory: {}}}}",
            "memory has no effect",
        ),
    ],
)
def test_what_ml_agents_silently_ignores_gives_a_warning(more, warning, dry, said):
    dry(FILE + more)
    assert re.search(warning, said.text)


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


MERGE_BOMB = "a: &a {x: 1}\n" + "".join(
    f"{new}: &{new} {{<<: [{','.join([f'*{old}'] * 9)}]}}\n"
    for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)
UNREADABLE = [
    (FILE.encode("cp1252"), "not UTF-8"),
    ("", "holds no settings"),
    ("# Nothing yet.\n", "holds no settings"),
    (FILE.replace("    max", "\tmax"), "line 8: .*spaces, not tabs"),
    (FILE + "    max_steps: 7", "line 9: 'max_steps' is given twice"),
    ("a: {b: [1]}\na: {b: [2]}", "line 2: 'a' is given twice"),
    pytest.param(BOMB, "more than 100,000 values", id="aliases"),
    pytest.param(MERGE_BOMB, "more than 100,000 values", id="merges"),
    pytest.param("a: " + "[" * 500 + "]" * 500, "nested more than 20", id="deep"),
    pytest.param("#" * 2**21, "over 1 MB", id="large"),
    ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
]


@pytest.mark.parametrize(("text", "message"), UNREADABLE)
def test_a_file_of_hydras_has_the_same_limits_and_messages(text, message):
    Path("mine/curriculum").mkdir(parents=True)
    Path("mine/curriculum/a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(PipelineError, match=f"a.yaml: .*{message}"):
        composed("curriculum=a", config_dir="mine")


@pytest.mark.parametrize(
    ("above", "encoding"), [("", "utf-8-sig"), ("", "utf-16"), ("# Mine.\n\n---\n", "utf-8")]
)
def test_a_file_of_hydras_keeps_its_header_however_it_was_saved(above, encoding):
    Path("mine/preset").mkdir(parents=True)
    Path("mine/preset/a.yaml").write_text(above + "# @package _global_\r\nseed: 7\r\n", encoding)
    assert composed("preset=a", config_dir="mine")["seed"] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            FILE.replace("batch_size", "batchsize"),
            "behaviors.Reach.hyperparameters.batchsize: .*'batch_size'",
        ),
        (
            FILE.replace("0.0003", "0,0003"),
            "behaviors.Reach.hyperparameters.learning_rate: should be a valid number",
        ),
        (
            "behaviors: {Reach: {hyperparameters: {learning_rate: 0,001}}}",
            "line 1: the comma in 0,001 ends the number",
        ),
        (FILE.replace("ppo", "dqn"), "trainer_type: 'dqn' is not supported"),
        (FILE.replace("behaviors", "behaviours"), "behaviours: .*Did you mean 'behaviors'"),
        (FILE + "    network_settings: 3", "network_settings: should be a block"),
        (FILE + "    network_settings: {num_layers: -1}", "Reach.network_settings.num_layers"),
        (FILE + "    reward_signals: {gail: {}}", "gail.demo_path: this setting is required"),
        (FILE + "env_settings: {num_envs: 2}", "env_settings.num_envs: the Editor is one"),
        (
            FILE + "environment_parameters: {g: {sampler_type: even}}",
            "environment_parameters.g.sampler_type",
        ),
        (
            FILE + "environment_parameters: {g: {curriculum: [{name: a, value: x}]}}",
            "g.curriculum.0.value",
        ),
        ("default: {trainer: online_bc}", "online_bc is not supported"),
        *UNREADABLE,
    ],
)
def test_a_bad_file_is_explained_in_its_own_words(text, message, dry):
    with pytest.raises(PipelineError, match=message):
        dry(text)


def test_older_files_are_converted(dry, said):
    lessons = {
        "measure": "progress",
        "thresholds": [0.1],
        "parameters": {"wall": [1, 2], "mass": [1, 2]},
    }
    Path("Old.json").write_text(json.dumps(lessons, indent="\t"))
    Path("sampler.yaml").write_text(
        "resampling-interval: 5\nmass: {sampler-type: uniform, max_value: 3}"
    )
    text = """
default: {trainer: ppo, gamma: 0.9, hidden_units: 8, tau: 0.5, use_recurrent: false, memory_size: 16}
Old: {use_recurrent: true, use_curiosity: true, curiosity_strength: 0.3, pretraining: {demo_path: a.demo}}
Soft: {trainer: sac, train_interval: 4, num_update: 2}
"""
    found = dry(text, "--curriculum=Old.json", "--sampler=sampler.yaml")
    old, soft = found["behaviors"].values()
    assert old["network"]["memory"]["memory_size"] == 16 and soft["network"]["memory"] is None
    assert [(s["gamma"], s["strength"]) for s in old["reward_signals"].values()] == [
        (0.9, 1),
        (0.9, 0.3),
    ]
    assert (old["behavioral_cloning"]["demo_path"], soft["steps_per_update"], soft["tau"]) == (
        "a.demo",
        2,
        0.5,
    )
    assert found["curriculum"]["parameters"]["mass"]["max_value"] == 3
    first, last = found["curriculum"]["lessons"]["wall"]
    assert first["completion_criteria"].items() >= {"behavior": "Old", "threshold": 0.1}.items()
    assert last["parameters"]["wall"]["value"] == 2
    assert said.text.count("Mapped") == 3


def test_every_real_file_passes_a_dry_run(shared_data, capsys):
    files = [
        p for p in (shared_data / "mlagents-configs").glob("*/*") if p.suffix in (".yaml", ".json")
    ]
    beside = shared_data / "mlagents-configs" / "legacy" / "trainer_config.yaml"
    for path in files:
        run([*[str(beside)] * (path.parent.name == "legacy"), str(path), "--dry-run"])
        assert "learning_rate: " in capsys.readouterr().out
    assert len(files) > 25


def test_an_override_beats_each_behaviours_own_value(dry):
    text = FILE + "  Other: {trainer_type: auto, max_steps: 7, hyperparameters: {learning_rate: 1}}"
    found = dry(text, "max_steps=9", "algo.learning_rate=0.5", "rollout=lockstep")["behaviors"]
    assert [(each["max_steps"], each["learning_rate"]) for each in found.values()] == [(9, 0.5)] * 2
    assert found["Other"]["overlap"] is False


def test_to_hydra_keeps_the_overrides():
    Path("config.yaml").write_text(FILE, "utf-8")
    run(["config.yaml", "evaluation.target=5", "max_ticks=7", "--experiment=e", "--to-hydra=conf"])
    through = command_of("preset=mlagents_config", "conf").settings
    assert (through.evaluation.target, through.max_ticks, through.experiment) == (5, 7, "e")


@pytest.mark.parametrize("more", ["", "  Other: {trainer_type: sac}\n"])
def test_to_hydra_gives_the_same_settings(more, dry):
    example = (PLAYER.parent / "configs" / "reach-curriculum.yaml").read_text()
    text = FILE + more + example[example.index("environment_parameters") :]
    direct = dry(text)
    run(["config.yaml", "--to-hydra", "conf"])
    through = command_of("preset=mlagents_config", "conf").settings
    assert (
        through.plain()["env"] == direct["env"]
        and through.plain()["curriculum"] == direct["curriculum"]
    )
    for name, algo in direct["behaviors"].items():
        found = through.algo_for(name).plain()
        assert (
            found | {"max_steps": found["max_steps"] or through.max_steps, "summary_freq": 50_000}
            == algo
        )
    with pytest.raises(PipelineError, match="exists"):
        run(["config.yaml", "--to-hydra", "conf"])


def learn(*arguments, steps=600, text=FILE):
    Path("config.yaml").write_text(
        text.replace(
            "500000",
            f"{steps}\n    summary_freq: 200\n    checkpoint_interval: 200\n    keep_checkpoints: 2",
        ),
        encoding="utf-8",
    )
    run(["config.yaml", f"--env={build()}", "--offline", *arguments])


@pytest.mark.slow
def test_the_installed_script_finds_a_class_in_the_working_folder():
    Path("own.py").write_text(
        "import uuid\nclass Log:\n channel_id = uuid.uuid4()\n"
        " def __init__(self, worker): open('made', 'w').close()\n"
        " def receive(self, payload): ...\n def outgoing(self): return []"
    )
    Path("config.yaml").write_text(FILE.replace("500000", "50"), encoding="utf-8")
    script = [sys.executable, "-P", "-c", "from pipeline.learn import main; main()"]
    flags = [f"--env={build()}", "--offline", "--side-channels", "own.Log"]
    subprocess.run([*script, "config.yaml", *flags], check=True)
    assert Path("made").exists()


@pytest.mark.slow
def test_results_resume_force_and_initialize_from(said):
    learn("--run-id=x")
    folder = Path("results/x")
    status = read_json(folder / "run_logs" / "training_status.json")["Reach"]
    assert sorted(p.name for p in folder.glob("Reach/*.onnx")) == [
        "Reach-400.onnx",
        "Reach-608.onnx",
    ]
    assert [each["steps"] for each in status["checkpoints"]] == [400, 608]
    assert (folder / "Reach.onnx").exists() and (folder / "run_logs" / "timers.json").exists()
    run([str(folder / "configuration.yaml"), "--dry-run"])

    with pytest.raises(PipelineError, match="Add --resume"):
        learn("--run-id=x")
    learn("--run-id=x", "--resume", steps=1000)
    events = EventAccumulator(str(folder / "Reach")).Reload()
    assert [event.step for event in events.Scalars("Policy/Entropy")] == [400, 600, 800]
    assert stage("resume=results/x max_steps=1200 algo.learning_rate=1e-5")["steps"] == 1200
    learn("--run-id=lr=3e-4", "--initialize-from=x", steps=100)
    learn("--run-id=" + "走" * 90, "--initialize-from=lr=3e-4", steps=100)
    learn("--run-id=x", "--force", "--initialize-from=x", steps=100)
    assert said.text.count("fresh: the optimiser") == 3
    (earlier,) = Path("results").glob("x.replaced-*")
    assert [read_json(each / "summary.json")["steps"] for each in (earlier, folder)] == [1200, 112]


def test_initialize_from_takes_a_checkpoint_of_a_run():
    learn("--run-id=a", "evaluation.final_episodes=4")
    still = FILE.replace("0.0003", "0")
    for which in ("best", "400"):
        learn(f"--run-id={which}", f"--initialize-from=a@{which}", steps=16, text=still)
        assert saved_config(Path("results", which))["init_from"].endswith(f"a@{which}")
    ours, theirs = (load_policy(f"results/{each}") for each in ("400", "a@400"))
    seen = np.random.default_rng(0).normal(size=(5, 8))
    assert np.array_equal(ours.act(seen).continuous, theirs.act(seen).continuous)


@posix_only
def test_a_build_that_fails_to_start_under_auto_is_the_error_that_is_shown():
    Path("Broken").write_text("#!/bin/sh\necho 'no display' >&2\nexit 3\n")
    Path("Broken").chmod(0o755)
    with pytest.raises(PipelineError, match="exited with code 3"):
        stage(f"{QUIET} algo=auto env=unity env.path=Broken")


def test_a_misspelt_behaviour_gives_the_names_found():
    with pytest.raises(
        PipelineError, match="has the behaviour 'Reach', but the settings name only 'Raech'"
    ):
        learn(text=FILE.replace("Reach", "Raech"))


def test_what_cannot_be_resumed_is_refused_by_name():
    Path("results/old/Reach").mkdir(parents=True)
    Path("results/old/Reach/checkpoint.pt").touch()
    for arguments, message in [
        (["--run-id=old", "--resume"], "checkpoint.pt is damaged, or is not"),
        (["--initialize-from=old"], "checkpoint.pt is damaged, or is not"),
        (["--run-id=new", "--resume"], "there is no run in"),
        (["--run-id=../out"], "cannot name a folder"),
        (["--env=Nothing"], "no Unity build at 'Nothing'"),
    ]:
        with pytest.raises(PipelineError, match=message):
            learn(*arguments)


@posix_only
@pytest.mark.slow
def test_inference_plays_until_interrupted_and_changes_nothing():
    learn(steps=100)
    before = {path: path.stat().st_mtime_ns for path in Path("results").rglob("*")}
    process = start("config.yaml", "--env=Game", "--resume", "--inference", module="pipeline.learn")
    try:
        assert any("Reach plays the checkpoint at step 112 of" in line for line in process.stdout)
        assert any(line.startswith("Reach: reward") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
        assert process.returncode == 0
    finally:
        process.kill()
    assert before == {path: path.stat().st_mtime_ns for path in Path("results").rglob("*")}


@pytest.mark.parametrize("line", ["num_update: 0", "train_interval:", "train_interval: often"])
def test_an_older_file_with_an_impossible_rate_of_updates_is_refused(dry, line):
    with pytest.raises(PipelineError, match=f"default.{line.partition(':')[0]}: should be a num"):
        dry(f"default:\n  trainer: sac\n  {line}\n")


@pytest.mark.parametrize("key", ["resume", "repeat", "fork"])
def test_settings_alone_that_name_a_run_go_to_the_main_command(key, monkeypatch):
    commands = []
    monkeypatch.setattr("pipeline.cli.main.run", commands.append)
    monkeypatch.setattr("pipeline.cli.learn._train", lambda _: pytest.fail("It made a new run."))
    run([f"{key}=results/first", "seed=1"])
    assert commands == [[f"{key}=results/first", "seed=1"]]
