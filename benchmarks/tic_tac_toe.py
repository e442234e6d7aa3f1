"""The exact chance that a self-play bot loses to a random player, from the whole game tree.

python benchmarks/tic_tac_toe.py [algo.beta=0.005] ... [--seeds 0 1 2]
"""

import argparse
from functools import cache

import numpy as np

import pipeline
from common import BARE, scratch, trained
from pipeline.api import TrainedPolicy

Board = tuple[int, ...]  # 1 for the side to move, -1 for the other, and 0 for a free square
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def chance_of_losing(policy: TrainedPolicy) -> float:
    """With its likeliest moves, as the mean of moving first and second."""

    @cache
    def chance(board: Board, bot_moves: bool) -> float:
        if any(all(board[square] == -1 for square in line) for line in LINES):
            return float(bot_moves)
        squares = np.array(board)
        moves = np.flatnonzero(squares == 0)
        if not len(moves):
            return 0.0
        if bot_moves:
            planes = np.stack([squares == 1, squares == -1], 1)
            obs = planes.reshape(1, *policy.spec.sensors[0].shape)
            moves = policy.act(obs, squares[None] == 0).discrete[0]
        boards = [tuple(-1 if i == move else -x for i, x in enumerate(board)) for move in moves]
        return sum(chance(each, not bot_moves) for each in boards) / len(boards)

    return (chance((0,) * 9, True) + chance((0,) * 9, False)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        with scratch() as folder:
            line = " ".join(["preset=tic_tac_toe", BARE, *options.overrides, f"seed={seed}"])
            run = trained(line, folder)
            losses = 1000 * chance_of_losing(pipeline.load_policy(run["folder"]))
        print(f"seed {seed}: {losses:.1f} losses in 1,000; findings {run['findings']}", flush=True)


if __name__ == "__main__":
    main()
