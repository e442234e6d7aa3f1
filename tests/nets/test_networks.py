"""Fast network code against torch's own, or against a loop."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from helpers import ROOT, settings
from lives import SPEC, Lives
from pipeline.data.arrays import NONE
from pipeline.data.credit import GroupCredit
from pipeline.data.sequences import chunks
from pipeline.data.specs import ActionSpec, Sensor
from pipeline.nets import critics, precision
from pipeline.nets.adam import Adam
from pipeline.nets.critics import CounterfactualCritic, ValueHead
from pipeline.nets.distributions import Distribution
from pipeline.nets.encoders import ImageEncoder
from pipeline.nets.layers import HyperLayer
from pipeline.nets.lstm import LSTM, Sequences
from pipeline.nets.policy import Policy
from pipeline.nets.preprocessing import Normalizer
from pipeline.runs import checkpoints


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_adam_matches_torch(max_norm):
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    fast, slow = Adam(ours.parameters(), max_norm), torch.optim.Adam(theirs.parameters(), 0.01)
    for x in torch.randn(20, 5, 3):
        fast.minimise(ours(x).square().sum(), 0.01)
        slow.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or 1e9)
        slow.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_distribution_matches_torch():
    outputs, raw = torch.randn(7, 9), torch.randn(7, 2)
    mask = torch.tensor([True, True, False, True, True]).repeat(7, 1)
    discrete = torch.stack([torch.randint(2, (7,)), torch.randint(1, 3, (7,))], 1)
    ours = Distribution(ActionSpec(2, (2, 3)), outputs, mask)
    normal = torch.distributions.Normal(outputs[:, :2], outputs[:, 2:4].exp())
    logits = outputs[:, 4:].masked_fill(~mask, -torch.inf).split([2, 3], 1)
    branches = [torch.distributions.Categorical(logits=part) for part in logits]
    chosen = [branch.log_prob(discrete[:, i])[:, None] for i, branch in enumerate(branches)]
    assert_close(ours.log_probs(raw, discrete), torch.cat([normal.log_prob(raw), *chosen], 1))
    assert_close(
        ours.entropy(), normal.entropy().mean() + sum(b.entropy().mean() for b in branches)
    )


def test_the_normaliser_matches_numpy_from_its_first_rows():
    rows = np.random.default_rng(0).normal([100, 0, -3], [0.1, 0.001, 50], (4096, 3))
    normaliser, seen = Normalizer(3), 0
    for part in np.split(rows, [0, 64, 65, 1000])[1:]:
        normaliser.update(part[:0])
        normaliser.update(part)
        seen += len(part)
        np.testing.assert_allclose(normaliser.mean, rows[:seen].mean(0), rtol=1e-6)
        np.testing.assert_allclose(normaliser.std, rows[:seen].std(0), rtol=1e-6)
    assert normaliser.std[0] == pytest.approx(0.1, rel=0.03)


def test_the_normaliser_magnifies_neither_a_constant_nor_rounding_error():
    row = np.float32([0, 0.3, 1e6, 0, 5000])
    rounded = np.float32([0, 0.3, 1e6, 1e-9, np.nextafter(row[-1], np.float32(np.inf))])
    normaliser = Normalizer(5)
    for count in (1, 7, 300):
        normaliser.update(np.tile([row, rounded], (count, 1)))
    assert normaliser(torch.from_numpy(rounded)).abs().max() < 0.1
    assert normaliser(torch.from_numpy(row + 0.5))[:3].tolist() == pytest.approx([0.5] * 3)


def test_a_stored_normaliser_keeps_its_values_and_goes_on_from_them():
    path = ROOT / "tests" / "format_1" / "sac" / "model.safetensors"
    (described,) = checkpoints.read(path)["policies"].values()
    normaliser = Policy.from_checkpoint(described).inputs.parts[0]
    mean, std = (described["weights"][f"inputs.parts.0.{name}"] for name in ("mean", "std"))
    x = mean + std * torch.randn(9, len(mean)).clamp(-4, 4)
    assert normaliser(x).equal((x - mean) / std)
    normaliser.update(torch.stack([mean - std, mean + std]).numpy())  # These have the same moments.
    assert_close((normaliser.mean, normaliser.std), (mean, std))


def test_rescaling_keeps_every_prediction():
    head, x, returns = ValueHead(4, 2), torch.randn(50, 4), 100 + 30 * torch.randn(50, 2)
    before = (head.layer(x) * head.std + head.mean).detach()
    head.rescale(returns)
    assert_close(head.layer(x) * head.std + head.mean, before, atol=1e-4, rtol=0)
    assert_close(head.mean, returns.mean(0))


@pytest.mark.parametrize("seats", [1, 3, 12])
def test_attention_matches_a_loop(seats):
    queries, tokens = torch.randn(2, seats, 5, 8)
    visible = (torch.rand(seats, seats, 5) < 0.6).float()
    general = critics.attend
    fast = general(queries, tokens, visible)
    for query, moment, head in np.ndindex(seats, 5, 4):
        part = slice(2 * head, 2 * head + 2)
        seen = tokens[visible[:, query, moment].bool(), moment, part]
        weights = (seen @ queries[query, moment, part] / 8**0.5).softmax(0)
        assert_close(fast[query, moment, part], weights @ seen)


@pytest.mark.parametrize("seed", range(8))
def test_a_baseline_sees_every_groupmates_action_but_its_own(seed):
    table = Lives(seed, ticks=6).table()
    critic = CounterfactualCritic(SPEC, settings().algo.network, 1)
    credit, rows = GroupCredit(table), np.flatnonzero(table["status"] == 0)
    inputs, actions = [torch.randn(len(table), 1)], torch.randn(len(table), 3, requires_grad=True)
    together = critic.features(inputs, actions, credit, rows)
    for place, row in list(enumerate(rows))[::4]:
        assert_close(critic.features(inputs, actions, credit, rows[[place]])[0], together[place])
        gradients = (
            torch.autograd.grad(output.sum(), actions, retain_graph=True)[0]
            for output in together[place]
        )
        by_value, by_baseline = (
            set(np.flatnonzero(gradient.abs().sum(1))) for gradient in gradients
        )
        assert not by_value
        assert by_baseline == set(credit.members[credit.moment[row]]) - {NONE, row}


@given(st.integers(0, 10**6))
def test_the_three_ways_to_run_the_lstm_agree(seed):
    table, lstm = Lives(seed).table(), LSTM(3, 8).requires_grad_(False)
    x, memory = torch.randn(len(table), 3), torch.zeros(len(table), 1, 8)
    whole = lstm.unroll(x[:, None], table["next"], np.flatnonzero(table["age"] == 0), memory)[:, 0]
    sequences = Sequences.of(chunks(table, 4))
    assert_close(
        lstm(x[sequences.rows], sequences, memory[sequences.first, 0]), whole[sequences.rows]
    )
    assert_close(lstm.step(x, memory[:, 0])[0], whole)


@pytest.mark.parametrize("kind", ["one-hot", "soft", "blank", "learnt"])
def test_one_hot_goals_give_the_general_outputs_and_gradients(kind, monkeypatch):
    layer, x, goal = HyperLayer(5, 8, 3), torch.randn(40, 5), torch.eye(3)[torch.arange(40) % 3]
    goal[7] = {"soft": 1 / 3, "blank": 0}.get(kind, goal[7])
    wrt = [x.requires_grad_(), *layer.parameters()]
    wrt += [goal.requires_grad_()] if kind == "learnt" else []
    made, weights_for = [], layer.weights_for
    monkeypatch.setattr(layer, "weights_for", lambda g: made.append(len(g)) or weights_for(g))
    at_once = layer(x, goal)
    assert made == [3 if kind == "one-hot" else 40]
    by_row = torch.cat([layer(x[[row]], goal[[row]]) for row in range(40)])
    assert_close(at_once, by_row)
    assert_close(*(torch.autograd.grad(y.square().mean(), wrt) for y in (at_once, by_row)))


@pytest.mark.parametrize("kind", ["simple", "nature_cnn", "resnet"])
def test_convolutions_are_in_bfloat16_only_where_allowed_and_then_nearly_the_same(
    kind, monkeypatch
):
    monkeypatch.setattr(precision, "HAS_BFLOAT16", True)
    encoder = ImageEncoder(Sensor("camera", (3, 40, 44), "image"), kind, 16)
    image = torch.randint(256, (4, 3, 40, 44), dtype=torch.uint8)
    flat = encoder.convolutions(image / 255).flatten(1)
    exact = torch.nn.functional.leaky_relu(encoder.dense(flat))
    assert_close(encoder(image), exact)
    with precision.allowing_bfloat16(True):
        rough = encoder(image)
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact).norm() / exact.norm() < 0.03
    first = encoder.convolutions[0].weight
    ours, theirs = (torch.autograd.grad(y.square().sum(), first)[0] for y in (rough, exact))
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.98
