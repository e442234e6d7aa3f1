"""What crosses between the host and a GPU.

Torch's `meta` device stands in for one. It has shapes and no values, so these tests show what is
copied and when, and nothing of what a real GPU computes.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pipeline
from helpers import SMALL, advance, learner_of, toy, trainer
from lives import SPEC, Lives
from pipeline.data.table import Table
from pipeline.nets import batch
from pipeline.nets.adam import Adam
from pipeline.training import machine

GPU, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
SAC = "algo=sac algo.batch_size=32 algo.buffer_init_steps=128 algo.steps_per_update=4 "
MEMORY = " algo.network.memory={memory_size:8,sequence_length:4} "


class Bus(TorchDispatchMode):
    """Records each crossing. Whatever is read back is 0.5."""

    def __init__(self):
        super().__init__()
        self.events, self.pictures_sent = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, first = options or {}, arguments[0] if arguments else None
        if function is aten._local_scalar_dense.default and first.is_meta:
            self.events.append("wait")
            return 0.5
        moving = function.overloadpacket in (aten._to_copy, aten.to)
        if moving and options.get("device") not in (None, first.device):
            if first.is_meta or not options.get("non_blocking"):
                self.events.append("wait")
            if first.is_meta:
                return torch.full(first.shape, 0.5).to(first.dtype)
            self.pictures_sent += len(first) if first.dim() == 4 else 0
        if function in (aten.index.Tensor, aten.index_put_.default) and first.is_meta:
            indices = [index for index in arguments[1] if index is not None]
            if any(index.is_cpu or index.dtype == torch.bool for index in indices):
                self.events.append("wait")
        return function(*arguments, **options)


@pytest.fixture
def bus(monkeypatch):
    monkeypatch.setattr(machine, "choose_device", lambda *_: GPU)
    monkeypatch.setattr("pipeline.training.build.to_onnx", lambda policy: None)
    made, step = Bus(), Adam.descend
    monkeypatch.setattr(Adam, "descend", lambda *given: (step(*given), made.events.append("step")))
    return made


def lean(obs, mask):
    return obs[0][:, 2] > 0


@pytest.mark.parametrize("algo", [f"algo=ppo {SMALL}", f"algo=coma {SMALL}", SAC])
@pytest.mark.parametrize("task", [toy("Hybrid") + MEMORY, toy("Goal"), toy("Crowd"), "imitation"])
@pytest.mark.slow
def test_nothing_waits_between_the_gradient_steps_of_an_update(algo, task, bus):
    if task == "imitation":
        task = "env=gym env.id=CartPole-v1 env.num_envs=16"
        pipeline.record(lean, "demos", *task.split(), episodes=2)
        task += " algo.reward_signals={rnd:true,curiosity:true,gail:{demo_path:demos}}"
        task += " algo.behavioral_cloning={demo_path:demos,num_epoch:1}"
    made, updates = trainer(f"{task} {algo}" + " algo.num_epoch=1" * (algo != SAC)), []
    with bus:
        while len(updates) < 2:
            bus.events.clear()
            made.tick()
            if bus.events.count("step") > 2:
                updates.append(" ".join(bus.events))
    during = updates[-1][updates[-1].index("step") : updates[-1].rindex("step")]
    assert "wait" in updates[-1]  # The metrics and the actions do come back.
    assert "wait" not in during


def test_replay_sends_no_picture_again(bus):
    network = "algo.network.vis_encode_type=fully_connected"
    made = trainer(f"{toy('Picture')} {SAC} {network} algo.steps_per_update=8")
    with bus:
        advance(made, 200)
        bus.pictures_sent, rows = 0, len(learner_of(made).table)
        advance(made, 264)
    # Once to act on, once to keep, and perhaps again when the row has its action.
    assert 1 < bus.pictures_sent / (len(learner_of(made).table) - rows) <= 3


@pytest.fixture
def copying_on_the_host(monkeypatch):
    monkeypatch.setattr(batch, "_ON_THE_HOST", ())
    monkeypatch.setattr(batch, "_ROWS_AT_ONCE", 7)


@pytest.mark.usefixtures("copying_on_the_host")
@pytest.mark.parametrize("ring", [None, 52])
@pytest.mark.parametrize("seed", range(4))
def test_the_copy_on_the_device_follows_the_table(seed, ring):
    table, rng = Table(SPEC, ring), np.random.default_rng(seed)

    def compare(rows):
        names = ("obs_0", "discrete", "mask")
        for name, copy in zip(names, batch.read(table, names, rows, CPU), strict=True):
            np.testing.assert_array_equal(copy, table[name][rows])

    for _ in Lives(seed, ticks=60).feed(table):
        if rng.random() < 0.4:
            compare(rng.permutation(len(table)))
        if not ring and rng.random() < 0.15:
            table.carry_over()
    table.load_state_dict(Lives(seed + 1, ticks=4).table().state_dict())
    compare(slice(None))


@pytest.mark.parametrize("algo", [f"algo=coma {SMALL}", SAC + "algo.buffer_size=300"])
@pytest.mark.slow
def test_learning_from_the_copy_gives_the_same_weights(algo, request):
    def weights():
        made = trainer(f"{toy('Hybrid')} {algo} {MEMORY} algo.reward_signals.curiosity=true")
        return learner_of(advance(made, 540)).policy.state_dict()

    expected = weights()
    request.getfixturevalue("copying_on_the_host")
    torch.testing.assert_close(weights(), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("copying_on_the_host")
def test_a_table_too_large_for_the_device_stays_on_the_host(said):
    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is aten.new_empty.default:
                raise torch.OutOfMemoryError
            return function(*arguments, **options or {})

    table = Lives(0).table()
    with Full():
        batches = [batch.Batch.of(table, slice(None), CPU) for _ in range(2)]
    np.testing.assert_array_equal(batches[1].obs[0], table.obs[0])
    assert said.text.count("do not fit") == 1
