"""The player, with scenes and faults that only the tests need. ODD names the fault."""

import dataclasses
import math
import os
import random
import struct
import sys
import time
import uuid

import player
import scenes
import wire

ODD = os.environ.get("ODD", "")
ECHO = uuid.UUID(int=77)


class Late(scenes.Reach):
    """A second behaviour joins after a while."""

    ticks = 0

    def step(self, actions):
        self.ticks += 1
        late = scenes.Info("../Late?team=3", 1000 + self.index, [scenes.vector([1.0])])
        return super().step(actions) + [late] * (self.ticks > 20)


class Slow(scenes.Reach):
    def step(self, actions):
        time.sleep(0.01)
        return super().step(actions)


class Seventh(scenes.Reach):
    def info(self, **outcome):
        return dataclasses.replace(super().info(**outcome), behavior="Reach?team=7")


class Gate(scenes.Area):
    """Two behaviours in one group: a porter pays 0.1, so that a runner earns 1.

    The runner also has a sensor that is meant for critics, and is registered a decision late.
    """

    branches = (2,)

    def infos(self, group, rewards=(0.0, 0.0), **outcome):
        seen = [scenes.vector([self.clock], "map"), scenes.vector([0.0, 1.0])]
        return [
            scenes.Info("Porter?team=0", self.id, [scenes.vector([self.clock])], rewards[0], group=self.index + 1, **outcome),
            scenes.Info("Runner?team=0", 1000 + self.id, seen, rewards[1], group=group, **outcome),
        ]  # fmt: skip

    def reset(self):
        self.clock = 0
        return self.infos(0)

    def step(self, actions):
        self.clock += 1
        if self.clock == 1:
            return self.infos(self.index + 1)
        paid = actions[self.id].discrete[0]
        return self.infos(self.index + 1, (-0.1 * paid, paid), done=True) + self.reset()


class Camera(scenes.Recall):
    """Recall, beside an uncompressed grey picture of noise, whose side ODD gives."""

    def info(self, shown=-1, **outcome):
        info, side = super().info(shown, **outcome), int(ODD)
        noise = {"data": [random.random() for _ in range(side * side)]}
        picture = dict(shape=[1, side, side], floats=noise, dimensions=[1, 2, 2], name="camera")
        return dataclasses.replace(info, observations=[picture, *info.observations])


class Grown(scenes.Reach):
    """Reach with a new sensor, which sorts first, and two more floats."""

    def info(self, **outcome):
        info, noise = super().info(**outcome), [random.gauss(0, 1) for _ in range(5)]
        old = scenes.vector(info.observations[0]["floats"]["data"] + noise[:2])
        return dataclasses.replace(info, observations=[scenes.vector(noise[2:], "rays"), old])


class OddPlayer(player.Player):
    heard = b""

    def exchange(self, message):
        due = self.decisions > 300
        agents = [agent for entry in message.output.report.agents for agent in entry.value.value]
        if ODD == "exit":
            print("Cannot open the display", flush=True)
            sys.exit(3)
        if ODD == "absent" or (ODD == "hang" and due):
            time.sleep(600)
        if ODD == "version":
            message.output.hello.protocol = "2.0.0"
        if ODD.startswith("package") and message.output.hello.package:
            message.output.hello.package = ODD.split()[1]
        if ODD == "malformed" and due:
            # With the player's own options, this channel shares its connection.
            address, options = (
                f"localhost:{self.options.mlagents_port}",
                [("grpc.enable_http_proxy", 0)],
            )
            channel = player.grpc.insecure_channel(address, options)
            channel.unary_unary(wire.EXCHANGE)(b"\xff\xff\xff")
        if ODD == "stop" and due:
            self.call(wire.Message(header={"status": 400}))
            sys.exit()
        if ODD == "large" and due:
            message.output.report.side_channel = (
                ECHO.bytes_le + struct.pack("<i", 5 << 20) + bytes(5 << 20)
            )
        if ODD == "shape" and due:
            agents[-1].observations[0].CopyFrom(
                type(agents[0].observations[0])(**scenes.vector([1.0]))
            )
        if ODD == "nan" and due:
            agents[0].observations[0].floats.data[0] = math.nan
        if ODD == "echo" and ECHO.bytes_le in self.heard:
            message.output.report.side_channel = self.heard[self.heard.index(ECHO.bytes_le) :]
        reply = super().exchange(message)
        self.heard = reply.orders.side_channel
        return reply


if __name__ == "__main__":
    player.Player = OddPlayer
    odd = (Late, Slow, Seventh, Gate, Camera, Grown)
    player.main(scenes.SCENES | {scene.__name__.lower(): scene for scene in odd})
