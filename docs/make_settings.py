"""Writes `settings.md` from the defaults in `conf/` and their comments. `make docs` runs it."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

CONF = Path(__file__).parent.parent / "conf"
PAGE = Path(__file__).with_name("settings.md")
HEAD = """# Settings

This page lists every setting with its default. `make docs` generates it from [`conf/`](../conf).
[Configuration](configuration.md) explains how to set them, and [Sweeps](sweeps.md) covers launchers
and searches. `pipeline-learn` has [ML-Agents' defaults](../conf/mlagents.yaml) instead.
"""
#: A heading, a file, the block within it, and the prefix of its keys on the command line.
SECTIONS = [
    ("The run", "config", "", ""),
    ("Every algorithm", "algo/shared/learner", "", "algo."),
    ("Every algorithm but `bc`", "algo/shared/rewards", "", "algo."),
    ("`algo=ppo`, `mappo` and `coma`", "algo/ppo", "", "algo."),
    ("Where `mappo` and `coma` differ from `ppo`", "algo/mappo", "", "algo."),
    ("`algo=qmix` and `vdn`", "algo/qmix", "", "algo."),
    *(
        (f"`algo={name}`", f"algo/{name}", "", "algo.")
        for name in ("coma_2018", "sac", "masac", "offline", "auto", "bc")
    ),
    ("Memory", "blocks", "memory", "algo.network.memory."),
    ("Reward signals", "blocks", "reward_signals", "algo.reward_signals."),
    ("Cloning beside another learner", "blocks", "behavioral_cloning", "algo.behavioral_cloning."),
    ("Self-play", "blocks", "self_play", "algo.self_play."),
    ("A lesson's `completion_criteria`", "blocks", "completion_criteria", ""),
    ("`curriculum=auto`", "blocks", "auto", "curriculum.auto."),
    ("Every environment", "env/shared/base", "", "env."),
    ("`env=gym` and `pettingzoo`", "env/shared/third_party", "", "env."),
    *(
        (f"`env={name}`", f"env/{name}", "", "env.")
        for name in ("unity", "vmas", "dungeon", "baton", "soccer")
    ),
]
_NOT_SETTINGS = {"defaults", "hydra", "_target_", "name"}


def settings_in(block: yaml.MappingNode, lines: list[str]) -> Iterator[tuple[str, str, str]]:
    """(dotted key, default, comment). The comment ends the key's line, or else stands above it."""
    for key, value in block.value:
        number, above = key.start_mark.line, ""
        default, _, comment = lines[number].partition(":")[2].partition(" # ")
        while lines[number := number - 1].lstrip().startswith("#"):
            above = f"{lines[number].strip('# ')} {above}"
        nested = isinstance(value, yaml.MappingNode) and not value.flow_style
        if key.value in _NOT_SETTINGS:
            continue
        if nested and not default.strip().startswith("*"):
            for inner, *rest in settings_in(value, lines):
                yield f"{key.value}.{inner}", *rest
        else:
            yield key.value, "" if nested else default.strip(), comment or above.strip()


def rows() -> Iterator[tuple[str, str, str, str]]:
    """(heading, key, default, meaning). A key that only has another default keeps its meaning."""
    meanings: dict[str, str] = {}
    for heading, file, block, prefix in SECTIONS:
        text = (CONF / f"{file}.yaml").read_text("utf-8")
        # A key with no default stands as a comment.
        text = re.sub(r"# (\w+) is required: ", r"\1: required # ", text)
        root = yaml.compose(text)
        root = next((value for key, value in root.value if key.value == block), root)
        for key, default, comment in settings_in(root, text.splitlines()):
            names = (prefix + key, key.rpartition(".")[2])
            comment = comment or meanings.get(names[0]) or meanings.get(names[1], "")
            if file != "algo/auto":  # Its nulls mean something else.
                meanings = {names[0]: comment} | meanings | {names[1]: comment}
            yield heading, prefix + key, default, comment


def page() -> str:
    text, last = HEAD, None
    for heading, key, default, meaning in rows():
        if heading != last:
            text, last = (
                f"{text}\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n",
                heading,
            )
        text += f"| `{key}` | {default and f'`{default}`'} | {meaning} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
