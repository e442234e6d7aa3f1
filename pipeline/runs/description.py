"""What a run is called in MLflow, and the description on its page there, which is Markdown."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.runs.journal import Event, curves, safe_key

TAG = "mlflow.note.content"


def short_name(overrides: Sequence[str]) -> str:
    """`algo=ppo algo.learning_rate=0.00031234 seed=1` as `ppo lr=0.000312 seed=1`.

    The UI's list of runs shows about 20 characters of a name.
    """
    pairs = [override.lstrip("+").partition("=")[::2] for override in overrides]
    last_parts = [key.rpartition(".")[2] for key, _ in pairs]
    words = []
    for (key, value), last in zip(pairs, last_parts, strict=True):
        if re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", value):  # Drawn by a search.
            value = f"{float(value):.3g}"
        if last_parts.count(last) > 1:
            last = ".".join(key.split(".")[-2:])
        last = re.sub(r"^num_|_size$|_units$", "", last).replace("learning_rate", "lr")
        is_name = key in ("algo", "env", "env.id", "preset") or key.startswith("~")
        words.append((value or key) if is_name else f"{last}={value}")
    return " ".join(words)[:200]


def result(summary: dict[str, Any]) -> str:
    """How the run ended. A run that is going on, or has nothing to score, has no result."""
    steps, score, best = summary["steps"], summary["eval_return"], summary.get("best_return")
    if error := summary.get("error"):
        ended = "Failed" if summary["status"] == "FAILED" else "Stopped"
        return f"**{ended}** at step {steps:,}. {markdown_text(error[:500])}"
    if summary.get("status") != "FINISHED" or score is None or not summary["train_seconds"]:
        return ""
    text = f"**Score: {score:.4g}** after {steps:,} steps and {summary['train_seconds']:,.0f} s."
    return text if best in (None, score) else f"{text} The best model scored {best:.4g}."


def findings(found: Sequence[dict[str, str]]) -> str:
    items = [f"- `{each['kind']}` {markdown_text(each['message'])}" for each in found]
    return "\n".join(["**Findings**\n", *items]) if found else ""


def lessons(folder: Path, config: dict[str, Any]) -> Iterator[str]:
    """For each curriculum, its lessons by name and the step at which each began."""
    curricula = config.get("curriculum", {}).get("lessons", {})
    points = curves(folder) if curricula else {}
    for name, listed in curricula.items():
        curve = points.get(safe_key(f"Environment/Lesson Number/{name}"), [])
        began = {int(number): f"step {step:,}" for step, number in reversed(curve)}
        named = [f"{each['name']} ({began.get(n, 'not reached')})" for n, each in enumerate(listed)]
        yield markdown_text(f"Lessons of {name}: {', '.join(named)}.")


def commands(starts: Sequence[Event]) -> Iterator[str]:
    """The command that began the run, and then those that resumed it, as code blocks."""
    typed = [value for start in starts for key, value in start["tags"].items() if "command" in key]
    for number, command in enumerate(filter(None, dict.fromkeys(typed))):
        how = "steered" if "stage=steer" in command else "resumed"
        purpose = f"It was {how} with" if number else "To repeat it"
        yield f"{purpose}:\n\n{textwrap.indent(command, '    ')}"


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~#\n]", lambda match: f"&#{ord(match[0])};", text)
