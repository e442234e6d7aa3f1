"""Tasks whose soft values can be worked out by hand."""

import numpy as np

from pipeline.data.specs import ActionSpec, BehaviorSpec, Sensor
from pipeline.data.step import TERMINATED
from toys import Endless, vector_spec


class Unpaid(Endless):
    def pay(self, actions):
        return 0.0


class UnpaidDial(Unpaid):
    spec = vector_spec(1, continuous=1)


class Seventeen(Unpaid):
    length = 17


class Camera(Unpaid):
    spec = BehaviorSpec((Sensor("eye", (3, 84, 84), "image", "uint8"),), ActionSpec(0, (2,)))

    def observe(self):
        return [self.rng.integers(256, size=(self.count, 3, 84, 84), dtype=np.uint8)]


class Dial(Endless):
    """Two numbers to copy, which change at every step of an episode that terminates."""

    spec, ending = vector_spec(2, continuous=2), TERMINATED

    def draw(self):
        return self.rng.uniform(-1, 1, (self.count, 2)).astype(np.float32)

    def observe(self):
        return [self.secret]

    def pay(self, actions):
        shown, self.secret = self.secret, self.draw()
        return -abs(actions.continuous - shown).sum(1)


class Narrowing(Endless):
    """Three choices are legal, then two, then one, and so on."""

    spec = vector_spec(1, branches=(3,))

    def mask(self):
        return np.tile(np.arange(3) < 3 - self.clock % 3, (self.count, 1))


class NarrowingToAnEnd(Narrowing):
    ending = TERMINATED


class MostlyForced(Narrowing):
    """On nine steps of ten only one choice is legal."""

    length = 10

    def mask(self):
        return np.tile([True, self.clock == 5, self.clock == 5], (self.count, 1))
