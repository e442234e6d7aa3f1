"""QMIX, VDN and the COMA of 2018: known answers, and the tasks that every learner must do."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose

import pipeline
from helpers import advance, learner_of, recent_score, toy, train, trainer
from lives import SPEC, Lives, seeds
from pipeline.algos.coma_2018 import CriticInputs, counterfactual_advantage
from pipeline.algos.team_replay import TeamReplay
from pipeline.data.credit import GroupCredit
from pipeline.data.step import ACTIVE
from pipeline.errors import PipelineError
from pipeline.nets.batch import Batch
from team_games import game

NET = " algo.network.hidden_units=32 "
Q = (
    NET
    + "algo.batch_size=64 algo.buffer_size=4000 algo.buffer_init_steps=0 algo.steps_per_update=16 algo.learning_rate=0.005 algo.target_update_interval=5 algo.exploration_final=0 algo.exploration_fraction=0.7 "
)
LEARNERS = {
    "qmix": "algo=qmix" + Q,
    "vdn": "algo=vdn" + Q,
    "coma_2018": f"algo=coma_2018 {NET} algo.buffer_size=64 algo.batch_size=64 algo.learning_rate=0.01 algo.target_update_interval=4 ",
}
RANDOM = " algo.exploration_final=1 env.agent_id=true "
MEMORY = " algo.network.memory={memory_size:16,sequence_length:4} "


def team_q(learner):
    """[2, 2] the team's Q of each joint action in a matrix game."""
    obs = [torch.ones(2, 1), torch.eye(2)]
    with torch.no_grad():
        first, second = learner.policy.step(obs, torch.zeros(2, 0))[0]
        q = torch.cartesian_prod(first, second)
        mixed = learner.mixer(q, torch.ones(4, 2), [x.repeat(4, 1) for x in obs])
        return learner.scale.in_game_units(mixed).view(2, 2)


@pytest.mark.parametrize(
    ("algo", "wanted"), [("qmix", [[0, 1], [1, 8]]), ("vdn", [[-1.5, 2.5], [2.5, 6.5]])]
)
@pytest.mark.slow
def test_qmix_holds_a_monotonic_matrix_and_vdn_its_nearest_sum(algo, wanted):
    """Table 2 of Rashid et al. 2018."""
    line = game("Matrix") + "env.kwargs.payoff=[[0,1],[1,8]] algo.learning_rate_schedule=linear "
    made = advance(
        trainer(LEARNERS[algo] + line + RANDOM + "algo.learning_rate=0.02 max_steps=5000")
    )
    assert_allclose(team_q(learner_of(made)), wanted, atol=0.25)


def test_the_teams_q_never_falls_as_a_members_rises_and_ignores_the_absent():
    mixer = learner_of(trainer(LEARNERS["qmix"] + game("TwoStep"))).mixer
    q, obs = torch.randn(50, 4, requires_grad=True), torch.randn(200, 3)
    present = torch.tensor([1.0, 1, 1, 0]).expand(50, 4)
    total = mixer(q, present, [obs])
    (slope,) = torch.autograd.grad(total.sum(), q)
    assert (slope[:, :3] > 0).all() and not slope[:, 3].any()
    three = mixer(q[:, :3], present[:, :3], [obs.view(50, 4, 3)[:, :3].flatten(0, 1)])
    torch.testing.assert_close(total, three)


@pytest.mark.parametrize(("algo", "best"), [("qmix", 8), ("vdn", 7)])
@pytest.mark.slow
def test_the_two_step_game(algo, best):
    line = LEARNERS[algo] + game("TwoStep") + RANDOM + "max_steps=6000"
    assert train(line).eval_return == best


@pytest.mark.slow
def test_qmix_finds_the_best_return_of_the_two_step_game_with_its_defaults():
    assert train(f"algo=qmix {game('TwoStep')} env.agent_id=true max_steps=20000").eval_return == 8


def test_the_target_is_the_target_networks_value_of_the_online_networks_allowed_choice():
    line = toy("Endless") + LEARNERS["vdn"] + "algo.buffer_init_steps=1e6 algo.n_step=2"
    line += " algo.scale_rewards=false algo.reward_signals.extrinsic.gamma=0.5"
    learner = learner_of(advance(trainer(line), 16 * 20))
    learner.table.index()
    for policy, q in ((learner.policy, [1.0, 2.0]), (learner.target_policy, [30.0, 20.0])):
        policy.logits.weight.data.zero_()
        policy.logits.bias.data[:] = torch.tensor(q)
    batch, table = learner.table.sample(learner.rng, 64, 1, 2), learner.table
    last = table["age"][batch.members[:, 0]] == 4  # One step from the time limit.
    q = 1 + table["discrete"][batch.members[:, 0], 0]
    for value in (20, 30):
        target = np.where(last, 1 + value / 2, 1.5 + value / 4)
        assert learner.loss(learner.prepare(batch))[0].item() == pytest.approx(
            np.mean((q - target) ** 2)
        )
        table["mask"][:, 1] = False


@given(seeds)
@pytest.mark.slow
def test_replay_holds_each_of_a_groups_transitions_once_however_it_is_indexed(seed):
    """Against `GroupCredit` on the whole of the lives, which has its own slow twin."""
    lives, rng = Lives(seed), np.random.default_rng(seed)
    whole, replay = lives.table(pooled=True), TeamReplay(SPEC, int(rng.choice([100, 1000])))
    for _ in lives.feed(replay, pooled=True):
        if rng.random() < 0.5:
            replay.index()
    replay.index()
    credit, status = GroupCredit(whole), whole["status"]
    reward = credit.pooled(*(whole[name][whole["next"]] for name in ("reward", "group_reward")))

    def members(rows, table):
        """As rows of the whole table."""
        numbers = table.obs[0][rows[rows >= 0], 0].astype(int)
        return tuple(sorted(whole.obs[0][:, 0].argsort()[numbers]))

    wanted = {}
    for row in np.flatnonzero(credit.next >= 0):
        now, later = (
            members(credit.members[credit.moment[r]], whole) for r in (row, credit.next[row])
        )
        asks = tuple(n for n in later if whole["tick"][n] == whole["tick"][credit.next[row]])
        if (
            asks
            and later != now
            and (status[later[0]] != ACTIVE or (status[[*asks]] == ACTIVE).any())
        ):
            wanted[now] = (later, asks, reward[row], credit.over[credit.next[row]])
    batch, found = replay.sample(rng, 1500, 1, 1), set()
    for i in range(len(batch.members) if batch else 0):
        found.add(now := members(batch.members[i], replay))
        later, asks, total, ended = wanted[now]
        assert members(batch.next_members[i], replay) == later
        assert members(batch.next_members[i][batch.deciding[i]], replay) == asks
        assert batch.rewards[i, 0] == pytest.approx(total, abs=1e-4) and batch.ended[i] == ended
    if not lives.moves:
        assert found >= {now for now in wanted if min(now) >= len(whole) - replay.capacity + 24}


def test_sequences_of_moments_are_drawn_uniformly_and_give_the_q_that_acting_would():
    line = toy("Corridor") + LEARNERS["vdn"] + MEMORY + "algo.network.normalize=false "
    learner = learner_of(advance(trainer(line + "algo.buffer_init_steps=1e6"), 16 * 12 * 4))
    table = learner.table
    table.index()
    batch = table.sample(learner.rng, 6000, 5, 1)
    assert_allclose(np.bincount(table["age"][batch.members[:, 0]]), 500, rtol=0.2)
    rows = np.unique(table.sample(learner.rng, 64, 4, 1).context)
    data = Batch.of(table, rows, learner.device)
    acting = learner.policy.step(data.obs, torch.from_numpy(table["memory"][rows]))[0]
    decided = table["next"][rows] >= 0
    q = learner.read_rows(rows).outputs(learner.policy)
    torch.testing.assert_close(q[decided], acting[decided])


def test_the_counterfactual_advantage_is_exact():
    q, probs = torch.tensor([[1.0, 2.0, 6.0]] * 2), torch.tensor([[0.5, 0.25, 0.25], [0, 0.5, 0.5]])
    advantage = counterfactual_advantage(q, probs, torch.tensor([[2], [1]]))
    assert advantage.tolist() == [[3.5], [-2.0]]


@pytest.mark.slow
def test_comas_critic_gives_the_payoff_of_each_own_choice_against_the_groupmates():
    line = game("Matrix") + "env.kwargs.payoff=[[0,3],[1,8]] env.agent_id=true algo.beta=100 "
    line += "algo.beta_schedule=constant algo.num_epoch=8 max_steps=3040"
    learner = learner_of(advance(trainer(LEARNERS["coma_2018"] + line)))
    table, critic, payoff = learner.table, learner.critic, np.array([[0, 3], [1, 8]])
    batch, credit = Batch.of(table, slice(None), learner.device), GroupCredit(table)
    actions = critic.actions(batch.continuous, batch.discrete)
    q = critic.all_q_values(CriticInputs(critic.inputs(batch.obs), actions, None, credit))
    q, rows = learner.scale.in_game_units(q), table.transitions()
    assert len(rows) > 16
    for first, second in credit.members[credit.moment[rows]]:
        assert_allclose(q[first], payoff[:, table["discrete"][second, 0]], atol=0.25)
        assert_allclose(q[second], payoff[table["discrete"][first, 0]], atol=0.25)


def test_comas_targets_are_td_lambda_on_the_q_of_the_actions_taken():
    line = toy("Mortal", 2) + LEARNERS["coma_2018"] + "algo.lambd=0.5 algo.scale_rewards=false"
    learner = learner_of(advance(trainer(line), 20))
    table, q = learner.table, torch.randn(len(learner.table), 2)
    learner.target.all_q_values = lambda _: q
    discrete, _ = learner.complete_decisions(Batch.of(table, slice(None), learner.device))

    def target(row):
        after = table["next"][row]
        if table["status"][after]:
            return 1.0
        return 1 + 0.99 * (q[after, table["discrete"][after, 0]].item() + target(after)) / 2

    rows = table.transitions()
    found = learner.td_targets(CriticInputs(None, None, None, GroupCredit(table)), discrete)
    assert_allclose(found[rows], [target(row) for row in rows], atol=1e-5)


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.parametrize("task", ["Sacrifice", "SacrificeBetweenDecisions"])
@pytest.mark.slow
def test_an_agent_that_dies_is_credited(algo, task):
    assert recent_score(f"{toy(task)} {LEARNERS[algo]} max_steps=3000") > 0.85


@pytest.mark.parametrize("algo", ["qmix", "coma_2018"])
@pytest.mark.slow
def test_memory_recalls_a_cue(algo):
    assert recent_score(f"{toy('Recall')} {LEARNERS[algo]} {MEMORY} max_steps=4000") > 0.9


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.slow
def test_a_masked_choice_is_never_taken_and_the_model_plays_the_best_other(algo):
    result = train(f"{toy('Forbidden')} {LEARNERS[algo]} max_steps=2000")
    model = onnxruntime.InferenceSession(result.folder / "Toy.onnx")
    feed = {
        "obs_0": np.eye(2, dtype="f4").repeat(50, 0),
        "action_masks": np.tile(np.float32([1, 1, 0]), (100, 1)),
    }
    right = model.run(["discrete_actions"], feed)[0][:, 0] == np.repeat([0, 1], 50)
    assert min(result.eval_return, right.mean()) >= (0.9 if algo == "coma_2018" else 1)
    assert (
        pipeline.load_policy(result.folder)
        .act(feed["obs_0"], feed["action_masks"] > 0)
        .discrete.max()
        == 1
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo=qmix" + toy("Aim"), "qmix needs discrete actions.*Use coma or mappo"),
        (
            "algo=coma_2018 env.groups=[[porter_0]]" + game("Toll"),
            "coma_2018 needs one discrete branch",
        ),
        ("algo=vdn algo.reward_signals.rnd=true", "reward_signals.rnd: vdn does not support it"),
        (
            "algo=coma_2018 algo.behavioral_cloning.demo_path=x",
            "behavioral_cloning: coma_2018 does",
        ),
        ("algo=qmix algo.network.deterministic=true", "network.deterministic: qmix does not"),
        ("algo=vdn env.global_state=true" + game("Lottery"), "vdn has no network that could see"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(line, message):
    with pytest.raises(PipelineError, match=message):
        trainer(line)


def test_exploration_can_rise_from_nothing():
    line = toy("Endless") + LEARNERS["vdn"] + "algo.exploration_initial=0 max_steps=320 "
    learner = learner_of(advance(trainer(line + "algo.exploration_final=0.3")))
    assert learner.exploration_rate() == pytest.approx(0.3)


def test_the_bounded_mixers_gain_stays_below_two_whatever_its_weights():
    mixer = learner_of(trainer(LEARNERS["qmix"] + game("TwoStep"))).mixer
    for parameter in mixer.parameters():
        parameter.data *= 20
    q = torch.randn(50, 4, requires_grad=True)
    total = mixer(q, torch.ones(50, 4), [torch.randn(200, 3)])
    assert 1 < torch.autograd.grad(total.sum(), q)[0].max() <= 2 + 1e-5


def test_a_q_networks_skill_is_kept_by_a_policy_that_samples(said):
    source = train(toy("Echo") + LEARNERS["qmix"] + "max_steps=1500")
    result = train(f"{toy('Echo')} algo=coma {NET} max_steps=16 init_from={source.folder}")
    assert source.eval_return == 1 and result.eval_return > 0.8
    assert "fresh: critic, the optimiser" in said.text


def test_a_team_learner_that_takes_over_anothers_steps_still_warms_up():
    line = toy("Endless") + LEARNERS["vdn"] + "algo.buffer_init_steps=800"
    made = trainer(line)
    learner_of(made).steps = 5000
    assert learner_of(advance(made, 5700)).adam.steps == 0
    assert learner_of(advance(made, 5900)).adam.steps > 0
