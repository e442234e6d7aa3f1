"""What a run is called in MLflow, and the description on its page there, which is Markdown."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.runs.journal import Event, curves, safe_key
from pipeline.runs.scores import Score
from pipeline.system import shell

TAG, BRIEF = "mlflow.note.content", "mlflow.source.name"
_MOST_LESSONS, _MOST_COMMANDS, _LONGEST_COMMAND = 10, 5, 400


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
    parts, steps, best = [], summary["steps"], summary.get("best_return")
    if error := summary.get("error"):
        ended = "Failed" if summary["status"] == "FAILED" else "Stopped"
        at = summary.get("ended_at") or steps
        parts.append(f"**{ended}** at step {at:,}. {markdown_text(gist(error))}")
    if scores := Score.all_in(summary):
        score, seconds = scores[0], summary["train_seconds"]
        value, _, rest = str(score).partition(" ")
        after = f", after {steps:,} steps and {seconds:,.0f} s" if seconds else ""
        parts.append(f"**Score: {value}** {markdown_text(rest)}{after}.")
        if best not in (None, score.value):
            parts.append(f"The best model scored {best:.4g}.")
    elif task := summary.get("task"):
        parts.append(f"It plays {markdown_text(task)}.")
    return " ".join(parts)


def in_brief(summary: dict[str, Any]) -> str:
    """For the column Source. It is the only one with free text that the UI always shows."""
    if summary.get("status") == "FAILED":
        return "failed"
    if scores := Score.all_in(summary):
        in_training = scores[0].conditions.source == "training"
        return f"score {scores[0].value:.4g}{' in training' if in_training else ''}"
    return "pipeline"


def gist(error: str) -> str:
    """A traceback has its cause at its end."""
    return error.strip().splitlines()[-1][:500] if error.startswith("Traceback") else error[:500]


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
        end = min(max(began, default=0) + 2, len(named))  # It shows the next lesson too.
        first = max(end - _MOST_LESSONS, 0)
        shown = named[first : first + _MOST_LESSONS]
        which = "" if shown == named else f", {first} to {first + len(shown) - 1} of {len(named)}"
        yield markdown_text(f"Lessons of {name}{which}: {', '.join(shown)}.")


def commands(starts: Sequence[Event], folder: Path) -> Iterator[str]:
    """How to repeat the run, and the latest commands that changed it."""
    typed = [value for start in starts for key, value in start["tags"].items() if "command" in key]
    typed = list(filter(None, dict.fromkeys(typed)))
    if not typed:
        return
    is_training = "algo" in starts[0].get("config", {}) and "stage" not in starts[0]["tags"]
    # `pipeline-learn` draws a seed, and refuses a run id that has been used.
    is_whole = len(starts) == 1 and typed[0].startswith(shell.command())
    if not is_training or (is_whole and len(typed[0]) <= _LONGEST_COMMAND):
        yield f"To repeat it: {code(typed[0])}"
    else:
        yield f"To repeat it: {code(shell.command(repeat=folder))}"
    for command in typed[1:][-_MOST_COMMANDS:]:
        yield f"It was {'steered' if 'stage=steer' in command else 'resumed'} with: {code(command)}"


def code(text: str) -> str:
    """Inline, since the UI wraps that. A block would widen the page."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~#\n]", lambda match: f"&#{ord(match[0])};", text)
