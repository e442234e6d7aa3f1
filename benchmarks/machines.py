"""How well a run uses its machine, and more machines. Keep the machine idle.

    python benchmarks/machines.py [overlap] [ray] [capacity] ... [--repeats N]

Ray's row needs Linux, since it runs in a network namespace that has nothing but loopback.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections import deque

import psutil

from common import (
    FEW_UPDATES,
    HERE,
    OFFLINE,
    PLAYER,
    scratch,
    settings_of,
    spread,
    trained,
    trainer_of,
)
from pipeline.envs.protocol import EnvContext
from pipeline.runs.journal import curves
from pipeline.training.asynchronous import Asynchronous, Link
from pipeline.training.remote import RemoteCollector, Request, Segment

Figures = dict[str, float]


def overlap(seed: int) -> tuple[Figures, Figures]:
    """`reach-sac` at 0.5 ms a decision: lockstep, and then with `threaded: true`."""

    def run(threaded: bool) -> Figures:
        with scratch() as folder:
            (more := folder / "more.yaml").write_text(
                f"behaviors: {{Reach: {{threaded: {threaded}}}}}"
            )
            sys.path.append(str(PLAYER))
            from race import race

            trainer = f"{sys.executable} -m pipeline.learn {more}"
            seen = race(
                trainer, PLAYER / "configs/reach-sac.yaml", "reach", seed=seed, decision_ms=0.5
            )
        return {"steps/s": seen["decisions_per_second"], "score": seen["final_score"]}

    return run(False), run(True)


def on_ray(seed: int) -> tuple[Figures, Figures]:
    """One collector, and then eight, each with 16 CartPoles that take 1 ms a decision."""
    line = (
        f"{OFFLINE} algo=ppo env=gym env.id=CartPole-v1 env._target_=slow_games.make rollout=ray "
        "ray.cpus=0.25 evaluation={interval:4096,final_episodes:0,deterministic:true} threads=1 "
        f"summary_freq=4096 seed={seed} "
        f"{FEW_UPDATES} algo.learning_rate=1e-3 "
        "algo.learning_rate_schedule=constant algo.beta_schedule=constant"
    )

    def run(more: str) -> Figures:
        with scratch() as folder:
            points = curves(trained(f"{line} {more}", folder)["folder"])
        rates = [rate for _, rate in points["Time/Steps per Second"]]
        solved = next(step for step, score in points["Evaluation/Return"] if score >= 475)
        # The second half, since the collectors come up one by one.
        return {"steps/s": statistics.median(rates[len(rates) // 2 :]), "steps to 475": solved}

    return run("ray.collectors=1 evaluation.target=475"), run("ray.collectors=8 max_steps=2e5")


class Wired(Asynchronous):
    """A collector whose own time is left out, with a count of the bytes in each direction."""

    least_steps = 128

    def __init__(self, line: str) -> None:
        settings = settings_of(f"{line} device=cpu")
        super().__init__(trainer_of(settings), settings.env.build(EnvContext(0)))
        self._collector = RemoteCollector(self.env, self.trainer.may_team, 0)
        self._requests: deque[bytes] = deque()
        self.playing_seconds, self.sent, self.received = 0.0, 0, 0
        self.ask(self.connect(0))

    def send(self, link: Link, request: Request) -> None:
        self._requests.append(pickle.dumps(request))
        self.sent += len(self._requests[-1])

    def next_segment(self) -> tuple[Link, Segment]:
        began = time.perf_counter()
        message = pickle.dumps(self._collector.play(pickle.loads(self._requests.popleft())))
        self.playing_seconds += time.perf_counter() - began
        self.received += len(message)
        return self.links[0], pickle.loads(message)


def capacity() -> None:
    """The learner alone, with no game to wait for. Its memory shows whether anything piles up."""
    gym = f"algo=ppo {FEW_UPDATES} env=gym env.id="
    for name, line, steps in [
        ("ppo, vectors", f"{gym}CartPole-v1", 200_000),
        ("coma, the dungeon", "algo=coma curriculum=none", 50_000),
        ("ppo, 4x84x84 images", f"{gym}ale_py:ALE/Pong-v5", 4096 * 2),
    ]:
        rollout, memory = Wired(line), []
        began = time.perf_counter()
        for share in (0.5, 1):
            while rollout.trainer.steps < share * steps:
                rollout.tick()
            memory.append(psutil.Process().memory_info().rss >> 20)
        rate = steps / (time.perf_counter() - began - rollout.playing_seconds)
        print(
            f"capacity, {name}: {rate:,.0f} steps/s; {rollout.received / steps:,.0f} bytes a step "
            f"in and {rollout.sent / steps:,.0f} out; {memory[0]} MB halfway, then {memory[1]}",
            flush=True,
        )


def compare(name: str, repeats: int) -> None:
    measure = {"overlap": overlap, "ray": on_ray}[name]
    pairs = [measure(seed) for seed in range(repeats)]
    print(f"{name}: {spread([b['steps/s'] / a['steps/s'] for a, b in pairs])} times the steps/s")
    for side, results in zip(("before", "after"), zip(*pairs, strict=True), strict=True):
        figures = (f"{key} {spread([r[key] for r in results], '.5g')}" for key in results[0])
        print(f"  {side}: {', '.join(figures)}", flush=True)


def main() -> None:
    sys.path.append(str(PLAYER.parent))
    import ray_nodes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["overlap", "ray", "capacity"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    repeats = f"--repeats={options.repeats}"
    for row in options.rows:
        if row == "capacity":
            capacity()
        elif row != "ray":
            compare(row, options.repeats)
        elif not ray_nodes.isolated():
            again = [sys.executable, __file__, row, repeats]
            subprocess.run(["unshare", "--net", "--map-root-user", *again], check=True)
        else:
            os.environ["PYTHONPATH"] = str(HERE)
            with ray_nodes.cluster(head_cpus=1) as node:
                node(cpus=1)
                compare(row, options.repeats)


if __name__ == "__main__":
    main()
