"""Figures in one style, and a run's learning curve and GIF."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pipeline.data.arrays import Array
from pipeline.runs.journal import curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LESSON = "Environment/Lesson Number/"
_WIDEST = 400
_WIDTH_OF_A_NAME = 0.03  # as a share of the axis
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
    "legend.columnspacing": 1.2,
    "legend.frameon": False,
    "legend.handlelength": 1.5,
    "pdf.fonttype": 42,  # Publishers refuse matplotlib's default, Type 3.
    "text.parse_math": False,  # A dollar sign in a name is only that.
}
#: Matplotlib's own font, then those that have Chinese, Japanese or Korean on common systems.
_FONTS = (
    *("DejaVu Sans", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Arial Unicode MS"),
    *("Hiragino Sans", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
)


@contextlib.contextmanager
def new_figure(width: float, height: float, *files: Path | IO[bytes]) -> Iterator["Figure"]:
    """A figure that is saved to `files` when the block ends.

    It is made without pyplot, so that it needs no display and leaves a notebook's figures alone.
    """
    from matplotlib import font_manager, rc_context
    from matplotlib.figure import Figure

    # It takes each letter from the first font that has it. To look for an absent one is slow.
    installed = font_manager.get_font_names()
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with rc_context(_STYLE | {"font.family": [name for name in _FONTS if name in installed]}):
        yield (figure := Figure(figsize=(width, height), dpi=160, layout="constrained"))
        for file in files:
            figure.savefig(file)


def thousands(value: float, _position: float) -> str:
    """An axis label such as 250k or 1.5M."""
    if value >= 1e6:
        return f"{value / 1e6:g}M"
    if value >= 1e3:
        return f"{value / 1e3:g}k"
    return f"{value:g}"


def draw_learning_curve(folder: Path, title: str, path: Path) -> None:
    with new_figure(6.4, 3.6, path) as figure:
        axes = figure.add_subplot(title=title, xlabel="steps", ylabel="mean over episodes")
        axes.xaxis.set_major_formatter(thousands)
        lessons = []
        for key, points in curves(folder).items():
            steps, values = np.array(points).T
            if key.endswith(("Environment/Return", "Evaluation/Return", "Cloning/Held-out Loss")):
                label = key.replace("Environment/Return", "training").replace("/Return", "").lower()
                marker = "o" if "Evaluation" in key or len(points) == 1 else None
                axes.plot(steps, values, label=f" {label}", marker=marker, markersize=4)
            elif key.startswith(_LESSON):
                for index in np.flatnonzero(np.diff(values)) + 1:
                    name = f"{key.removeprefix(_LESSON)}: lesson {values[index]:g} "
                    lessons.append((steps[index], name))
        _mark_lessons(axes, lessons)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()


def _mark_lessons(axes: "Axes", lessons: Sequence[tuple[float, str]]) -> None:
    """Each gets a line. Of those that are close together, only the latest has room for its name."""
    for step, _ in lessons:
        axes.axvline(step, color="grey", linestyle=":", linewidth=0.8)
    left, right = axes.get_xlim()
    named, at = np.inf, axes.get_xaxis_transform()
    for step, name in sorted(lessons, reverse=True):
        if named - step > _WIDTH_OF_A_NAME * (right - left):
            axes.text(step, 0.03, name, rotation=90, ha="right", size=8, transform=at)
            named = step


def small(frame: Array) -> Image.Image:
    image = Image.fromarray(np.asarray(frame, np.uint8))
    image.thumbnail((_WIDEST, _WIDEST))
    return image.quantize(64, Image.Quantize.FASTOCTREE)


def save_gif(frames: Sequence[Image.Image], path: Path, frames_per_second: float) -> None:
    duration = max(round(1000 / frames_per_second), 20)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)
