"""When a fast path may run: only in place of exactly the code that it was tested against.

Run this module, through `make fingerprint`, after changing one of the `BYPASSED` modules.
"""

import ast
import inspect
import logging
import sys
import zlib
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

log = logging.getLogger(__name__)

#: The modules with code that some fast path runs in place of.
BYPASSED = tuple(
    import_module(f"pipeline.{name}")
    for name in (
        *("algos.ppo", "algos.ppo_loss", "algos.replay", "algos.sac", "nets.adam", "nets.batch"),
        *("nets.critics", "nets.distributions", "nets.encoders", "nets.layers", "nets.lstm"),
        *("nets.players", "nets.policy", "nets.preprocessing", "nets.q_critics"),
        *("algos.soft", "nets.twins"),
    )
)
FINGERPRINT = Path(__file__).with_name("fingerprint.txt")
_OUR_MODULES = {module.__name__ for module in BYPASSED}
_OUR_LIBRARIES = {"pipeline", "numpy", "pydantic", "torch", *sys.stdlib_module_names} - {"unittest"}
#: The setting `fast_paths`. Like torch's count of threads, it holds for the whole process.
enabled = True


def applies_to(*parts: object) -> bool:
    """False for a subclass, a hook, a replaced method or function, or an edit of the source."""
    modules = [each for part in parts if isinstance(part, nn.Module) for each in part.modules()]
    weights = [each for module in modules for each in module.parameters(recurse=False)]
    return (
        enabled
        and all(map(_is_stock, [*parts, *modules]))
        and not any(map(_has_hooks, [*modules, nn.modules.module]))
        and not any(each._backward_hooks for each in weights)
        and _is_unedited()
        and not _is_patched()
    )


def fingerprint() -> str:
    return str(zlib.crc32("".join(map(inspect.getsource, BYPASSED)).encode()))


def _is_stock(part: object) -> bool:
    kind = type(part)
    ours = kind.__module__ in _OUR_MODULES or kind.__module__.startswith("torch.nn.modules.")
    methods = {name for base in kind.__mro__ for name, v in vars(base).items() if callable(v)}
    return ours and methods.isdisjoint(vars(part))


def _has_hooks(holder: object) -> bool:
    """Torch has no public way to ask. It keeps them in dicts, on a module or beside the class."""
    return any(hooks for name, hooks in vars(holder).items() if name.endswith("_hooks"))


@cache
def _is_unedited() -> bool:
    same = fingerprint() == FINGERPRINT.read_text("ascii").strip()
    if not same:
        log.info("The networks or losses were edited, so the fast paths are off (docs/python.md).")
    return same


def _is_patched() -> bool:
    """Whether a definition was replaced or wrapped, or something foreign was added beside it."""
    for module in BYPASSED:
        for owner, definition in _definitions(module):
            function = vars(owner).get(definition.name)
            for _ in definition.decorator_list:
                function = getattr(function, "fget", getattr(function, "__wrapped__", None))
            if getattr(function, "__globals__", None) is not vars(module):
                return True
    values = [value for module in BYPASSED for value in vars(module).values()]
    classes = [v for v in values if inspect.isclass(v) and v.__module__ in _OUR_MODULES]
    values += [value for kind in classes for value in vars(kind).values()]
    homes = {_home(value).partition(".")[0] for value in values if callable(value)}
    return any(home not in _OUR_LIBRARIES for home in homes if "namedtuple" not in home)


@cache
def _definitions(module: ModuleType) -> list[tuple[object, ast.FunctionDef]]:
    """The functions and methods in its source, each with the module or class that holds it."""
    top = ast.parse(inspect.getsource(module)).body
    classes = [c for c in top if isinstance(c, ast.ClassDef) and not c.name.endswith("Settings")]
    owners = [(module, top), *((vars(module)[each.name], each.body) for each in classes)]
    return [(owner, f) for owner, body in owners for f in body if isinstance(f, ast.FunctionDef)]


def _home(value: Any) -> str:
    """The module that it was written in. `functools.wraps` changes `__module__`, but not this."""
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__", ""))
    return (value if inspect.isclass(value) else type(value)).__module__


if __name__ == "__main__":
    FINGERPRINT.write_text(fingerprint() + "\n", "ascii")
