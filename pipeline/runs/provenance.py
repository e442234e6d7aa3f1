"""Where a run came from: its command, its code and its packages."""

import contextlib
import getpass
import importlib.metadata
import platform
import subprocess

_PACKAGES = (
    "pipeline",
    "torch",
    "numpy",
    "hydra-core",
    "mlflow",
    "gymnasium",
    "pettingzoo",
    "onnx",
)


def provenance(command: str) -> dict[str, str]:
    tags = {"command": command, "platform": platform.platform()}
    tags["version.python"] = platform.python_version()
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            tags[f"version.{package}"] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, KeyError):
        tags["mlflow.user"] = getpass.getuser()
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # No git, or no repository.
        tags["mlflow.source.git.commit"] = _git("rev-parse", "HEAD")
        tags["git.dirty"] = str(bool(_git("status", "--porcelain", "--untracked-files=no")))
    return tags


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, check=True, timeout=5)
    return done.stdout.decode(errors="replace").strip()
