"""`conf/`, the one home of every default."""

from functools import cache
from pathlib import Path

import yaml

from pipeline.settings.nested import Block

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the folder inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@cache
def conf_file(name: str) -> Block:
    """One file as it is written, with nothing composed. Callers must not change the result."""
    return dict(yaml.safe_load((CONF / f"{name}.yaml").read_bytes()))
