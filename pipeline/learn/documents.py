"""Reading a YAML or JSON file as people save and type it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import PipelineError

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 100_000, 20


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            earlier = seen.setdefault(str(key.value), value)
            if key.value != "<<" and earlier is not value and earlier.value != value.value:
                problem = f"'{key.value}' is given twice, with different values. Keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 3e-4 and 5e5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise PipelineError("it is over 1 MB, which is too large for a file of settings.")
        is_json = path.suffix.lower() == ".json"
        document = json.loads(data) if is_json else yaml.load(data, _Loader)
        if not isinstance(document, dict) or not document:
            raise PipelineError("it holds no settings. A trainer file begins with `behaviors:`.")
        return dict(_copied(document, 0, [0]))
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


def _copied(value: Any, depth: int, count: list[int]) -> Any:
    """With text for keys, and no two places sharing a block. Aliases can multiply, so it counts."""
    count[0] += 1
    if depth > _DEEPEST:
        raise RecursionError
    if count[0] > _MOST_VALUES:
        raise PipelineError(f"it holds more than {_MOST_VALUES:,} values.")
    if isinstance(value, dict):
        return {str(key): _copied(item, depth + 1, count) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item, depth + 1, count) for item in value]
    return value


def block_at(where: str, value: Any) -> dict[str, Any]:
    """A block of settings. One that is left empty has none."""
    if value is not None and not isinstance(value, dict):
        raise PipelineError(
            f"{where}: should be a block of settings, not {value!r:.60}. Check the indentation, "
            "and that each colon has a space after it."
        )
    return dict(value or {})
