"""Tiny tasks, each of which needs one feature. They use the public protocol only."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.state import Stateful
from pipeline.data.step import ACTIVE, TERMINATED, TRUNCATED, Step
from pipeline.envs.protocol import Statistic, Tick


def vector_spec(size, continuous=0, branches=()):
    return BehaviorSpec((Sensor("vector", (size,)),), ActionSpec(continuous, branches))


class Solo(Stateful):
    """One agent in each arena, and episodes of `length` ticks that all end together."""

    saved = ("rng", "clock", "secret")
    length, ending = 1, TERMINATED
    spec = vector_spec(1, branches=(2,))

    def __init__(self, settings, launch):
        self.count, self.kwargs = settings.num_envs, settings.kwargs
        self.rng, self.specs = np.random.default_rng(launch.seed), {"Toy": self.spec}
        self.slots, self.parameters, self.told = np.arange(self.count), {}, []
        self.clock, self.secret = 0, np.zeros(self.count)

    def draw(self):
        return self.rng.integers(2, size=self.count)

    def observe(self):
        return [np.ones((self.count, 1), np.float32)]

    def mask(self):
        return None

    def pay(self, actions):
        return 1.0

    def set_parameters(self, parameters):
        self.parameters = parameters
        self.told.append({name: sampler.mean_value() for name, sampler in parameters.items()})

    def reset(self):
        self.clock, self.secret = 0, self.draw()
        return Tick({"Toy": Step.of(self.slots, self.observe(), mask=self.mask())}, 0)

    def step(self, actions):
        reward = self.pay(actions["Toy"])
        self.clock += 1
        status = self.ending if self.clock == self.length else ACTIVE
        steps = [Step.of(self.slots, self.observe(), reward, status, mask=self.mask())]
        if status:
            steps.append(self.reset().steps["Toy"])
        return Tick({"Toy": Step.join(steps)}, self.count)

    def close(self):
        pass


def one_hot(indices, size):
    return np.eye(size, dtype=np.float32)[indices]


class Endless(Solo):
    """1 for every step, cut off after five, with no clock to see."""

    length, ending = 5, TRUNCATED


class Mortal(Endless):
    ending = TERMINATED


class Hybrid(Solo):
    """Echo a bit in two branches and as a number in 10..20. A masked choice would pay most."""

    spec = BehaviorSpec((Sensor("vector", (2,)),), ActionSpec(1, (2, 3), (10.0,), (20.0,)))

    def observe(self):
        return [one_hot(self.secret, 2)]

    def mask(self):
        return np.tile([True, True, True, True, False], (self.count, 1))

    def pay(self, actions):
        assert (actions.discrete[:, 1] != 2).all()
        assert (abs(actions.continuous - 15) <= 5).all()
        near = 1 - abs(actions.continuous[:, 0] - (12 + 6 * self.secret)) / 6
        right = actions.discrete == np.stack([self.secret, 1 - self.secret], 1)
        return (near + right.sum(1)) / 3


class Aim(Solo):
    spec = vector_spec(1, continuous=1)

    def draw(self):
        return self.rng.uniform(-0.7, 0.7, self.count)

    def observe(self):
        return [self.secret[:, None].astype(np.float32)]

    def pay(self, actions):
        return 1 - abs(actions.continuous[:, 0] - self.secret)


class Echo(Solo):
    spec = vector_spec(2, branches=(2,))

    def observe(self):
        return [one_hot(self.secret, 2)]

    def pay(self, actions):
        return actions.discrete[:, 0] == self.secret


class Forbidden(Echo):
    """Has a third choice, which is masked."""

    spec = vector_spec(2, branches=(3,))

    def mask(self):
        return np.tile([True, True, False], (self.count, 1))

    def pay(self, actions):
        assert (actions.discrete != 2).all()
        return super().pay(actions)


class Offset(Echo):
    """The bit is hidden far from zero."""

    def observe(self):
        return [1000 + one_hot(self.secret, 2)]


class Recall(Echo):
    """The bit shows only at the first of four steps, and is asked for at the last."""

    length = 4

    def observe(self):
        return [one_hot(self.secret, 2) * (self.clock == 0)]

    def pay(self, actions):
        return super().pay(actions) * (self.clock == 3)


class Picture(Echo):
    spec = BehaviorSpec((Sensor("eye", (2, 6, 6), "image", "uint8"),), ActionSpec(0, (2,)))

    def observe(self):
        image = np.zeros((self.count, 2, 6, 6), np.uint8)
        image[self.slots, self.secret] = 255
        return [image]


class Crowd(Echo):
    """One of several entities is marked, and holds the bit."""

    spec = BehaviorSpec((Sensor("others", (4, 3), "entities"),), ActionSpec(0, (2,)))

    def observe(self):
        rows = np.zeros((self.count, 4, 3), np.float32)
        rows[:, :3, 0], rows[:, :3, 2] = 1, self.rng.choice([-1, 1], (self.count, 3))
        rows[:, 0, 1], rows[:, 0, 2] = 1, 2 * self.secret - 1
        order = self.rng.permuted(np.tile(np.arange(4), (self.count, 1)), axis=1)
        return [np.take_along_axis(rows, order[..., None], 1)]


class Goal(Solo):
    """Echo the bit or its opposite, as the goal says."""

    spec = BehaviorSpec((Sensor("bit", (2,)), Sensor("goal", (2,), goal=True)), ActionSpec(0, (2,)))

    def draw(self):
        return self.rng.integers(4, size=self.count)

    def observe(self):
        return [one_hot(self.secret % 2, 2), one_hot(self.secret // 2, 2)]

    def pay(self, actions):
        return actions.discrete[:, 0] == (self.secret % 2) ^ (self.secret // 2)


class Corridor(Solo):
    """Only twelve steps right in a row would pay, and a step left goes back to the start."""

    length, ending = 12, TRUNCATED
    spec = vector_spec(13, branches=(2,))

    def draw(self):
        return np.zeros(self.count, np.int64)

    def observe(self):
        return [one_hot(self.secret, 13)]

    def pay(self, actions):
        self.secret = (self.secret + 1) * actions.discrete[:, 0]
        return self.secret == 12


class Graded(Solo):
    """Pays 1 if `level`, as it was when the episode began, is at most 5. Reports that level."""

    saved = (*Solo.saved, "level")
    length, level = 3, 0.0

    def reset(self):
        self.level = self.parameters["level"].mean_value() if self.parameters else 0.0
        return super().reset()

    def pay(self, actions):
        return float(self.clock == self.length - 1 and self.level <= 5)

    def step(self, actions):
        level, tick = self.level, super().step(actions)
        if self.clock == 0:
            tick.statistics.append(Statistic("Played", np.full(self.count, level), self.slots))
        return tick


class Chatty(Echo):
    def pay(self, actions):
        print("The game prints as it plays.", flush=True)
        return super().pay(actions)


class Faulty(Graded):
    """Goes wrong at `tick`, as `fault` says. With `once`, only while that file is absent."""

    ticks = 0

    def step(self, actions):
        self.ticks += 1
        tick = super().step(actions)
        if self.ticks == self.kwargs["tick"]:
            for fault in self.kwargs["fault"].split("+"):
                try:
                    if self.kwargs.get("once"):
                        Path(f"{fault}.happened").touch(exist_ok=False)
                except FileExistsError:
                    continue
                return self.fail(fault, tick)
        return tick

    def fail(self, fault, tick):
        step = tick.steps["Toy"]
        match fault:
            case "observation":
                step.obs[0][0] = np.nan
            case "reward":
                step.reward[0] = np.inf
            case "huge":
                step.reward[:] = 1e38
            case "crash":
                os._exit(7)
            case "exit":
                sys.exit(0)
            case "kill":
                signal.raise_signal(signal.SIGKILL)
            case "preempt":
                signal.raise_signal(signal.SIGUSR2)
            case "hang":
                Path("hanging").touch()
                time.sleep(600)
            case "raise":
                raise RuntimeError("the game broke")
        return tick


class Sacrifice(Solo):
    """Two in a group. At once, the first may die at a cost; then the group wins a step later."""

    spec = vector_spec(4, branches=(2,))

    def report(self, arenas, seat, status=ACTIVE, reward=0.0, group_reward=0.0):
        senses = np.zeros((len(arenas), 4), np.float32)
        senses[:, seat], senses[:, 2], senses[:, 3] = 1, self.clock, self.secret[arenas]
        slots = 2 * arenas + seat
        return Step.of(slots, [senses], reward, status, group=arenas, group_reward=group_reward)

    def reset(self):
        self.clock, self.secret = 0, np.zeros(self.count, bool)
        return Tick({"Toy": Step.join([self.report(self.slots, seat) for seat in (0, 1)])}, 0)

    def step(self, actions):
        self.clock += 1
        if self.clock == 1:
            self.secret = actions["Toy"].discrete[: self.count, 0] == 1
            steps = [self.report(self.slots, 0, self.secret * TERMINATED, -0.1 * self.secret)]
            return Tick({"Toy": Step.join([*steps, self.report(self.slots, 1)])}, self.count)
        steps = [self.report(self.slots[~self.secret], 0, TERMINATED)]
        steps.append(self.report(self.slots, 1, TERMINATED, group_reward=self.secret))
        return Tick({"Toy": Step.join([*steps, self.reset().steps["Toy"]])}, self.count)


class SacrificeBetweenDecisions(Sacrifice):
    """As with a DecisionPeriod in Unity: the death comes in a tick of its own."""

    held = None

    def step(self, actions):
        if self.held is not None:
            step, self.held = self.held, None
            return Tick({"Toy": step}, 0)
        tick = super().step(actions)
        if self.clock == 1 and (step := tick.steps["Toy"]).ended:
            tick.steps["Toy"], self.held = step[: step.ended], step.deciding
        return tick


class SacrificeByLatecomers(Sacrifice):
    """The two are put in their group only after their first decision."""

    def report(self, *arguments, **more):
        step = super().report(*arguments, **more)
        step.group = step.group if self.clock else self.count + step.slot
        return step


class Tide(Solo):
    """The population goes 3, 0, 5, 0 and round again. Each life lasts two steps."""

    def reset(self):
        self.clock = -1
        return self.step({})

    def step(self, actions):
        self.clock += 1
        phase, slots = self.clock % 4, np.arange(5 if self.clock // 4 % 2 else 3)
        senses = [np.ones((len(slots), 1), np.float32)]
        step = Step.of(slots, senses, 1.0, TERMINATED if phase == 2 else ACTIVE, group=0)
        return Tick({} if phase == 3 else {"Toy": step}, 1)


class Duel(Solo):
    """Two teams choose for three steps, and the higher total wins. `names` are their behaviours.

    With `rigged`, team 0 wins 80% whatever is done, and both get a negative last reward.
    """

    names, spec = ("Toy", "Toy"), vector_spec(2, branches=(3,))

    def __init__(self, settings, launch):
        super().__init__(settings, launch)
        self.specs = dict.fromkeys(self.names, self.spec)

    def report(self, status=ACTIVE, reward=(0.0, 0.0), outcome=(None, None)):
        steps = {name: [] for name in self.names}
        for team, name in enumerate(self.names):
            senses = [one_hot(np.full(self.count, team), 2)]
            more = {"arena": self.slots, "team": team, "outcome": outcome[team]}
            steps[name].append(Step.of(2 * self.slots + team, senses, reward[team], status, **more))
        return steps

    def reset(self):
        self.clock, self.secret = 0, np.zeros(self.count)
        return Tick({name: Step.join(parts) for name, parts in self.report().items()}, 0)

    def step(self, actions):
        chosen = np.concatenate([actions[name].discrete[:, 0] for name in self.specs])
        self.secret = self.secret + chosen[: self.count] - chosen[self.count :]
        self.clock += 1
        steps = self.report()
        if self.clock == 3:
            lead, won = np.sign(self.secret), 1.0 * (self.rng.random(self.count) < 0.8)
            ends = self.report(TERMINATED, (lead, -lead))
            if rigged := self.kwargs.get("rigged"):
                stated = (won, 1 - won) if rigged == "stated" else (None, None)
                ends = self.report(TERMINATED, (-1.0, -1.0), stated)
            steps = {name: ends[name] + steps[name] for name in steps}
            self.reset()
        return Tick({name: Step.join(parts) for name, parts in steps.items()}, self.count)


class Uneven(Duel):
    names = ("Striker?team=0", "Keeper")


class Doubles(Solo):
    """Two against two, in teams 0 and 4. Team 0 always wins, and only its `scorer` is paid."""

    def report(self, status=ACTIVE):
        slots = np.arange(4 * self.count)
        reward = (slots % 4 == self.kwargs["scorer"]) * (status != ACTIVE)
        group = slots // 2 if self.kwargs["grouped"] else slots
        more = {"group": group, "arena": slots // 4, "team": 4 * (slots // 2 % 2)}
        return Step.of(slots, [np.ones((len(slots), 1), np.float32)], reward, status, **more)

    def reset(self):
        return Tick({"Toy": self.report()}, 0)

    def step(self, actions):
        return Tick({"Toy": Step.join([self.report(TERMINATED), self.report()])}, self.count)


def echo(obs, mask):
    """An expert at Echo, and at the first step of Recall."""
    return obs[0].argmax(axis=1)


def aim(obs, mask):
    return obs[0]


def highest(obs, mask):
    return np.full(len(obs[0]), 2)


class Slow(Echo):
    """It leaves the processor to whatever else a test has started."""

    def pay(self, actions):
        time.sleep(0.005)
        return super().pay(actions)


class Privileged(Solo):
    """Pays a bit that only the critic can see, whatever the agent does."""

    spec = BehaviorSpec(
        (Sensor("nothing", (1,)), Sensor("state", (2,), role="critic")), ActionSpec(1)
    )

    def observe(self):
        return [np.ones((self.count, 1), np.float32), 10 + one_hot(self.secret, 2)]

    def pay(self, actions):
        return self.secret


class LuringCorridor(Corridor):
    """A step left pays a little, so a learner that follows the reward alone stays at the start."""

    def pay(self, actions):
        super().pay(actions)
        return 0.01 * (self.secret == 0)


class Bribed(Echo):
    """The game counts right answers. `bribe` pays for the third choice, which is never right."""

    spec = vector_spec(2, branches=(3,))

    def pay(self, actions):
        given = self.parameters.get("bribe")
        bribe = given.mean_value() if given else self.kwargs.get("bribe", 0)
        self.right = (actions.discrete[:, 0] == self.secret).astype(float)
        return self.right + bribe * (actions.discrete[:, 0] == 2)

    def step(self, actions):
        tick = super().step(actions)
        tick.statistics.append(Statistic("Game/Right", self.right, self.slots))
        return tick


class Ragged(Solo):
    """Arena 0 never ends. The others' episodes take one tick, and each is a statistic."""

    def step(self, actions):
        others = self.slots[1:]
        steps = [
            Step.of(others, [np.ones((len(others), 1), np.float32)], 1.0, TERMINATED),
            Step.of(self.slots, self.observe()),
        ]
        return Tick({"Toy": Step.join(steps)}, self.count, [Statistic("Arena", others, others)])
