"""Writes `api.md` from the source of the public names, which it lists. `make docs` runs it."""

import ast
import importlib
import inspect
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

These names keep working in every later release, as do the config keys, flags, metric names and a
run folder's files, unless [the changelog](../CHANGELOG.md) gives a reason and an upgrade step.
Everything else may change. [Python](python.md) shows them in use. `make docs` generates this page.
"""
#: By module, each public name with the methods that are public too.
PUBLIC: dict[str, dict[str, str]] = {
    "pipeline": {
        **dict.fromkeys(
            ("train", "evaluate", "explain", "load_policy", "record", "save_demos"), ""
        ),
        "Episode": "",
        "Callback": "on_start on_tick on_metrics on_checkpoint on_end",
        "Training": "settings folder due log steer save stop",
    },
    "pipeline.errors": {"PipelineError": ""},
    "pipeline.settings": dict.fromkeys(
        ("Count", "Natural", "Positive", "NonNegative", "Share", "Fixed", "Steerable"), ""
    ),
    "pipeline.algos.advantages": {"AdvantageEstimator": "__call__", "Estimates": ""},
    "pipeline.algos.base": {
        "Learner": "__init__ build progress learning_rate recording_actor published "
        "rollout_size receive learn",
        "LearnerContext": "new_seed new_policy",
    },
    "pipeline.algos.ppo_loss": {
        "PPOLoss": "__init__ surrogate policy_loss value_loss",
        "RolloutBatch": "",
    },
    "pipeline.algos.replay": {"ReplayBatch": ""},
    "pipeline.algos.sac": {
        "SAC": "critic_loss td_loss policy_loss sample_policy",
        "SACSettings": "",
    },
    "pipeline.algos.settings": {"AlgoSettings": ""},
    "pipeline.rewards.signal": {
        "RewardSignal": "__init__ reward group_reward update_normalizers update",
        "SignalContext": "",
    },
    "pipeline.nets.adam": {"Adam": "__init__ minimise"},
    "pipeline.nets.batch": {"Batch": "of", "tensor": ""},
    "pipeline.nets.critics": {"Critic": "__init__ features forward"},
    "pipeline.nets.distributions": {"Distribution": "__init__ log_probs chosen sample entropy"},
    "pipeline.nets.encoders": {"Encoder": "__init__ forward"},
    "pipeline.nets.layers": {"MLP": "__init__"},
    "pipeline.nets.lstm": {"Sequences": "of starts"},
    "pipeline.nets.mixers": {"Mixer": "__init__ forward"},
    "pipeline.nets.policy": {"Policy": "__init__ device forward step"},
    "pipeline.nets.settings": {"NetworkSettings": ""},
    "pipeline.data.credit": {
        "AgentCredit": "__init__ pooled",
        "GroupCredit": "__init__ pooled places_of",
    },
    "pipeline.data.returns": {"lambda_returns": ""},
    "pipeline.data.specs": dict.fromkeys(("ActionSpec", "BehaviorSpec", "Sensor"), ""),
    "pipeline.data.step": {
        "Actions": "",
        "Step": "of join deciding",
        **dict.fromkeys(("ACTIVE", "TERMINATED", "TRUNCATED"), ""),
    },
    "pipeline.data.table": {"Table": "__init__ obs transitions carry_over"},
    "pipeline.envs.parameters": {"Parameters": ""},
    "pipeline.envs.protocol": {
        "Environment": "specs set_parameters reset step close",
        **dict.fromkeys(("EnvContext", "EnvSettings", "Seat", "Statistic", "Tick"), ""),
    },
}
#: What the functions of `pipeline` return. Their classes need not be imported.
RETURNED = {
    "pipeline.api": {"Result": "", "TrainedPolicy": "act distribution"},
    "pipeline.stages.evaluate": {"Evaluated": ""},
    "pipeline.nets.action_distribution": {"ActionDistribution": ""},
}
_INTERNAL = ("trainer", "rollout", "run", "interrupts")  # attributes of `Training`


def outline(module: str, name: str, methods: str) -> str:
    """Its source, without the bodies of its functions or what is not public."""
    value = getattr(importlib.import_module(module), name)
    if (
        not (inspect.isfunction(value) or inspect.isclass(value))
        or "pipeline" not in value.__module__
    ):
        return assignment(module, name)
    source = textwrap.dedent(inspect.getsource(value))
    lines, node = source.splitlines(), ast.parse(source).body[0]
    if isinstance(node, ast.FunctionDef):
        return "\n".join(head(node, lines))
    kept = head(node, lines)
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and member.target.id not in _INTERNAL:
            if kept[-1].endswith('"""'):
                kept.append("")
            kept += with_comments(member, lines)
        elif isinstance(member, ast.FunctionDef) and member.name in methods.split():
            shown = [
                each
                for each in member.decorator_list
                if ast.unparse(each) in ("property", "classmethod", "staticmethod")
            ]
            kept += ["", *(lines[each.lineno - 1] for each in shown), *head(member, lines)]
    return "\n".join(kept)


def head(node: ast.FunctionDef | ast.ClassDef, lines: list[str]) -> list[str]:
    """The signature, and any docstring."""
    first = node.body[0]
    if ast.get_docstring(node) or first.lineno == node.lineno:
        return lines[node.lineno - 1 : first.end_lineno]
    signature = [
        line
        for line in lines[node.lineno - 1 : first.lineno - 1]
        if not line.lstrip().startswith(("#", "@"))
    ]
    return (
        signature if isinstance(node, ast.ClassDef) else [*signature[:-1], f"{signature[-1]} ..."]
    )


def with_comments(node: ast.stmt, lines: list[str]) -> list[str]:
    start = node.lineno - 1
    while lines[start - 1].lstrip().startswith("#:"):
        start -= 1
    return lines[start : node.end_lineno]


def assignment(module: str, name: str) -> str:
    source = inspect.getsource(
        importlib.import_module(module.replace("pipeline.settings", "pipeline.settings.base"))
    )
    lines = source.splitlines()
    for node in ast.parse(source).body:
        stored = [
            each.id
            for each in ast.walk(node)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        ]
        if isinstance(node, ast.Assign | ast.AnnAssign) and name in stored:
            return "\n".join(with_comments(node, lines))
    raise LookupError(f"{module} does not assign {name}.")


def section(heading: str, modules: dict[str, dict[str, str]]) -> str:
    outlines = (
        outline(module, *each) for module, names in modules.items() for each in names.items()
    )
    return f"\n## {heading}\n\n```python\n" + "\n\n\n".join(dict.fromkeys(outlines)) + "\n```\n"


def page() -> str:
    first, *others = (section(f"`{module}`", {module: names}) for module, names in PUBLIC.items())
    return HEAD + first + section("What those return", RETURNED) + "".join(others)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
