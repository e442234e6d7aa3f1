"""What is read from the infos that episodes end with: statistics, and who won."""

import logging
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.envs.protocol import Statistic
from pipeline.errors import PipelineError, choices

log = logging.getLogger(__name__)
_EPISODES_BEFORE_A_WARNING = 100


class InfoStatistics:
    """Reads the keys of `env.statistics`."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._seen: set[str] = set()  # the keys that the first episodes ended with
        self._episodes = 0

    def read(self, last_infos: Iterable[tuple[int, Mapping[Any, Any]]]) -> list[Statistic]:
        """From each ended agent's arena and info. Agents that end together give their mean."""
        if not self._keys:
            return []
        by_arena = defaultdict(list)
        for arena, info in last_infos:
            by_arena[arena].append(info)
        for infos in by_arena.values():
            self._look_for_missing_keys(infos)
        statistics = []
        for key in self._keys:
            means = {
                arena: np.mean([_number(key, info[key]) for info in infos if key in info])
                for arena, infos in by_arena.items()
                if any(key in info for info in infos)
            }
            if means:
                statistics.append(Statistic(key, np.array([*means.values()]), np.array([*means])))
        return statistics

    def _look_for_missing_keys(self, infos: list[Mapping[Any, Any]]) -> None:
        """An info's keys are known only from play, and a key may come in some episodes only."""
        if self._episodes >= _EPISODES_BEFORE_A_WARNING:
            return
        self._episodes += 1
        self._seen.update(str(key) for info in infos for key in info)
        if self._episodes == _EPISODES_BEFORE_A_WARNING:
            for name in sorted(set(self._keys) - self._seen):
                log.warning(
                    "env.statistics: none of %d episodes ended with '%s' in its info. %s",
                    *(self._episodes, name, choices(name, self._seen) if self._seen else ""),
                )


def outcome_in(info: Any) -> float:
    """NaN unless it is stated as a number. Games use the same key for words of their own."""
    stated = info.get("outcome") if info else None
    return float(stated) if isinstance(stated, numbers.Real | np.bool_) else np.nan


def _number(key: str, value: Any) -> float:
    try:
        return float(np.mean(np.asarray(value, float)))
    except (TypeError, ValueError):
        raise PipelineError(
            f"env.statistics: the info's '{key}' is {value!r:.80}. "
            "Name only keys that hold numbers."
        ) from None
