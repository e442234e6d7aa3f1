"""The manual against the source."""

import re

import pytest

import make_settings
from helpers import ROOT, settings
from pipeline.stages.command import StageSettings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current_and_explains_every_key():
    assert make_settings.PAGE.read_text("utf-8") == make_settings.page(), "Run `make docs`."
    assert [key for _, key, _, meaning in make_settings.rows() if not meaning] == []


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
