"""Stored settings are data: a name is checked before it is called, and a secret is never in them."""

import shutil
from pathlib import Path

import pytest
import yaml

import pipeline
from helpers import (
    QUIET,
    SMALL,
    command,
    config_of,
    contents,
    environment,
    settings,
    stage,
    toy,
    train,
    trainer,
)
from pipeline.errors import PipelineError
from pipeline.runs import trust
from pipeline.runs.folder import read_summary
from pipeline.system.secrets import hidden
from pipeline.tracking import lookup
from stores import client_of, free_port

GYM = f"algo=ppo {SMALL} max_steps=300 env=gym env.id="
TOKEN = "plum-7f3a91"


@pytest.mark.parametrize(
    "name",
    ["os.mkdir", "os:mkdir", "pipeline.system.files.os.mkdir", "pathlib.Path", "this:Poem-v0"],
)
def test_a_stored_run_cannot_call_the_standard_library(name):
    folder = train(GYM + "ordinary.Match").folder
    config = config_of(folder)
    config["env"] |= {"id": name, "kwargs": {"path": "made"}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(PipelineError, match="standard library"):
        stage(f"stage=evaluate run={folder}")
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GYM + "torch.load", "should be an environment"),
        (GYM + "pipeline.system.processes.start", "should be an environment"),
        (GYM + "torch.nn.Linear", "should be an environment"),
        ("env=pettingzoo env.id=yaml.unsafe_load", "should be an environment"),
        (GYM + "ordinary.Match env.wrappers=[torch.save]", "should be a wrapper"),
        (
            GYM
            + "ordinary.Match env.wrappers=[{_target_:ordinary.Pausing,x:{_target_:os.getcwd}}]",
            "standard library",
        ),
        ("algo._target_=torch.load", "should be a learner"),
        ("env._target_=ordinary.ONE_HOT", "should be an environment"),
        ("algo.reward_signals.extrinsic._target_=toys.Echo", "should be a reward signal"),
        (
            GYM + "ordinary.Match algo.network.encoders.observation=toys.Echo",
            "should be a torch module",
        ),
        (GYM + "ordinary.Match algo.self_play.anchors=[os:system]", "standard library"),
    ],
)
def test_a_name_must_be_of_the_kind_that_its_key_needs(line, message):
    with pytest.raises(PipelineError, match=message):
        trainer(line)


@pytest.fixture
def as_from_a_server(monkeypatch):
    """Sends the runs to a store, and leaves only that. It is then taken for a server's."""

    def leave_only_the_store(folder):
        stage("stage=sync")
        run_id = read_summary(folder)["run_id"]
        shutil.rmtree(folder)
        monkeypatch.setattr(lookup, "store_file", lambda uri: None)
        return run_id

    return leave_only_the_store


def test_a_fetched_run_that_names_code_waits_for_trust(as_from_a_server):
    line = "ordinary.Match env.wrappers=[ordinary.Pausing] algo.network.encoders.observation=my_project.encoder.Gated"
    run_id = as_from_a_server(train(GYM + line).folder)
    for _ in range(2):  # The second time, it is a folder of this machine's.
        for use in (f"stage=evaluate run={run_id}", f"resume={run_id}", f"fork={run_id}"):
            with pytest.raises(
                PipelineError, match="Gated, ordinary.Match, ordinary.Pausing. If you trust"
            ):
                stage(use)
        with pytest.raises(PipelineError, match="pipeline's: my_project.encoder.Gated. If you"):
            pipeline.load_policy(run_id)
    assert stage(f"stage=evaluate run={run_id} episodes=2 trust=true")["eval_return"] >= 0
    assert pipeline.load_policy(run_id).act([1, 0, 0]).discrete.shape == (1, 1)


def test_a_fetched_run_of_a_registered_game_needs_no_trust(as_from_a_server):
    run_id = as_from_a_server(train(GYM + "CartPole-v1").folder)
    assert stage(f"stage=evaluate run={run_id} episodes=2")["eval_return"] > 0


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("env=unity env.path=Game.exe", "Game.exe"),
        ("env=vmas env.id=mine.py", "mine.py"),
        ("env=gym env.id=mine", "mine"),
    ],
)
def test_a_program_waits_for_trust_too(line, name):
    Path("config.yaml").write_text(yaml.safe_dump(settings(line).plain()))
    trust.withhold(Path())
    trust.require(Path(), "networks")
    with pytest.raises(PipelineError, match=name):
        trust.require(Path(), "all")


def test_a_variable_that_is_no_secret_is_stored_and_one_that_is_cannot_name_a_run(monkeypatch):
    monkeypatch.setenv("SHOW", "board")
    monkeypatch.setenv("STUDY", "the second study")
    monkeypatch.setenv("API_KEY", TOKEN)
    chosen = settings(
        GYM + "ordinary.Match env.kwargs.show=${oc.env:SHOW} experiment=${oc.env:STUDY}"
    )
    assert (chosen.env.kwargs, chosen.experiment) == ({"show": "board"}, "the second study")
    with pytest.raises(PipelineError, match="run_name: .* cannot hold API_KEY"):
        settings("run_name=${oc.env:API_KEY}")
    with pytest.raises(PipelineError, match="environment variable ELSEWHERE.*Set it"):
        environment(GYM + "ordinary.Match env.kwargs.show=${secret:ELSEWHERE}")


def test_a_variable_that_may_name_the_game_cannot_change_unseen(monkeypatch):
    monkeypatch.setenv("SHOW", "floats255")
    folder = train(GYM + "ordinary.Match env.kwargs.show=${oc.env:SHOW}").folder
    monkeypatch.setenv("SHOW", "floats")
    with pytest.raises(PipelineError, match="SHOW has changed since"):
        stage(f"stage=evaluate run={folder}")


def test_a_secret_is_hidden_in_an_address_and_refused_as_a_number(monkeypatch):
    monkeypatch.setenv("GAME_TOKEN", "a1+b2/c3=")
    monkeypatch.setenv("GAME_PASSWORD", "86753091")
    settings(GYM + "ordinary.Match env.kwargs.show=${oc.env:GAME_TOKEN}").env.revealed()
    assert hidden("GET /play?t=a1%2Bb2%2Fc3%3D") == "GET /play?t=***"
    with pytest.raises(PipelineError, match="cannot hold GAME_PASSWORD"):
        settings(GYM + "ordinary.Match env.kwargs.length=${oc.decode:${oc.env:GAME_PASSWORD}}")


@pytest.mark.slow
def test_no_secret_is_shown_or_stored(monkeypatch):
    """By the command line, a file, a sweep, a resume, the game's errors, and the store's address."""
    monkeypatch.setenv("LICENCE", TOKEN)
    monkeypatch.setenv("WRONG_TOKEN", "pear-55")
    Path("conf/extra").mkdir(parents=True)
    Path("conf/extra/mine.yaml").write_text(
        "# @package _global_\nenv: {kwargs: {token: 'Bearer ${oc.env:LICENCE}'}}"
    )
    line = f"{QUIET} {GYM}awkward.Private".split()
    typed = "env.kwargs.token='Bearer ${oc.env:LICENCE}'"
    outputs = []

    def run(*arguments, code=0, **options):
        result = command(*arguments, **options)
        assert result[0] == code, result[1]
        outputs.append(result[1])

    run(*line, typed, "env.num_workers=1")
    (folder,) = Path("outputs").iterdir()
    run(f"resume={folder}", "max_steps=2000", "env.num_workers=0", "env.kwargs.breaks=true", code=1)
    assert "lost the session of Bearer ***" in outputs[-1]
    run(
        "-m",
        "--config-dir=conf",
        *line,
        "+extra=mine",
        "env.kwargs.breaks=false,true",
        "max_steps=600",
        code=1,
    )
    run(*line, "env.kwargs.token=${oc.env:WRONG_TOKEN}", code=1)
    Path("trainer.yaml").write_text("default_settings: {max_steps: 10}")
    run(
        "trainer.yaml",
        "--dry-run",
        "--env=Game",
        "env.args=[${oc.env:LICENCE}]",
        module="pipeline.learn",
    )
    run("stage=sync")
    assert client_of().search_runs(
        ["1"], "params.`env.kwargs.token` LIKE 'Bearer ${secret:LICENCE,%'"
    )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:fig-9c2e@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "lime-41d07b")
    run(*f"{QUIET} {toy('Echo')} algo=ppo max_steps=64 tracking.mode=live".split())
    assert "Connection refused" in "".join(
        path.read_text() for path in Path().rglob("uploader.log")
    )
    for use in ("stage=sync", "stage=report", "stage=ui", f"resume={'a' * 32}"):
        run(use, code=1)

    written = b"".join(contents(".").values()) + "".join(outputs).encode()
    assert [
        secret
        for secret in (TOKEN, "pear-55", "fig-9c2e", "lime-41d07b")
        if secret.encode() in written
    ] == []
