"""Each traced operator against torch's own, forward and backward."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipeline.tracing.traced import Traced

ROWS = torch.tensor([3, 0, 3, 5])
MASK = torch.arange(24).view(6, 4) % 3 == 0
CASES = """
x.abs() + x.cos() * x.sin() - x.erf() + (-x).exp() + x.floor() + x.ceil() + x.round() + x.sign()
(x.square() + 1).log() + (x.square() + 1).sqrt() + (x.square() + 1).rsqrt() + (x.abs() + 1) ** 1.5
x.relu() + x.sigmoid() + x.tanh() + F.silu(x) + F.leaky_relu(y, 0.2) + F.softplus(y, 2) + F.gelu(x)
F.elu(x) + F.elu(y.clone(), 0.5, inplace=True) + F.selu(x) + F.logsigmoid(y) + F.hardtanh(x)
1e4 * (1e-4 * x).expm1() + 1e4 * (1e-4 * y).log1p() + 2 / (y.abs() + 1) + 2**x + (3 - x) / 7
torch.add(x, y, alpha=2) + torch.sub(x, y[0], alpha=3) + torch.addcmul(x, y, y, value=2)
torch.addcdiv(x, y, y.abs() + 1, value=3) + x.lerp(y, 0.3) + x.lerp(y, y.sigmoid())
x.clamp(-0.5, 0.5) + x.clamp(min=0.1) + x.clamp(max=y) + x.clamp(y - 1, y + 1) + x.clamp_min(0)
torch.minimum(x, y) + torch.maximum(x, y[:, :1]) + torch.max(x, y) + torch.min(x, -y)
torch.where((x > y) & ~(x >= 1) | (y < -1), x, y) + (x <= 0) + (x == y) + (x != y) + x.isnan()
x.masked_fill(MASK, -3) + x * MASK + MASK.float().sum(0) + MASK.sum() + x.long() + (ROWS > 2.5)
x.sum(0) + x.mean(1, keepdim=True) + x.sum() + y.mean() + x.view(2, 3, 4).sum(1).mean((0, 1))
x.view(2, 3, 4).sum((0, 2)) + x.view(2, 3, 4).amax((0, 2)) + y.amin() + y.max() + y.min()
x.max(1).values + x.min(1).indices + x.argmax(1) + y.argmin() + x.logsumexp(1) + x.norm(dim=1)
x.var(0) + x.std() + y.std(0, correction=0)
x.softmax(0) + x.log_softmax(1) + y.T.log_softmax(0).T + y.masked_fill(MASK, -1e8).softmax(-1)
x @ y.T + F.linear(x, y, y[:, 0]) + torch.addmm(y[:, 0], x, y.T, beta=2, alpha=3)
torch.baddbmm(y[:3, :1], x.view(2, 3, 4), y.view(2, 3, 4).mT) + x[0] @ y[0] + (x @ y[0])[:3]
torch.cat([x, y[:, :0], MASK, y[:, 1:3]], -1)[::2].detach() + torch.stack([x, y], 1).sum()
x[ROWS] + x[:, ROWS % 4][:4] + x.index_select(0, ROWS) + x[ROWS.view(2, 2)].sum(0).sum(0) + x[-1]
x.gather(1, MASK.long()) + x.scatter(1, MASK.long()[:, :1], 2.0) + x.scatter_add(0, MASK.long(), y)
x.index_add(0, ROWS, y[:4]) + x.index_copy(0, ROWS[1:], y[:3]) + x.repeat(2, 1)[3:9]
x.view(6, 2, 2).permute(2, 0, 1).reshape(6, 4) + x.split([1, 3], 1)[0] + x.T[0].sum() + y[1:, 2].sum()
F.layer_norm(x, (4,)) + F.layer_norm(x, (4,), y[0], y[1]) + F.normalize(x)
F.batch_norm(x, None, None, y[0], y[1], True) + F.batch_norm(x, MASK[0] + 0.5, MASK[1] + 0.5, y[0])
F.mse_loss(x, y) + F.huber_loss(x, y, "none", 0.5) + F.huber_loss(x, y) + F.smooth_l1_loss(x, y)
F.l1_loss(x, y) + F.binary_cross_entropy_with_logits(x, y.sigmoid()) + F.cross_entropy(x[:4], ROWS % 4)
F.scaled_dot_product_attention(x[None, None], *[y[None, None]] * 2, (MASK.float() @ MASK.float().T))
x.relu().sqrt() + (y - 22).sigmoid().log() + (x @ y.T).relu() @ y
x.double().exp() + torch.tensor([1.0, 2, 3, 4]) + torch.arange(4) + torch.eye(4)[1] + x.new_ones(1)
""".strip().splitlines()


def held_to_torch(function, *shapes):
    traced = Traced(function, "It", patience=0)
    for _ in range(4):  # The first two calls are recorded too, and the others are not.
        inputs = [torch.randn(shape) for shape in shapes]
        for name, value in traced(*inputs).items():
            plain = function(*inputs)[name]
            assert_close(torch.as_tensor(value).to(plain.dtype), plain, rtol=1e-4, atol=2e-5)
    assert traced.obstacle is None


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_values_and_gradients_are_torchs(case, threads):
    def function(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        value = eval(case, globals(), {"x": x, "y": y, "F": nn.functional})
        to_x, to_y = torch.autograd.grad(value.sin().sum(), [x, y], materialize_grads=True)
        return {"value": value.detach(), "to x": to_x, "to y": to_y}

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    held_to_torch(function, (6, 4), (6, 4))


@pytest.mark.parametrize("one_operator", [True, False])
def test_an_lstms_outputs_and_gradients_are_torchs(one_operator, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", one_operator)
    torch.manual_seed(0)
    lstm = nn.LSTM(3, 4, batch_first=True)

    def function(x, state):
        x, state = x.detach().requires_grad_(), state.detach().requires_grad_()
        outputs, (last, cell) = lstm(x, tuple(state))
        loss = outputs.sin().sum() + (last * cell).sum()
        gradients = torch.autograd.grad(loss, [x, state, *lstm.parameters()])
        return {"outputs": outputs.detach()} | {str(i): each for i, each in enumerate(gradients)}

    held_to_torch(function, (2, 5, 3), (2, 1, 2, 4))


def any_view(rng, x):
    for _ in range(rng.randrange(4)):
        if not x.dim():
            break
        axis = rng.randrange(x.dim())
        start = rng.randrange(x.shape[axis])
        x = rng.choice(
            [
                x.transpose(0, axis),
                x.select(axis, start),
                x.narrow(axis, start, rng.randint(1, x.shape[axis] - start)),
                x[:: rng.randint(1, 3)],
                x.unsqueeze(axis),
                x.view(-1) if x.is_contiguous() else x,
            ]
        )
    return x


@pytest.mark.parametrize("seed", range(60))
def test_any_views_can_be_changed_in_place_and_read(seed):
    def function(x):
        rng, results, x = random.Random(seed), {}, x.clone()
        for step in range(6):
            any_view(rng, x).mul_(0.5).add_(any_view(rng, x).mean())
            seen = any_view(rng, x)
            results[str(step)] = seen.expand(2, *seen.shape).clone()
        return results | {"all": x}

    torch.manual_seed(seed)
    held_to_torch(function, (4, 6, 3))
