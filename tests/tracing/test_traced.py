"""A traced function does what the function does, or else is left to run as it is."""

import copy
import itertools
import random
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipeline.tracing import elementwise, operators, traced
from pipeline.tracing.traced import Traced

CALLS, SEEN = 0, []


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(traced, "PATIENCE", 2)


@dataclass(slots=True)
class Slots:
    calls: int = 0


class Step:
    """Moves its weights toward `target`."""

    weight, calls = 1.0, 0

    def __init__(self):
        self.weights, self.rng = torch.zeros(3), np.random.default_rng(0)
        self.options, self.table = SimpleNamespace(weight=1.0), {"weight": 1.0}
        self.counter, self.slots, self.layer = itertools.count(), Slots(), nn.Dropout(1.0).eval()

    def step(self, x, rate):
        self.weights.lerp_(self.target(x), rate)
        return {"sum": self.weights.sum(), "fixed": 2.0}

    def target(self, x):
        x = self.layer(x) * getattr(self, "more", 1.0)
        return x * self.weight * self.options.weight * self.table["weight"]


def played(kind, tracing, calls=12, meddle=lambda owner: None):
    global CALLS
    CALLS, SEEN[:], kind.calls, kind.weight, owner = 0, [], 0, 1.0, kind()
    step = Traced(owner.step, "The step") if tracing else owner.step
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    sums = []
    for call in range(calls):
        if call == 8:
            meddle(owner)
        results = step(torch.randn(3), 1 / (call + 2))
        sums.append(float(results["sum"]) + results["fixed"])
    return (torch.tensor(sums), owner.weights, torch.rand(1)), step


def with_target(target):
    return type("Own", (Step,), {"target": target})


@pytest.mark.parametrize(
    "target", [Step.target, lambda self, x: x + torch.randn(3) * torch.empty(3).exponential_()]
)
def test_the_graph_changes_the_state_and_draws_as_the_function_does(target, said):
    results, step = played(with_target(target), True)
    assert_close(results, played(with_target(target), False)[0])
    assert (
        step.obstacle is None
        and [s.runs for s in step._sessions.values()] == [10]
        and not said.text
    )


def counts_on_itself(self, x):
    self.calls += 1
    return x * (self.calls > 7)


def counts_on_its_class(self, x):
    type(self).calls += 1
    return x * (self.calls > 7)


def counts_in_a_global(self, x):
    global CALLS  # noqa: PLW0603
    CALLS += 1
    return x * (CALLS > 7)


def keeps_a_list(self, x):
    SEEN.append(None)
    return x * (len(SEEN) > 7)


def counts_in_a_slot(self, x):
    self.slots.calls += 1
    return x * (self.slots.calls > 7)


def attends_causally(self, x):
    tokens = x.view(1, 1, 3, 1)
    return nn.functional.scaled_dot_product_attention(*[tokens] * 3, is_causal=True).flatten()


def fails_after_a_step(self, x):
    x.sum().item()
    self.weights.add_(1)
    return wants_a_number(self, x)


def wants_a_number(self, x):
    assert torch._C._len_torch_dispatch_stack() == 0
    return x


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (counts_on_itself, "it changes 'calls'"),
        (counts_on_its_class, "it changes 'calls'"),
        (counts_in_a_global, "it changes 'CALLS'"),
        (keeps_a_list, "it changes 'SEEN'"),
        (lambda self, x: x * (self.rng.random() > 0.1), "it changes 'rng'"),
        (lambda self, x: x * (random.random() > 0.3), "it changes 'random'"),
        (lambda self, x: x * (np.random.rand() > 0.3), "it changes 'rand"),
        (lambda self, x: x * (next(self.counter) > 7), "it changes 'counter'"),
        (counts_in_a_slot, "it changes 'calls'"),
        (lambda self, x: x * (time.perf_counter_ns() / 1e30 + 1e-30), "does not do the same"),
        (attends_causally, "no traced form"),
        (fails_after_a_step, "raised AssertionError"),
        (lambda self, x: x if x.sum() > -1 else -x, "test_traced.py, line"),
        (lambda self, x: x * x.numpy().max(), "reads a tensor's value"),
        (lambda self, x: x * max(x.tolist()), "reads a tensor's value"),
        (lambda self, x: x * x[x > 0].sum(), "indexes with a mask"),
        (lambda self, x: x * torch.from_numpy(np.ones(3, np.float32)), "computes with NumPy"),
        (lambda self, x: x.sort().values, "uses sort"),
        (lambda self, x: x.bfloat16().float(), "computes in torch.bfloat16"),
        (lambda self, x: x.mul_(2), "changes an argument"),
        (wants_a_number, "raised AssertionError"),
    ],
)
def test_what_a_graph_cannot_do_runs_plainly_with_one_line(target, reason, said):
    results, _ = played(with_target(target), True)
    assert_close(results, played(with_target(target), False)[0])
    assert said.text.count("The step runs as plain torch") == 1 and reason in said.text


@pytest.mark.parametrize(
    "meddle",
    [
        lambda owner: setattr(owner, "weight", 3.0),
        lambda owner: setattr(type(owner), "weight", 3.0),
        lambda owner: setattr(owner.options, "weight", 3.0),
        lambda owner: owner.table.update(weight=3.0),
        lambda owner: setattr(owner, "weights", torch.ones(3)),
        lambda owner: setattr(owner.weights, "data", torch.ones(3)),
        lambda owner: owner.weights.fill_(5),
        lambda owner: owner.layer.train(),
        lambda owner: setattr(owner, "layer", nn.Tanh()),
        lambda owner: setattr(owner, "more", 3.0),
        lambda owner: setattr(owner, "target", torch.neg),
        lambda owner: setattr(type(owner), "target", lambda self, x: -x),
    ],
)
def test_a_change_between_two_calls_counts_at_once(meddle):
    results, step = played(with_target(Step.target), True, meddle=meddle)
    assert_close(results, played(with_target(Step.target), False, meddle=meddle)[0])
    assert step._sessions


def test_a_hook_that_is_added_later_is_found_at_the_next_check(monkeypatch, said):
    def hook(owner):
        owner.layer.register_forward_hook(lambda layer, inputs, output: -output)

    monkeypatch.setattr(traced, "_CHECK_EVERY", 8)
    played(with_target(Step.target), True, meddle=hook)
    assert "runs as plain torch" in said.text


@pytest.mark.parametrize("stop", [4, 10, 30])
def test_a_value_that_keeps_changing_ends_tracing_at_the_same_call_across_a_resume(stop):
    def last_traced_call(stop):
        owner = Step()
        step = Traced(owner.step, None)
        for call in range(40):
            if call == stop:
                state, step = step.state_dict(), Traced(owner.step, None)
                step.load_state_dict(state)
            owner.weight = float(call)
            step(torch.ones(3), 0.5)
            if step.obstacle:
                return call
        return None

    assert last_traced_call(stop) == last_traced_call(None) == 19


def test_an_argument_of_an_unknown_kind_is_never_taken_for_a_constant():
    step = Traced(lambda x, k: {"sum": x.sum() * k["k"]}, None, patience=0)
    assert [float(step(torch.ones(1), {"k": k})["sum"]) for k in (1, 1, 1, 2)] == [1, 1, 1, 2]


@pytest.mark.parametrize(("name", "wrong"), [("sum", "'sum'"), ("lerp", "gradient step")])
def test_a_wrong_translation_is_caught_before_it_is_used(name, wrong, monkeypatch, said):
    if name == "sum":
        monkeypatch.setitem(operators.RULES, "sum", operators.RULES["mean"])
    else:
        monkeypatch.setitem(elementwise.ELEMENTWISE, "lerp", lambda x, end, weight: x * 2)
        monkeypatch.setattr(traced, "_RESULT_ERROR", np.inf)
    assert_close(played(Step, True)[0], played(Step, False)[0], rtol=0, atol=0)
    assert wrong in said.text


def test_ctrl_c_during_a_recording_is_not_taken_for_the_functions_doing():
    def interrupted(self, x):
        signal.raise_signal(signal.SIGINT)
        return x

    before = signal.signal(signal.SIGINT, lambda number, frame: SEEN.append(number))
    try:
        assert played(with_target(interrupted), True)[1].obstacle is None and SEEN
    finally:
        signal.signal(signal.SIGINT, before)


@dataclass
class Rollout:
    any_length = True
    values: torch.Tensor


def test_one_graph_reads_rows_of_a_table_of_any_length():
    def function(table, rows):
        return {"sum": table.values[torch.from_numpy(rows)].sum()}

    step = Traced(function, "It")
    for length in range(3, 12):
        arguments = Rollout(torch.randn(length, 2)), np.array([length - 1, 0])
        assert_close(torch.as_tensor(step(*arguments)["sum"]), function(*arguments)["sum"])
        step.release()
    assert len(step._sessions) == 1


@pytest.mark.parametrize(
    "use", [torch.mean, lambda x: x[torch.tensor([0])] / len(x), lambda x: x[:, torch.tensor([0])]]
)
def test_any_other_use_of_such_a_table_runs_plainly(use):
    step = Traced(lambda table: {"sum": use(table.values).sum()}, "It", patience=0)
    for length in (3, 3, 3, 5):
        values = torch.ones(length, 2)
        assert step(Rollout(values))["sum"] == use(values).sum()
    assert "whole rollout" in step.obstacle


def test_only_shapes_that_keep_coming_get_a_graph(said):
    step = Traced(lambda x: {"sum": x.sum()}, "It")
    for length in [1, 2, 1, 3, 1, 2, 1]:
        assert step(torch.ones(length))["sum"] == length
    assert len(step._sessions) == 1 and not said.text
    for length in range(600):
        step(torch.ones(length))
    assert "shapes of its batches keep changing" in said.text


def test_a_copy_reads_its_own_weights():
    class Net(nn.Linear):
        def step(self, x):
            return {"y": self(x).detach()}

    first = Net(2, 2)
    first.traced, x = Traced(first.step, "It", patience=0), torch.ones(1, 2)
    first.traced(x)
    second = copy.deepcopy(first)
    second.bias.data += 1
    assert_close(second.traced(x)["y"], first.traced(x)["y"] + 1)
