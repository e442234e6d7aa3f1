"""SAC against answers that can be worked out by hand."""

import math
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from helpers import ROOT, advance, learner_of, toy, train, trainer
from lives import SPEC, Lives
from pipeline.algos.recording import HeldNoise
from pipeline.algos.replay import ReplayBuffer
from pipeline.data.arrays import NONE
from pipeline.data.specs import ActionSpec
from pipeline.data.step import TERMINATED
from pipeline.errors import PipelineError
from pipeline.nets.twins import NormalizedTwinMLP
from pipeline.runs import checkpoints

SAC = "algo=sac algo.batch_size=64 algo.network.hidden_units=16 algo.buffer_size=2000 "
MEMORY = " algo.network.memory={memory_size:8,sequence_length:4} "
PLAIN = " algo.critic_batch_norm=false algo.policy_q=first "
GAMMA, LN2 = 0.9, math.log(2)


def task(name, copies=16):
    """One of the tasks in `sac_toys.py`."""
    return toy(name, copies).replace("toys.", "sac_toys.")


def filled(line, steps=320):
    """A learner that has played but not learnt, with a temperature of 1, in the game's units."""
    line += f" algo.buffer_init_steps=1e6 algo.init_entcoef=1 algo.reward_signals.extrinsic.gamma={GAMMA}"
    return learner_of(advance(trainer(SAC + "algo.scale_rewards=false " + line), steps))


@torch.no_grad()
def fix(layer, outputs):
    """Make a linear layer give these outputs for every input."""
    layer.weight.zero_()
    layer.bias[:] = torch.tensor(outputs)


@torch.no_grad()
def fix_q(critics, first, second):
    critics.twins.weights[-1].zero_()
    critics.twins.biases[-1][:, :, 0] = torch.tensor([first, second])


def update(learner, sample=None):
    return {name: float(x) for name, x in learner.update(sample or learner.sample()).items()}


@pytest.mark.parametrize("memory", ["", MEMORY])
@pytest.mark.parametrize("n_step", [1, 3, 7])
def test_the_worth_of_entropy_does_not_depend_on_n_step(n_step, memory):
    """With no reward and a fair coin for ever, Q is gamma * ln(2) / (1 - gamma), or 6.24."""
    learner, q = filled(f"{task('Unpaid')} algo.n_step={n_step} {memory}"), GAMMA * LN2 / 0.1
    fix(learner.policy.logits, [0.0, 0.0])
    for critics in (learner.critics, learner.targets):
        fix_q(critics, [q, q], [q, q])
    metrics = update(learner)
    assert metrics["Losses/Q1 Loss"] == pytest.approx(0, abs=1e-9)
    assert metrics["Policy/Extrinsic Value"] == pytest.approx(q + LN2)


@pytest.mark.parametrize("memory", ["", MEMORY])
@pytest.mark.parametrize("name", ["Narrowing", "NarrowingToAnEnd"])
def test_the_target_matches_one_transition_at_a_time(name, memory):
    learner = filled(f"{task(name)} {memory} algo.learning_rate=1e-9 algo.n_step=3")
    table, sample, alpha = learner.table, learner.sample(), 0.5
    learner.log_alpha.data[:], learner.scale.std[:] = math.log(alpha), 4.0
    table["reward"][:] = np.random.default_rng(0).normal(size=len(table))
    fix(learner.policy.logits, [0.0, 0.0, 0.0])
    q, ahead = np.array([[1.0, 2, 3], [0, -1, 4]]), np.array([[1.0, 2, 9], [3, 2, 1]])
    fix_q(learner.critics, *q.tolist())
    fix_q(learner.targets, *ahead.tolist())
    errors = []
    for row in sample.path[:, 0]:
        taken, target, steps = q[:, table["discrete"][row, 0]], 0.0, 0
        while steps < 3 and table["next"][row] != NONE:
            row = table["next"][row]
            target, steps = target + GAMMA**steps * table["reward"][row] / 4, steps + 1
            discount = GAMMA**steps * (table["status"][row] != TERMINATED)
            target += discount * alpha * math.log(table["mask"][row].sum())
        errors.append(taken - target - discount * ahead[:, table["mask"][row]].mean(1).min())
    metrics = update(learner, sample)
    losses = [metrics["Losses/Q1 Loss"], metrics["Losses/Q2 Loss"]]
    assert losses == pytest.approx(0.5 * np.square(errors).mean(0), rel=1e-5)
    masks = table["mask"][sample.path[:, 0]]
    worth = np.mean([q[:, mask].mean(1).min() + alpha * math.log(mask.sum()) for mask in masks])
    assert metrics["Losses/Policy Loss"] == pytest.approx(-worth, rel=1e-5)


def test_a_hybrid_value_averages_the_branches():
    learner = filled(toy("Hybrid"))
    learner.table["mask"][:] = [True, True, True, True, False]  # Branches of two and of three.
    learner.log_alpha.data[:] = torch.tensor([1e-9, 2, 4]).log()
    fix(learner.policy.logits, [0.0] * 5)
    fix_q(learner.targets, [1.0, 3, 4, 8, 100], [50.0] * 5)
    fix_q(learner.critics, [1.0, 1, 5, 5, 100], [0.0] * 5)
    sample = learner.sample()
    reward = learner.table["reward"][sample.path[:, 1]]
    metrics = update(learner, sample)
    assert metrics["Policy/Extrinsic Value"] == pytest.approx((2 + 2 * LN2 + 6 + 4 * LN2) / 2)
    assert metrics["Losses/Q1 Loss"] == pytest.approx(0.5 * np.square(3 - reward).mean())


def test_the_policy_climbs_the_same_value_that_the_target_holds():
    """With two branches its loss once counted Q twice, against the continuous entropy once."""
    learner = filled(toy("Hybrid") + "algo.policy_q=first")
    learner.table["mask"][:] = True
    fix(learner.policy.logits, [0.0] * 5)
    fix_q(learner.critics, [7.0] * 5, [0.0] * 5)
    loss, _ = learner.policy_loss(learner.sample(), torch.tensor([0, 2, 4.0]))
    assert -loss.item() == pytest.approx(7 + (2 * LN2 + 4 * math.log(3)) / 2)


@pytest.mark.parametrize("fused", [True, False])
def test_a_squashed_gaussians_entropy_and_what_it_is_worth(fused):
    learner = filled(task("UnpaidDial") + f"{PLAIN} algo.batch_size=2000 fast_paths={fused}")
    fix(learner.policy.mean, [1.0])
    fix(learner.policy.log_std_head, [-1.0])
    squashed = TransformedDistribution(Normal(1.0, math.exp(-1)), TanhTransform())
    shares = (torch.arange(10_000) + 0.5) / 10_000
    entropy = -float(squashed.log_prob(squashed.icdf(shares)).mean())
    q = GAMMA * entropy / (1 - GAMMA)
    fix_q(learner.critics, [q], [q])
    fix_q(learner.targets, [q + 5], [q])
    metrics = update(learner)
    assert metrics["Policy/Entropy"] == pytest.approx(entropy, abs=0.05)
    assert metrics["Policy/Extrinsic Value"] == pytest.approx(q + entropy, abs=0.05)
    # The error is noise about 0, so the head's bias has almost no gradient.
    bias = learner.critics.twins.biases[-1]
    first_moment = learner.critic_adam.moments[0, -bias.numel() :]
    assert (first_moment / 0.1).tolist() == pytest.approx([0, 0], abs=0.1)


def test_the_entropy_target_follows_each_rows_legal_choices():
    learner = filled(toy("Hybrid"))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [0, 1, 0, 0, 1]]).bool()
    assert learner.target_entropy(mask).tolist() == pytest.approx(
        [-0.5, 0.2 * LN2 / 3, 0.2 * math.log(3 * 2) / 3]
    )
    assert learner.target_entropy(None).tolist() == pytest.approx(
        [-0.5, 0.2 * LN2, 0.2 * math.log(3)]
    )


@pytest.mark.parametrize(
    ("line", "head", "outputs", "direction"),
    [
        (task("Unpaid"), "logits", [0.0, 0.0], -1),
        (task("Unpaid"), "logits", [9.0, 0.0], 1),
        (task("MostlyForced"), "logits", [0.0, 0.0, 0.0], -1),
        (task("MostlyForced"), "logits", [9.0, 0.0, 0.0], 1),
        (task("UnpaidDial"), "log_std_head", [-1.0], -1),
        (task("UnpaidDial"), "log_std_head", [-4.0], 1),
    ],
    ids=["fair", "sure", "fair when free", "sure when free", "wide", "narrow"],
)
def test_the_temperature_rises_only_while_entropy_is_too_low(line, head, outputs, direction):
    learner = filled(line + "algo.batch_size=256")
    fix(getattr(learner.policy, head), outputs)
    update(learner)
    # Adam's first step is as long as the learning rate.
    assert learner.log_alpha.item() == pytest.approx(direction * 1e-3, rel=1e-3)


def test_the_policy_takes_one_step_for_every_few_of_the_critics():
    learner = filled(toy("Aim") + "algo.policy_delay=3")
    stepped = ["Losses/Policy Loss" in update(learner) for _ in range(7)]
    assert stepped == [True, False, False, True, False, False, True]
    assert (learner.critic_adam.steps, learner.actor_adam.steps) == (7, 3)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("after", [True, False])
def test_init_from_takes_only_critics_in_the_same_units(before, after, said):
    line = f"{SAC} {toy('Aim')} algo.reward_signals.extrinsic.strength=100 algo.scale_rewards="
    source = train(f"{line}{before} max_steps=200 algo.buffer_init_steps=180").folder
    learner = learner_of(trainer(f"{line}{after} init_from={source}"))
    assert ("fresh: the optimiser" in said.text) == ("agree" not in said.text) == (before == after)
    assert (learner.scale.std.item() > 1) == (before and after)


def test_cloning_keeps_pace_with_the_policy():
    demos = f"algo.behavioral_cloning.demo_path={ROOT / 'tests/format_1/demos'}"
    line = f"{SAC} env=gym env.id=CartPole-v1 algo.buffer_init_steps=100 {demos}"
    learner = learner_of(advance(trainer(line), 150))
    assert learner.cloning.adam.steps == learner.actor_adam.steps < learner.critic_adam.steps


def test_the_target_critics_move_by_tau():
    learner = filled(toy("Aim") + "algo.tau=0.25")
    for parameter in learner.targets.parameters():
        parameter.fill_(1.0)
    update(learner)
    wanted = [0.75 + 0.25 * parameter.detach() for parameter in learner.critics.parameters()]
    assert_close(list(learner.targets.parameters()), wanted)


@pytest.mark.parametrize("memory", ["", "algo.network.memory={memory_size:2,sequence_length:16}"])
@pytest.mark.parametrize("ring", [2000, 50])
def test_every_transition_is_equally_likely(memory, ring):
    """Episodes of 17 steps leave a sequence of one, and the small ring has lost a first step."""
    learner = filled(
        f"{task('Seventeen', 1)} {memory} algo.buffer_size={ring} algo.batch_size=48", 68
    )
    drawn = [learner.sample().path[:, 0] for _ in range(500)]
    assert all(48 <= len(rows) < 48 + 16 for rows in drawn)
    counts = np.bincount(np.concatenate(drawn), minlength=len(learner.table))
    counts = counts / counts.sum() * len(transitions := learner.table.transitions())
    assert counts[transitions] == pytest.approx(1, abs=0.2)
    assert np.count_nonzero(counts) == len(transitions)


def resumed(line, change, tmp_path):
    checkpoints.write(tmp_path / "saved", advance(trainer(line), 640).checkpoint())
    made = trainer(line + change)
    made.restore(checkpoints.read(tmp_path / "saved"), same_game=True)
    return made, learner_of(made)


@pytest.mark.parametrize(("saves", "updates"), [(True, [1] * 12), (False, [0] * 10 + [1] * 2)])
def test_a_resume_warms_up_again_only_without_its_replay(saves, updates, tmp_path):
    line = f"{SAC} {task('Seventeen')} algo.batch_size=16 algo.steps_per_update=16 "
    line += f"algo.buffer_init_steps=160 algo.save_replay_buffer={saves} "
    made, learner = resumed(line, "", tmp_path)
    counts = [learner.critic_adam.steps]
    for _ in updates:
        made.tick()
        counts.append(learner.critic_adam.steps)
    assert np.diff(counts).tolist() == updates


def test_no_update_is_drawn_from_a_replay_with_no_transition(tmp_path):
    line = f"{SAC} {task('Seventeen')} algo.batch_size=16 algo.steps_per_update=16 "
    made, learner = resumed(
        line + "algo.buffer_init_steps=0 algo.save_replay_buffer=false", "", tmp_path
    )
    learner.sample = lambda: pytest.fail("It would look for a transition for ever.")
    made.tick()
    assert (len(learner.table), len(learner.table.transitions())) == (16, 0)


@pytest.mark.parametrize("ring", [50, 77, 100, 300])
@pytest.mark.parametrize("seed", range(3))
def test_a_ring_of_another_size_keeps_the_newest_rows_and_their_links(seed, ring):
    lives, before, after = Lives(seed, ticks=70), ReplayBuffer(SPEC, 100), ReplayBuffer(SPEC, ring)
    for tick in lives.feed(before):
        if tick >= 35 and not len(after):
            ticks = sorted(report.tick for report in lives.rows(before))
            after.load_state_dict(before.state_dict())
            assert sorted(report.tick for report in lives.rows(after)) == ticks[-ring:]
            before.add, before.decide = after.add, after.decide  # The lives go on in the new ring.
        reports = lives.rows(after)
        row_of = {report.number: row for row, report in enumerate(reports)}
        following = [row_of.get(r.next.number, NONE) if r.next else NONE for r in reports]
        assert after["next"].tolist() == following and len(after) <= ring
        assert all(
            after["previous"][row] == following.index(row) for row in set(following) - {NONE}
        )
        assert np.count_nonzero(after["previous"] != NONE) == len(set(following) - {NONE})
    assert len(after)


def test_a_resume_can_shrink_the_ring(tmp_path):
    line = f"{SAC} {task('Seventeen')} algo.buffer_init_steps=1e6 "
    _, learner = resumed(line, "algo.buffer_size=64", tmp_path)
    assert learner.table["age"].tolist() == np.repeat([3, 4, 5, 6], 16).tolist()


@pytest.mark.slow
def test_a_replay_of_images_is_saved_and_read_back_without_a_second_copy(tmp_path):
    line = f"{SAC} {task('Camera', 256)} algo.buffer_init_steps=1e6 algo.buffer_size=8000 "
    line += "algo.network.vis_encode_type=fully_connected"
    before, after, path = advance(trainer(line), 6400), trainer(line), tmp_path / "saved"
    images = learner_of(before).table.obs[0]
    tracemalloc.start()
    try:
        checkpoints.write(path, before.checkpoint())
        checkpoint = checkpoints.read(path)
        peak = tracemalloc.get_traced_memory()[1]
        after.restore(checkpoint, same_game=True)  # It makes the table that the rows go into.
        beside_the_table = tracemalloc.get_traced_memory()[1] - images.nbytes
    finally:
        tracemalloc.stop()
    assert max(peak, beside_the_table) < 0.2 * images.nbytes
    assert np.array_equal(learner_of(after).table.obs[0], images)
    mapped = [each.path for each in psutil.Process().memory_maps()] if psutil.LINUX else []
    assert str(path) not in mapped  # Or Windows could not delete it.


def test_observations_that_stay_on_disk_are_checked_all_the_same(tmp_path):
    path, rows = tmp_path / "saved", np.arange(12, dtype=np.uint8).reshape(4, 3)
    checkpoints.write(path, {"table": {"columns": {"obs_0": rows}}})
    stored = checkpoints.read(path)["table"]["columns"]["obs_0"]
    assert np.array_equal(stored, rows) and np.array_equal(stored[3:9], rows[3:])
    checkpoints.write(path, {"table": {"columns": {"obs_0": rows + 1}}})
    with pytest.raises(PipelineError, match="changed while it was being read"):
        stored[:2]
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(checkpoints.DamagedError, match="checksum"):
        checkpoints.read(path)


def test_a_replay_buffer_that_one_tick_would_overrun_is_refused():
    with pytest.raises(PipelineError, match="256 is too small for 300 agents"):
        advance(trainer("algo=sac algo.buffer_size=256 env.num_envs=100"), 1)


def test_batch_norm_sees_both_sides_of_the_equation_as_two_plain_networks_would():
    twins, x, beside = NormalizedTwinMLP(5, 8, 2, 3), torch.randn(20, 5), 2 + torch.randn(30, 5)
    for parameter in twins.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    for twin, found in enumerate(twins(x, beside=beside)):
        y = torch.cat([x, beside])
        for weight, shift, gain in zip(twins.weights, twins.biases, twins.gains, strict=False):
            y = y @ weight[twin].T
            y = (y - y.mean(0)) / (y.var(0, correction=0) + 1e-3).sqrt()
            y = (y * gain.view(2, -1)[twin] + shift[twin].T).relu()
        assert_close(found, y[:20] @ twins.weights[-1][twin].T + twins.biases[-1][twin].T)

    for _ in range(200):  # Rows alone get the running statistics, and do not change them.
        jointly = twins(x, beside=beside)
    assert_close(twins(x), jointly, atol=0.1, rtol=0.05)
    assert_close(twins(x[:1]), twins(x)[:, :1])
    twins.precision = torch.bfloat16
    assert_close(twins(x, beside=beside), jointly, atol=0.1, rtol=0.05)


def test_an_update_leaves_the_hidden_weights_at_unit_length():
    learner = filled(toy("Aim") + "algo.learning_rate=0.1")
    update(learner)
    for weight in list(learner.critics.twins.weights)[:-1]:
        assert_close(weight.norm(dim=2), torch.ones(weight.shape[:2]))


def test_held_noise_is_kept_for_a_while_and_is_still_standard():
    held, rng, slot = HeldNoise(ActionSpec(1), 16), np.random.default_rng(0), np.arange(500)
    draws = np.array([held.draw(rng, slot, np.full(500, age % 100)) for age in range(101)])[..., 0]
    same = draws[1:] == draws[:-1]
    mean_hold = 16 / (1 / np.arange(1, 17)).sum()
    assert same[20:99].mean() == pytest.approx(1 - 1 / mean_hold, abs=0.02)
    assert not same[99].any()  # A new episode draws afresh.
    assert (draws.mean(), draws.std()) == pytest.approx((0, 1), abs=0.04)


def test_a_resume_keeps_the_held_noise(tmp_path):
    line = f"{SAC} {toy('Endless')} algo.noise_hold=8 algo.buffer_init_steps=1e6 "
    line += "algo.network.normalize=false "
    whole = learner_of(advance(trainer(line), 800))
    made, learner = resumed(line, "", tmp_path)
    advance(made, 800)
    assert learner.table["discrete"].tolist() == whole.table["discrete"].tolist()
    advance(resumed(line, "algo.noise_hold=1", tmp_path)[0], 800)
