"""The manual against the source."""

import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import make_api
import make_settings
import pipeline
from helpers import ROOT, command, settings, start
from pipeline.stages.command import StageSettings

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def test_the_settings_page_is_current_and_explains_every_key():
    assert make_settings.PAGE.read_text("utf-8") == make_settings.page(), "Run `make docs`."
    assert [key for _, key, _, meaning in make_settings.rows() if not meaning] == []


def test_the_api_reference_is_current_and_has_all_of_the_package():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "Run `make docs`."
    assert set(make_api.PUBLIC["pipeline"]) == set(pipeline.__all__)


@pytest.mark.slow
def test_the_tutorial_runs_at_a_small_size():
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    blocks = re.findall(r"(?s)(?:as `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", text)
    for file, kind, code in blocks:
        run = max((each.parent for each in Path().glob("outputs/*/walker.onnx")), default="")
        code = code.replace("RUN", Path(run).as_posix())
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(code)
        elif kind == "python":
            assert (
                subprocess.check_output([sys.executable, "-c", code], text=True).count("advantage")
                == 1
            )
        elif "stage=ui" in code:
            with start(*shlex.split(code)[3:]) as server:
                try:
                    address = next(
                        line for line in server.stdout if line.startswith("Open")
                    ).split()[1]
                    assert urllib.request.urlopen(address).status == 200
                finally:
                    server.terminate()
        elif kind == "sh":
            small = code.replace("4e4", "600 evaluation.final_episodes=4").replace("0,1,2", "0")
            status, output = command(*shlex.split(small)[3:])
            assert status == 0, output
    made = {path.name for path in Path("outputs").rglob("*")}
    assert made >= {"walker.onnx", "curve.png", "agents.gif", "report.html", "explain.html"}


def keys(block, prefix=""):
    for key, value in block.items():
        nested = isinstance(value, dict) and value
        yield from keys(value, f"{prefix}{key}.") if nested else [prefix + key]


@pytest.mark.parametrize(
    "line",
    [
        "env=unity algo.network.memory=true algo.self_play=true algo.behavioral_cloning.demo_path=x",
        "env=gym env.id=x algo=sac algo.reward_signals.gail.demo_path=x",
        "env=vmas algo=qmix",
        "env=vmas algo=masac",
        "env=vmas algo=coma_2018",
        "env=vmas algo=bc algo.teacher=x",
    ],
)
def test_it_lists_every_setting_that_the_source_accepts(line):
    listed = {key for _, key, _, _ in make_settings.rows()}
    accepted = {*keys(settings(line).plain()), *StageSettings.model_fields}
    missing = {
        key for key in accepted if not any(f"{each}.".startswith(f"{key}.") for each in listed)
    }
    assert {key for key in missing if not key.endswith(("._target_", ".name"))} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
