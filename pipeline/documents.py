"""Reading a YAML or JSON file as people save and type it."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import PipelineError

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 100_000, 20


class _Loader(yaml.SafeLoader):
    """Checks a document's nodes before it builds them, since merges rewrite and multiply them."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node, 0, itertools.count(1))
        _refuse_contradictions(node)
        return super().construct_document(node)


# YAML 1.1 would read 3e-4 and 5e5 as text, and a name such as 2024-01-31 as a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    "-+0123456789.",
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_document(path: Path) -> dict[str, Any]:
    """With text for keys, and no two places sharing a block."""
    return dict(json.loads(json.dumps(read_file(path)[1], default=str)))


def read_file(path: Path) -> tuple[str, dict[Any, Any]]:
    """A file's text, and the settings in it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise PipelineError("it is over 1 MB, which is too large for a file of settings.")
        text = data.decode(json.detect_encoding(data))
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, _Loader)
        if not isinstance(document, dict):
            raise PipelineError("it holds no settings. Write them as lines of `key: value`.")
        _check_size(document, 0, itertools.count(1))
        return text, document
    except OSError as error:
        problem = f"{error.strerror}."
    except (yaml.reader.ReaderError, UnicodeError):
        problem = "it is not UTF-8 text. Save it again with the encoding UTF-8."
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        tabs = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        pasted = " It has no-break spaces: type them again." if b"\xc2\xa0" in data else ""
        problem = f"{line}{error.problem}.{tabs}{pasted}"
    except RecursionError:
        problem = f"it is nested more than {_DEEPEST} deep."
    except (PipelineError, ValueError) as error:
        problem = str(error)
    raise PipelineError(f"{path}: {problem}")


def _children(value: Any) -> list[Any]:
    """Of a YAML node, or of a value that has been built."""
    if isinstance(value, yaml.MappingNode):
        return [child for _, child in value.value]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _check_size(value: Any, depth: int, count: Iterator[int]) -> None:
    """An alias counts every time that it is used."""
    if depth > _DEEPEST:
        raise RecursionError
    if next(count) > _MOST_VALUES:
        raise PipelineError(f"it holds more than {_MOST_VALUES:,} values.")
    for child in _children(value):
        _check_size(child, depth + 1, count)


def _refuse_contradictions(node: yaml.Node) -> None:
    """YAML would silently keep the second of two values for one key."""
    seen: dict[str, yaml.Node] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode):
            problem = "a key should be a name, not a list or a block"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        earlier = seen.setdefault(key.value, value)
        if key.value != "<<" and earlier is not value and _built(earlier) != _built(value):
            problem = f"'{key.value}' is given twice, with different values. Keep one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
    for child in _children(node):
        _refuse_contradictions(child)


def _built(node: yaml.Node) -> Any:
    return yaml.constructor.SafeConstructor().construct_document(copy.deepcopy(node))


def block_at(where: str, value: Any) -> dict[str, Any]:
    """A block of settings. One that is left empty has none."""
    if value is not None and not isinstance(value, dict):
        raise PipelineError(
            f"{where}: should be a block of settings, not {value!r:.60}. Check the indentation, "
            "and that each colon has a space after it."
        )
    return dict(value or {})
