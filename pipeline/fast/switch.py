"""When a fast path may run: only in place of exactly the code that it was tested against.

Run this module, through `make fingerprint`, after changing one of the `MIRRORED` modules.
"""

import inspect
import logging
import sys
import zlib
from functools import cache
from pathlib import Path

from torch import nn

from pipeline.algos import ppo, ppo_loss, sac
from pipeline.nets import (
    critics,
    distributions,
    encoders,
    layers,
    lstm,
    policy,
    preprocessing,
    q_critics,
)

log = logging.getLogger(__name__)

MIRRORED = (
    ppo,
    ppo_loss,
    sac,
    critics,
    distributions,
    encoders,
    layers,
    lstm,
    policy,
    preprocessing,
    q_critics,
)
FINGERPRINT = Path(__file__).with_name("fingerprint.txt")
_OUR_MODULES = {module.__name__ for module in MIRRORED}
_OUR_LIBRARIES = {"pipeline", "numpy", "pydantic", "torch", *sys.stdlib_module_names}
#: The setting `fast_paths`. Like torch's count of threads, it holds for the whole process.
enabled = True


def applies_to(*parts: object) -> bool:
    """False for a subclass, a replaced method or function, or an edit of the mirrored source."""
    inner = [each for part in parts if isinstance(part, nn.Module) for each in part.modules()]
    return (
        enabled and all(map(_is_stock, [*parts, *inner])) and _is_unedited() and not _is_patched()
    )


def fingerprint() -> str:
    return str(zlib.crc32("".join(map(inspect.getsource, MIRRORED)).encode()))


def _is_stock(part: object) -> bool:
    kind = type(part)
    ours = kind.__module__ in _OUR_MODULES or kind.__module__.startswith("torch.nn.modules.")
    return ours and set(vars(part)).isdisjoint(_methods(kind))


def _methods(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name, value in vars(base).items() if callable(value)}


@cache
def _is_unedited() -> bool:
    same = fingerprint() == FINGERPRINT.read_text("ascii").strip()
    if not same:
        log.info("The networks or losses were edited, so the fast paths are off (docs/python.md).")
    return same


def _is_patched() -> bool:
    values = [value for module in MIRRORED for value in vars(module).values()]
    classes = [v for v in values if inspect.isclass(v) and v.__module__ in _OUR_MODULES]
    values += [value for kind in classes for value in vars(kind).values()]
    homes = {f.__globals__.get("__name__", "") for f in values if inspect.isfunction(f)}
    return any(
        home.partition(".")[0] not in _OUR_LIBRARIES for home in homes if "namedtuple" not in home
    )


if __name__ == "__main__":
    FINGERPRINT.write_text(fingerprint() + "\n", "ascii")
