"""Which of a behaviour's present sensors are which of its old ones."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

import numpy as np

from pipeline.data.arrays import NONE, Array
from pipeline.data.specs import BehaviorSpec, Sensor
from pipeline.errors import PipelineError

_MOST_MATCHES = 10_000
Changes = Mapping[str, Sequence[int]]
"""The setting `init_changes`: by sensor, where in a frame values were added, or else removed."""


def match_sensors(old: Sequence[Sensor], new: Sequence[Sensor]) -> dict[int, int]:
    """By new sensor, the old one's index. Names decide first, and then shapes."""
    if all(map(_is_unnamed, old)) and (ordered := _in_order(old, new)):
        return ordered
    candidates = []
    for j, was in enumerate(old):
        for i, now in enumerate(new):
            if (was.kind, was.choices) != (now.kind, now.choices):
                continue
            named = _stem(was) == _stem(now) and not _is_unnamed(was)
            # With a name of its own, a sensor of another size is taken for another sensor.
            may_grow = named or _is_unnamed(was) or len(old) == len(new) == 1
            if was.shape == now.shape or (may_grow and now.kind in ("vector", "entities")):
                growth = now.shape[-1] - was.shape[-1]
                candidates.append((not named, growth < 0, abs(growth), was.name != now.name, j, i))
    sources: dict[int, int] = {}
    for *_, j, i in sorted(candidates):
        if i not in sources and j not in sources.values():
            sources[i] = j
    return sources


def _in_order(old: Sequence[Sensor], new: Sequence[Sensor]) -> dict[int, int]:
    """With no names to go by: the match that keeps the order, as Unity does, and grows least."""
    best: tuple[float, dict[int, int]] = (math.inf, {})
    for chosen in islice(combinations(range(len(new)), len(old)), _MOST_MATCHES):
        growth = 0.0
        for was, now in zip(old, (new[i] for i in chosen), strict=True):
            more = now.shape[-1] - was.shape[-1]
            fits = was.shape == now.shape or (more >= 0 and now.kind in ("vector", "entities"))
            growth += more if fits and was.kind == now.kind else math.inf
        if growth < best[0]:
            best = growth, {i: j for j, i in enumerate(chosen)}
    return best[1]


def old_places(old: Sensor, new: Sensor, changes: Changes) -> Array:
    """For each value of a vector or an entity, its place in the old one, or NONE."""
    size, width, before, frames = _framing(old, new)
    changed = changes.get(new.name, _guess(new, size, width))
    if len(set(changed)) != abs(width - size) or max(changed, default=-1) >= max(width, size):
        raise PipelineError(
            f"init_changes.{new.name}: it went from {size} values to {width}, so give "
            f"{abs(width - size)} different places, each below {max(width, size)}."
        )
    kept = np.delete(np.arange(max(width, size)), np.array(changed, int))
    within = kept if width < size else np.full(width, NONE)
    if width >= size:
        within[kept] = np.arange(size)
    frame = np.arange(before - frames, before)[:, None]  # The newest is last.
    return np.where((frame >= 0) & (within != NONE), frame * size + within, NONE).ravel()


def _guess(new: Sensor, size: int, width: int) -> list[int]:
    """The places in a frame that are in only one of the two. Usually they are at the end."""
    fewer, more = sorted((size, width))
    if not (rays := _rays_with_other_tags(new, fewer, more)):
        return list(range(fewer, more))
    # Unity gives each ray a value for each tag, then whether it missed, and then its distance.
    short, long = fewer // rays, more // rays
    return [ray * long + tag for ray in range(rays) for tag in range(short - 2, long - 2)]


def _rays_with_other_tags(sensor: Sensor, fewer: int, more: int) -> int | None:
    """How many rays a ray sensor has, if other tags are the smallest edit that explains its sizes.

    The other edit is another count of rays on each side of the middle one.
    """
    if fewer == more or not re.search(r"Ray|(?<![A-Za-z])ray", sensor.name):
        return None
    common = [n for n in range(2, fewer + 1) if fewer % n == 0 == more % n]
    tags = {(more - fewer) // n: n for n in common if n % 2 and fewer // n >= 2}
    pairs = [(more - fewer) // n // 2 for n in common if fewer // n % 2 and more // n % 2]
    return tags[min(tags)] if tags and min(tags) <= min(pairs, default=more) else None


def _framing(old: Sensor, new: Sensor) -> tuple[int, int, int, int]:
    """The values in a frame, before and now. Then the frames, before and now."""
    if new.kind == "entities":
        return old.shape[1], new.shape[1], 1, 1
    frames = _frames(new)
    width, before = max(new.shape[0] // frames, 1), _frames(old)
    if _is_unnamed(old) and old.shape[0] % width == 0:  # Only the stacking has changed.
        before = max(old.shape[0] // width, 1) if frames > 1 else 1
    elif _is_unnamed(old) and old.shape[0] % frames == 0:
        before = frames
    return old.shape[0] // before, new.shape[0] // frames, before, frames


def assumptions(old: BehaviorSpec, new: BehaviorSpec, changes: Changes) -> Iterator[str]:
    """What the user should check, since only they know how the game has changed."""
    sources = match_sensors(old.sensors, new.sensors)
    had_entities = any(sensor.kind == "entities" for sensor in old.sensors)
    changed = [each.shape for each in old.sensors] != [each.shape for each in new.sensors]
    if changed and len(new.sensors) > 1 and all(map(_is_unnamed, old.sensors)):
        yield (
            "the old sensors have no names, so they are matched by order and size. If that is "
            "wrong, first resume the run for a moment on the old game, which records the names"
        )
    for index, now in enumerate(new.sensors):
        if index not in sources:
            shares = now.kind == "entities" and had_entities
            effect = "changes what attention sees" if shares else "starts with zero weight"
            yield f"{now} is new, and {effect}"
        elif (was := old.sensors[sources[index]]).shape != now.shape:
            if now.name not in changes:
                yield f"{now} is {was}, {_guess_in_words(was, now)}"
        elif was.name != now.name and (changed or not _is_unnamed(was)):
            yield f"{now} is {was} under another name"
    for index, was in enumerate(old.sensors):
        if index not in sources.values():
            yield f"{was} is gone, so any skill that needed it is lost"
    if str(old.actions) != str(new.actions):
        yield (
            f"the actions were {old.actions}, and changed only at their ends. A new value starts "
            "near 0, a new choice is unlikely, and a new branch takes its first choice"
        )


def _guess_in_words(old: Sensor, new: Sensor) -> str:
    size, width, _, frames = _framing(old, new)
    if size == width:
        return "with another number of frames or entities"
    change = "added" if width > size else "removed"
    if rays := _rays_with_other_tags(new, *sorted((size, width))):
        guess = f"with tags {change} after the others, in each of {rays} rays"
    else:
        guess = f"with values {change} at the end{' of each stacked frame' if frames > 1 else ''}"
    places = ",".join(map(str, _guess(new, size, width)))
    return f'{guess}. If they are elsewhere, correct this: "init_changes.{new.name}=[{places}]"'


def _stem(sensor: Sensor) -> str:
    """Unity puts a sensor's size and its stacking in its name."""
    return re.sub(r"StackingSensor_size\d+_|_size\d+", "", sensor.name)


def _is_unnamed(sensor: Sensor) -> bool:
    return bool(re.fullmatch(r"obs_\d+", sensor.name))


def _frames(sensor: Sensor) -> int:
    stacked = re.match(r"StackingSensor_size(\d+)_", sensor.name)
    return int(stacked[1]) if stacked else 1
