"""From a name in the settings to the code that it stands for. Settings are data, not programs."""

import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError

#: The libraries that are always here, and whose functions make no game, wrapper, learner or player.
_TOOLS = (
    *("pipeline", "torch", "numpy", "yaml", "omegaconf", "hydra", "mlflow", "onnx", "psutil"),
    *("cloudpickle", "joblib", "pandas", "pip", "setuptools"),
)


def locate(name: str) -> Any:
    """The object that a name such as `package.module.Class` or `package.module:function` means."""
    try:
        # Before the import too, since that runs code.
        is_standard = _is_standard(name.replace(":", ".").partition(".")[0])
        found = None if is_standard else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise PipelineError(
            f"cannot import '{name}' ({error}). Check the name, and that its package is "
            "installed or in the working folder."
        ) from None
    if is_standard or (callable(found) and _is_standard(_package_of(found))):
        raise PipelineError(
            f"'{name}' is from Python's standard library, which settings cannot call. Name a class "
            "or a function of your own."
        )
    return found


def locate_maker(name: str, what: str, *methods: str) -> Any:
    """A class that has these methods, or a function that may make one. `what` describes that."""
    return checked_maker(name, locate(name), what, *methods)


def checked_maker(name: str, found: Any, what: str, *methods: str) -> Any:
    made = found.func if isinstance(found, partial) else found
    if not isinstance(made, type):
        is_plausible = callable(made) and _package_of(made) not in _TOOLS
        made = getattr(made, "__annotations__", {}).get("return", Any) if is_plausible else None
        if is_plausible and made is not None and not (methods and _is_a_class(made)):
            return found
    if made is None or not all(hasattr(made, method) for method in methods):
        raise PipelineError(f"'{name}' should be {what}, or a function that gives one.")
    return found


def _is_a_class(annotation: Any) -> bool:
    return inspect.isclass(annotation) and annotation not in (Any, object)


def _package_of(found: Any) -> str:
    found = found.func if isinstance(found, partial) else found
    owner = getattr(found, "__self__", found)  # A built-in method names no module itself.
    return str(getattr(found, "__module__", None) or type(owner).__module__).partition(".")[0]


def _is_standard(package: str) -> bool:
    """Not a file of the user's that has the name of one of its modules."""
    if package not in sys.stdlib_module_names:
        return False
    spec = importlib.util.find_spec(package)
    if spec is None or not (spec.has_location and spec.origin):
        return True
    homes = (sysconfig.get_path("stdlib"), Path(sys.base_exec_prefix, "DLLs"))
    return any(Path(spec.origin).is_relative_to(home) for home in homes)
