"""Reading a YAML or JSON file as people save and type it."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import PipelineError
from pipeline.settings.nested import Block

MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 100_000, 20
#: Keys whose values are names, so that 007, 1.10 and No are neither numbers nor switches there.
_NAMES = ("name", "behavior", "run_id", "initialize_from", "run_name", "experiment")
_TEXT, _INTEGER, _FLOAT, _NULL = (f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "null"))


class _Loader(yaml.SafeLoader):
    """Checks a document's nodes before it builds them, since merges rewrite and multiply them."""

    def construct_document(self, node: yaml.Node) -> Any:
        _Size().add(node, 0)
        _read_as_typed(node)
        return super().construct_document(node)


def _integer(loader: _Loader, node: Any) -> Any:
    """YAML 1.1 would read 0500 in base 8, and 1:30 in base 60."""
    if ":" in node.value:
        return node.value
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


# It would also read 3e-4, 5e5 and 0900 as text, and a name such as 2024-01-31 as a date.
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)
_Loader.add_implicit_resolver(_INTEGER, re.compile(r"^[-+]?0[\d_]+$"), "-+0")
_Loader.add_constructor(_INTEGER, _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_document(path: Path) -> Block:
    return read_file(path)[1]


def read_file(path: Path) -> tuple[str, Block]:
    """A file's text, and the settings in it: with text for keys, and no block in two places."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise PipelineError("it is over 1 MB, which is too large for a file of settings.")
        text = data.decode(json.detect_encoding(data))
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, _Loader)
        if not isinstance(document, dict):
            raise PipelineError("it holds no settings. Write them as lines of `key: value`.")
        _Size().add(document, 0)
        return text, json.loads(json.dumps(document, default=str))
    except OSError as error:
        problem = f"{error.strerror}."
    except (yaml.reader.ReaderError, UnicodeError):
        problem = "it is not UTF-8 text. Save it again with the encoding UTF-8."
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = f"{line}{error.problem}. Indent with spaces, not tabs or no-break spaces."
    except RecursionError:
        problem = f"it is nested more than {_DEEPEST} deep."
    except (PipelineError, ValueError) as error:
        problem = str(error)
    raise PipelineError(f"{path}: {problem}")


def block_at(where: str, value: Any) -> Block:
    """A block of settings. One that is left empty has none."""
    if value is not None and not isinstance(value, dict):
        raise PipelineError(
            f"{where}: should be a block of settings, not {value!r:.60}. Check the indentation, "
            "and that each colon has a space after it."
        )
    return dict(value or {})


class _Size:
    """Of a YAML node, or of a value that has been built. An alias counts every time it is used."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def add(self, value: Any, depth: int) -> None:
        self._values += 1
        if isinstance(value, yaml.ScalarNode):
            self._characters += len(value.value)
        elif isinstance(value, yaml.MappingNode):
            self._characters += sum(len(key.value) for key, _ in value.value)
        if depth > _DEEPEST:
            raise RecursionError
        if self._values > _MOST_VALUES:
            raise PipelineError(f"it holds more than {_MOST_VALUES:,} values.")
        if self._characters > 2 * MOST_BYTES:
            raise PipelineError("with its aliases written out, it holds more than 2 MB of text.")
        for child in _children(value):
            self.add(child, depth + 1)


def _children(value: Any) -> list[Any]:
    if isinstance(value, yaml.MappingNode):
        return [child for _, child in value.value]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _read_as_typed(node: yaml.Node) -> None:
    """Mark keys and names as text, and refuse what YAML would silently misread."""
    for child in _children(node):
        _read_as_typed(child)
    if not isinstance(node, yaml.MappingNode):
        return
    seen: dict[str, yaml.Node] = {}
    previous = None
    for key, value in node.value:
        line = f"line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise PipelineError(f"{line}: a key should be a name, not a list or a block.")
        if key.value == "<<":
            continue
        after_a_comma = previous and previous.end_mark.index + 1 == key.start_mark.index
        if previous and after_a_comma and key.value[:1].isdigit() and value.tag == _NULL:
            raise PipelineError(
                f"{line}: the comma in {previous.value},{key.value} ends the number. Write a "
                "decimal with a point, and thousands with no mark."
            )
        key.tag, previous = _TEXT, value
        if key.value in _NAMES and isinstance(value, yaml.ScalarNode) and value.tag != _NULL:
            value.tag = _TEXT
        earlier = seen.setdefault(key.value, value)
        if earlier is not value and _built(earlier) != _built(value):
            raise PipelineError(
                f"{line}: '{key.value}' is given twice, with different values. Keep one."
            )


def _built(node: yaml.Node) -> Any:
    return _Loader("").construct_object(copy.deepcopy(node), deep=True)
