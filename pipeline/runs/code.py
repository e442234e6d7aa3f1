"""Fingerprints of what a run depends on besides its settings: the user's code, and a build."""

import ast
import contextlib
import importlib.util
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.envs.unity.builds import files_of_build
from pipeline.errors import PipelineError
from pipeline.runs.trust import names_in
from pipeline.settings.nested import Block

#: The tag that holds `users_code`, as JSON.
CODE = "pipeline.code"
#: Of a larger file, such as a build's textures, only the size and this much of each end count.
_MOST_BYTES = 2**24


def digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def users_code(config: Block) -> dict[str, str]:
    """By module, a checksum of each that the settings name, or that one of those imports.

    Installed packages are left out, and so are comments and layout, which change no result.
    """
    waiting = [name.replace(":", ".") for name in (*names_in(config), *_entry_point(config))]
    seen: set[str] = set()
    checksums = {}
    while waiting:
        if (name := waiting.pop()) in seen or not name:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if file := _users_file(name):
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # Importing it will tell.
                tree = ast.parse(file.read_bytes())
                checksums[name] = digest(ast.unparse(tree))
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                waiting += _imports(tree, package)
    return dict(sorted(checksums.items()))


def game_build(config: Block) -> str | None:
    """Of a Unity build's files, or of the user's own game's code. The Editor has none."""
    env = config.get("env") or {}
    if "engine" in env:
        with contextlib.suppress(PipelineError, OSError):  # Starting it will tell.
            return _digest_of_files(files_of_build(env["path"])) if env["path"] else None
        return None
    # Not its wrappers, since a score is of the game's own rewards.
    code = users_code({"env": {key: env[key] for key in ("_target_", "id") if key in env}})
    return digest(code) if code else None


def _entry_point(config: Block) -> list[str]:
    """That of a Gymnasium id which the user's program has registered."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    spec = registry.get((config.get("env") or {}).get("id"))
    if spec is None:
        return []
    made_by = spec.entry_point
    return [made_by if isinstance(made_by, str) else getattr(made_by, "__module__", "")]


def _users_file(name: str) -> Path | None:
    """Nothing is imported to find it."""
    top, *inner = name.split(".")
    if top == "pipeline" or top in sys.stdlib_module_names or not top.isidentifier():
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A script, whose own settings are not the game.
        return None
    if spec is None or _is_beside_a_record(spec.origin):
        return None
    files = [] if inner or not spec.origin else [Path(spec.origin)]
    if inner and all(map(str.isidentifier, inner)):
        for folder in spec.submodule_search_locations or ():
            files += [Path(folder, *inner, "__init__.py"), Path(folder, *inner).with_suffix(".py")]
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    for file in files:
        if file.suffix == ".py" and file.is_file() and not any(map(file.is_relative_to, installed)):
            return file
    return None


def _is_beside_a_record(origin: str | None) -> bool:
    """Whether pip installed this package, as it does anywhere with `--target`."""
    if origin is None or Path(origin).stem != "__init__":
        return False
    package = Path(origin).parent
    line = f"{package.name}/__init__.py,".encode()
    records = package.parent.glob("*.dist-info/RECORD")
    return any(b"\n" + line in b"\n" + record.read_bytes() for record in records)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _digest_of_files(files: Iterable[Path]) -> str:
    checksum = 0
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            checksum = zlib.crc32(str(size).encode() + file.read(_MOST_BYTES), checksum)
            file.seek(max(size - _MOST_BYTES, file.tell()))
            checksum = zlib.crc32(file.read(), checksum)
    return f"{checksum:08x}"
