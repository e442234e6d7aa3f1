"""A run's learning curve and its GIF."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.data.arrays import Array
from pipeline.tracking.journal import curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LESSON = "Environment/Lesson Number/"
_WIDEST = 400


def new_figure(width: float = 7.5, height: float = 4.2) -> tuple["Figure", "Axes"]:
    """Made without pyplot, so that it needs no display and leaves a notebook's figures alone."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def literal(text: str) -> str:
    """`text` so that matplotlib draws it as it is, and not as mathematics."""
    return text.replace("$", r"\$")


def draw_learning_curve(folder: Path, title: str, path: Path) -> None:
    from matplotlib.ticker import EngFormatter

    figure, axes = new_figure()
    for key, points in curves(folder).items():
        steps, values = np.array(points).T
        if key.endswith(("Environment/Return", "Evaluation/Return", "Cloning/Held-out Loss")):
            label = key.replace("Environment/Return", "training").replace("/Return", "").lower()
            marker = "o" if "Evaluation" in key or len(points) == 1 else None
            axes.plot(steps, values, label=literal(f" {label}"), marker=marker, markersize=4)
        elif key.startswith(_LESSON):
            for index in np.flatnonzero(np.diff(values)) + 1:
                axes.axvline(steps[index], color="grey", linestyle=":")
                name = literal(f"{key.removeprefix(_LESSON)}: lesson {values[index]:g} ")
                where = axes.get_xaxis_transform()
                axes.text(
                    steps[index], 0.03, name, rotation=90, ha="right", size=8, transform=where
                )
    axes.set(title=literal(title), xlabel="steps", ylabel="mean over episodes")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    figure.savefig(path)


def small(frame: Array) -> Image.Image:
    image = Image.fromarray(np.asarray(frame, np.uint8))
    image.thumbnail((_WIDEST, _WIDEST))
    return image.quantize(64, Image.Quantize.FASTOCTREE)


def save_gif(frames: Sequence[Image.Image], path: Path, frames_per_second: float) -> None:
    duration = max(round(1000 / frames_per_second), 20)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=duration, loop=0)
