"""One self-contained page that explains a model's play. Whatever was played, it is under 12 MB."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from pipeline.data.arrays import Array
from pipeline.explanation.decisions import Decisions, action_columns, decisions_of
from pipeline.explanation.playing import Played, as_jpeg
from pipeline.explanation.reliance import reliance
from pipeline.system.files import write_text

# The limits on what is shown. Frames have so many bytes in each episode.
_BEHAVIORS, _AGENTS, _POINTS, _FRAMES, _FRAME_BYTES = 4, 8, 400, 120, 500_000
_INPUTS, _STATISTICS, _REWARDS, _MOMENTS, _ACTION_PARTS, _LETTERS = 12, 24, 6, 3, 6, 80
_NUMBERS = ("value", "baseline", "advantage", "probability")


def write_page(path: Path, played: Played, title: str, about: str, findings: Sequence[str]) -> None:
    names = list(played.records)
    shown = [decisions_of(name, played.records[name]) for name in names[:_BEHAVIORS]]
    statistics = {name: fmean(values) for name, values in played.evaluation.statistics.items()}
    sections = [_section(decisions, played.frames) for decisions in shown]
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=title,
        about=about,
        findings=findings,
        statistics=_listed(statistics),
        sections=sections,
        left_out=len(names) - len(shown),
    )
    write_text(path, page)


def _section(decisions: Decisions, frames: dict[int, bytes]) -> dict[str, Any]:
    returns = decisions.frame.groupby("episode")["episode_return"].first()
    lengths = decisions.frame.groupby("episode")["time"].max()
    # Many games pay the same for every win. The sooner a reward comes, the more it is worth.
    order = returns.index[np.lexsort((-lengths * np.sign(returns), returns))]
    chosen = {"Best": order[-1], "Typical": order[len(order) // 2], "Worst": order[0]}
    rng = np.random.default_rng(0)
    members = decisions.members[:_BEHAVIORS]
    return {
        "name": _short(decisions.name),
        "count": len(returns),
        "mean": returns.mean(),
        "rewards": _rewards(decisions.frame, len(returns)),
        "inputs": {_short(m.name): _listed(reliance(m, rng))[:_INPUTS] for m in members},
        "episodes": [_episode(decisions, *each, frames) for each in chosen.items()],
    }


def _rewards(frame: pd.DataFrame, episodes: int) -> list[dict[str, Any]]:
    """The sizes of reward that count most. In most games, each size has one cause."""
    # Every member that is there has a copy of its group's reward.
    shared = frame[frame["group_reward"] != 0].drop_duplicates(["episode", "time"])["group_reward"]
    paid = pd.concat([frame["reward"][frame["reward"] != 0], shared]).astype(float)
    sizes = paid.groupby(paid.map(_to_two_digits)).agg(["size", "sum"])
    sizes = sizes.loc[sizes["sum"].abs().sort_values(ascending=False).index] / episodes
    if len(sizes) > _REWARDS + 1:
        sizes = pd.concat([sizes[:_REWARDS], sizes[_REWARDS:].sum().to_frame("others").T])
    return [
        {"size": size, "times": times, "total": total} for size, times, total in sizes.itertuples()
    ]


def _to_two_digits(reward: float) -> str:
    """1234 is "1200", and not "1.2e+03"."""
    rounded = float(f"{reward:.2g}")
    return f"{rounded:g}"


def _episode(
    decisions: Decisions, kind: str, number: int, frames: dict[int, bytes]
) -> dict[str, Any]:
    frame = decisions.frame[decisions.frame["episode"] == number]
    frame = frame.reindex(columns=frame.columns.union(_NUMBERS, sort=False))
    stake = frame["advantage"].abs().groupby(frame["agent"]).max().fillna(0)
    shown = frame[frame["agent"].isin(stake.nlargest(_AGENTS).index)]
    statistics = decisions.record.statistics[decisions.episodes[number]]

    def moments(sign: int) -> list[dict[str, Any]]:
        own = shown[sign * shown["advantage"] > 0]
        top = own.loc[(sign * own["advantage"]).nlargest(_MOMENTS).index]
        return [
            {"time": int(row.time), "agent": int(row.agent), "advantage": _plain(row.advantage)}
            for row in top.itertuples()
        ]

    return {
        "kind": kind,
        "return": _plain(frame["episode_return"].iloc[0]),
        "length": int(frame["time"].max()) + 1,
        "agents": [_agent(decisions, own) for _, own in shown.groupby("agent")],
        "left_out": len(stake) - shown["agent"].nunique(),
        "credit": moments(1),
        "blame": moments(-1),
        "statistics": _listed({name: fmean(values) for name, values in statistics.items()}),
        "frames": _frames(decisions, frame, frames),
    }


def _agent(decisions: Decisions, own: pd.DataFrame) -> dict[str, Any]:
    member = next(each for each in decisions.members if each.name == own["behavior"].iloc[0])
    own = own.assign(reward=own["reward"] + own["group_reward"])
    own = own.assign(total=own["reward"].cumsum())
    if len(own) > _POINTS:  # Each stretch keeps the decision that mattered most.
        stretch = np.arange(len(own)) * (_POINTS - 2) // len(own)
        stretch[[0, -1]] = -1, _POINTS  # The first and the last are stretches of their own.
        own = own.loc[own["advantage"].abs().fillna(0).groupby(stretch).idxmax()]
    actions = own[action_columns(member.spec.actions)[:_ACTION_PARTS]].to_numpy(float)
    number, name = int(own["agent"].iloc[0]), own["name"].iloc[0]
    return {
        "number": number,
        "name": _short(name if isinstance(name, str) else f"{member.name} {number}"),
        "time": own["time"].tolist(),
        "action": [", ".join(f"{round(part, 2):g}" for part in action) for action in actions],
        **{name: [*map(_plain, own[name])] for name in (*_NUMBERS, "reward", "total")},
    }


def _frames(decisions: Decisions, frame: pd.DataFrame, film: dict[int, bytes]) -> list[Any]:
    """Pairs of a time and a picture: the game's own, or else what an agent's camera saw."""
    moments = frame.drop_duplicates("time")
    if film:
        ticks = decisions.record.table["when"][moments.index, 0].astype(int).tolist()
        pairs = zip(moments["time"].tolist(), ticks, strict=True)
        pictures = _thinned([(time, film[tick]) for time, tick in pairs if tick in film], _FRAMES)
    else:
        sensors = (sensor for member in decisions.members for sensor in member.spec.sensors)
        if not (camera := next((s.name for s in sensors if s.kind == "image"), None)):
            return []
        seen = frame[["time", f"obs.{camera}"]].dropna().drop_duplicates("time").to_numpy()
        pictures = [(time, as_jpeg(_in_colour(image))) for time, image in _thinned(seen, _FRAMES)]
    while sum(len(picture) for _, picture in pictures) > _FRAME_BYTES and len(pictures) > 1:
        pictures = pictures[::2]
    return [(time, base64.b64encode(picture).decode()) for time, picture in pictures]


def _thinned(items: Any, most: int) -> list[Any]:
    return list(items[:: max(math.ceil(len(items) / most), 1)])


def _in_colour(image: Array) -> Array:
    """[C, H, W] to [H, W, 3] bytes. Of stacked frames, the newest are the last channels."""
    image = image[-3:] if len(image) % 3 == 0 else image[-1:].repeat(3, 0)
    image = image if image.dtype == np.uint8 else (255 * image.clip(0, 1)).astype(np.uint8)
    return np.ascontiguousarray(image.transpose(1, 2, 0))


def _listed(values: dict[str, float]) -> list[tuple[str, float | None]]:
    return [(_short(name), _plain(value)) for name, value in values.items()][:_STATISTICS]


def _plain(number: float) -> float | None:
    return float(f"{number:.4g}") if math.isfinite(number) else None


def _short(name: str) -> str:
    return name if len(name) <= _LETTERS else f"{name[: _LETTERS // 2]}...{name[-_LETTERS // 2 :]}"
