"""New runs that go on from another's checkpoint."""

from pathlib import Path

import pytest

from helpers import SMALL, config_of, stage, toy, train, untimed, values, weights
from pipeline.cli.main import run
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from stores import assert_every_point_arrived_once, client_of, runs_in

EVERY = " max_steps=1280 checkpoint_interval=320 summary_freq=128 keep_checkpoints=0 evaluation={interval:256,episodes:4,final_episodes:4} "


@pytest.fixture
def parent():
    return train(SMALL + toy("Echo") + EVERY + "algo=ppo algo.learning_rate=0.003").folder


def fork(line):
    return Path(stage(f"fork={line}")["folder"])


def test_a_fork_ends_as_its_parent_did_and_is_a_run_of_its_own_in_mlflow(parent):
    child = fork(f"{parent}@640")
    assert child != parent and weights(child).equal(weights(parent))
    assert untimed(child) == untimed(parent)
    assert list(checkpoints.listed(child)) == [640, 960, 1280]

    stage("stage=sync")
    old, new = sorted(runs_in(client := client_of()), key=lambda each: each.info.start_time)
    assert new.data.tags["forked_from"] == old.info.run_id != new.info.run_id
    assert new.data.tags["forked_at_step"] == "640" and f"fork.{new.info.run_id}" in old.data.tags
    assert (old.info.status, new.info.status) == ("FINISHED", "FINISHED")
    for each, folder in [(old, parent), (new, child)]:
        assert_every_point_arrived_once(client, each.info.run_id, folder)
    assert weights(fork(f"{old.info.run_id}@960")).equal(weights(parent))


def test_a_fork_shares_its_parents_past_and_has_its_own_future(parent):
    child = fork(f"{parent}@640 algo.learning_rate=0")
    at_the_fork = checkpoints.read(checkpoints.listed(parent)[640])["policies"]["Toy"]["weights"]
    at_the_end = checkpoints.read_latest(child)["policies"]["Toy"]["weights"]
    assert all(at_the_end[key].equal(w) for key, w in at_the_fork.items() if "inputs" not in key)
    rates = values(child, "Policy/Learning Rate")
    assert rates == [*values(parent, "Policy/Learning Rate")[:2], 0, 0, 0]

    stage(f"resume={child} max_steps=1600")
    assert values(child, "Policy/Learning Rate") == [*rates, 0]


def test_it_takes_the_settings_that_were_in_force_at_its_checkpoint(parent):
    stage(f"resume={parent} max_steps=1600 algo.beta=0.5")
    early, late = (config_of(fork(f"{parent}{at}")) for at in ("@960", ""))
    assert (early["max_steps"], early["algo"]["beta"]) == (1280, 0.005)
    assert (late["fork"], late["algo"]["beta"]) == (f"{parent}@1600", 0.5)


def test_forks_sweep_and_another_seed_gives_another_future(parent):
    run(["-m", f"fork={parent}@640", "seed=0,1"])
    same, other = sorted(Path().glob("outputs/*_sweep/[01]"))
    assert weights(same).equal(weights(parent)) and not weights(other).equal(weights(parent))
    assert values(other, "Environment/Return")[:5] == values(parent, "Environment/Return")[:5]


def test_a_best_model_of_another_task_is_left_behind(parent):
    line = f"{parent}@1280 evaluation.final_episodes=0"
    assert checkpoints.read_best(fork(line))["score"] == checkpoints.read_best(parent)["score"]
    assert not checkpoints.read_best(fork(f"{line} env.kwargs.harder=true"))


def test_a_fork_that_cannot_be_made_says_why(parent):
    for line, message in [
        (f"{parent}@5", "no checkpoint '5'. .*320, 640"),
        (f"{parent}@best", "holds only policies. Use init_from .*320, 640"),
        (f"{parent} resume={parent}", "it starts a new run"),
        (f"{parent} algo.network.num_layers=1", "num_layers was 2 and is now 1.*init_from"),
    ]:
        with pytest.raises(PipelineError, match=message):
            fork(line)
    assert list(parent.parent.iterdir()) == [parent]
