"""Reports: their statistics, their verdicts and their files."""

import csv
import re
import shutil
import subprocess
import uuid
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import pipeline
from helpers import QUIET, ROOT, SMALL, StopAt, stage, train
from pipeline.errors import PipelineError, StoppedError
from pipeline.report import figures, pictures, statistics, tables
from pipeline.report.comparison import Comparison, Group
from pipeline.report.grouping import label_runs
from pipeline.report.writing import ReportPages, ReportSettings
from pipeline.settings.migrate import migrate
from pipeline.settings.nested import flattened
from pipeline.system.files import read_json
from pipeline.tracking.history import RunHistory, _migrated

#: [seeds, tasks], as rliable takes them.
OURS = np.array([[1, 5, 9], [3, 4, 7], [2, 8, 7], [6, 5, 10], [0, 3, 4]]) / 10
THEIRS = np.array([[2, 1, 7], [0, 4, 3], [1, 2, 8], [1, 6, 5], [4, 0, 2]]) / 10
ODD = "=cmd|<script>$x_1$ \\input{a}& 走る"


def runs(algo, finals, task="Game", **params):
    steps = np.array([100.0, 200.0])
    x = {"steps": steps, "ticks": steps / 4, "seconds": steps / 10}
    params |= {"algo.name": algo, "env.id": task}
    return [
        RunHistory(uuid.uuid4().hex, "", "FINISHED", params | {"seed": str(seed)}, x, np.array([0.0, final]))
        for seed, final in enumerate(finals)
    ]  # fmt: skip


def report(found, target=None, x="steps"):
    settings = ReportSettings(
        metric="Evaluation/Return", target=target, x=x, runs=[], exclude=[], labels={}
    )
    return ReportPages(label_runs(found, {}), settings, [], {})


def rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_label_names_no_budget_that_the_run_did_not_have():
    found = runs("ppo", [1], max_steps="500", max_ticks="10")
    found += runs("ppo", [1], max_steps="90", max_ticks="None")
    labels = [each.label for each in label_runs(found, {})]
    assert len(set(labels)) == 2 and not any("500" in label for label in labels)


def test_the_estimates_are_rliables():
    """The expected values are from rliable 1.2.0, with 50,000 resamples."""
    ours, theirs, bootstrap = list(OURS.T), list(THEIRS.T), statistics.stratified_bootstrap
    for found, wanted, tolerance in [
        (bootstrap(statistics.interquartile_mean, ours), (0.488889, 0.377778, 0.611111), 0.012),
        (
            bootstrap(statistics.probability_of_improvement, ours, theirs),
            (0.713333, 0.513333, 0.886833),
            0.02,
        ),
        (
            bootstrap(partial(statistics.performance_profile, threshold=0.45), ours),
            (0.533333, 0.333333, 0.733333),
            1e-6,
        ),
    ]:
        assert found.value == pytest.approx(wanted[0], abs=1e-6)
        assert found == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("seeds", range(1, 9))
def test_on_one_task_the_statistics_are_the_trimmed_mean_and_mann_whitneys(seeds):
    x, y = np.random.default_rng(seeds).normal([[0], [1]], size=(2, seeds))
    assert statistics.interquartile_mean([x]) == pytest.approx(stats.trim_mean(x, 0.25))
    exact = stats.mannwhitneyu(x, y, method="exact").pvalue
    assert statistics.rank_test([x], [y]) == pytest.approx(exact, abs=0.012)


def test_a_task_with_fewer_seeds_weighs_the_same():
    assert statistics.interquartile_mean([np.ones(6), np.zeros(2)]) == 0.5


def test_the_seeds_asked_for_find_a_real_gap_four_times_in_five():
    rng, seeds = np.random.default_rng(0), round(statistics.seeds_needed(0.75, tasks=1))
    x, y = rng.normal([[[2**0.5 * stats.norm.ppf(0.75)]], [[0]]], size=(2, 2000, seeds))
    assert 0.77 < np.mean(stats.mannwhitneyu(x, y, axis=1).pvalue < 0.05) < 0.87


@pytest.mark.parametrize(
    ("a", "b", "headline"),
    [
        (
            [1, 2, 3, 4, 9],
            [10, 11, 12, 13, 1000],
            "algo=b wins, with 12.00 against 3.00 for algo=a.",
        ),
        ([1, 2], [10, 11], "No winner yet: algo=b leads .* luck. About 4 more seeds"),
        ([1], [9], "No winner yet: .* About 5 more seeds"),
        ([1, 3, 5, 7, 9], [2, 4, 6, 8, 10], "No winner yet: .* only 60% .* over 100 seeds"),
        ([5, 5], [5, 5], "No winner: algo=a and algo=b both score 5.000."),
    ],
)
def test_the_headline_says_who_won_or_how_many_more_seeds_would_tell(a, b, headline):
    assert re.match(headline, report(runs("a", a) + runs("b", b)).headline)


def test_every_cell_is_about_its_own_row_and_none_contradicts_the_headline():
    made = report(
        runs("a", [9, 9, 9, 9]) + runs("b", [8, 8]) + runs("c", [1] * 7 + [6]), 5, "ticks"
    )
    assert made.headline.startswith("No winner yet") and made.headline.endswith("worse: algo=c.")
    assert [row[3:] for row in made.sections[0].table] == [
        ["Ticks to score 5", "Verdict", "Chance of beating the top row"],
        ["50 (4 of 4 got there)", "leads so far", ""],
        ["50 (2 of 2 got there)", "trails so far", "too few seeds"],
        ["1 of 8 got there", "worse", "0.00"],
    ]
    assert made.sections[0].table[1][2] == "9.000"  # Equal scores are no proof of certainty.
    tied = report(runs("a", [5, 5]) + runs("b", [5, 5])).sections[0].table
    assert [row[-2] for row in tied] == ["Verdict", "tied", "tied"]
    assert "to score" not in report(runs("a", [0, 0]) + runs("b", [0, 0])).text()


def test_tasks_are_ranked_apart_and_pooled_only_once_normalised():
    found = runs("a", [1000, 990, 980], "Big") + runs("b", [970, 960, 950], "Big")
    for task, rate in (("Small", "0.1"), ("Tiny", "0.2")):  # Each was tuned for its task.
        found += runs("a", [0.1, 0.2, 0.3], task, lr=rate) + runs("b", [0.8, 0.9, 1], task, lr=rate)
    made = report(found + runs("a", [1], "Extra"))
    leaders = {section.title: section.table[1][0] for section in made.sections}
    assert leaders == {
        "Across the tasks, without Extra": "algo=b",
        "Big": "algo=a",
        "Extra": "algo=a",
        "Small": "algo=b",
        "Tiny": "algo=b",
    }
    assert made.sections[0].table[1][2].startswith("0.936")  # .9, .9, .95, .96 and .97
    assert "different environments" in report(runs("a", [1]) + runs("b", [2], "Other")).headline


def test_an_environments_own_settings_make_another_task():
    found = runs("a", [1], **{"env.kwargs.size": "5"}) + runs("a", [2], **{"env.kwargs.size": "9"})
    titles = [section.title for section in report(found).sections]
    assert titles[1:] == ["Game env.kwargs.size=5", "Game env.kwargs.size=9"]


def test_no_run_is_dropped_or_counted_twice_without_a_note():
    fresh = replace(runs("w", [0, 1])[1], confirmation=True)
    failed = replace(runs("b", [1])[0], status="FAILED")
    made = report([*runs("a", [1]), *runs("a", [2]), failed, *runs("w", [9]), fresh])
    assert [row[:3] for row in made.sections[0].table[1:]] == [
        ["algo=a", "1", "2.000"],
        ["algo=w", "1", "1.000"],
        ["algo=b", "1 (1 failed)", "0.000"],
    ]
    assert [text for text, _ in made.notes] == [
        "algo=a on Game, seed 0: a later run repeated it, and that one counts",
        "algo=b on Game, seed 0: FAILED, so it counts as the worst score.",
    ]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A report on two tasks, with an awkward name in it, and the runs that it is of."""
    found = [
        run for task in "XY" for algo in (ODD, "b") for run in runs(algo, [1, len(algo)], task)
    ]
    found += [replace(run, status="RUNNING") for run in runs("b", [1], "X", lr="1")]
    folder = tmp_path_factory.mktemp("report")
    (folder / "ticks.png").touch()
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # That depends on the machine.
        warnings.filterwarnings("ignore", category=DeprecationWarning)  # Within an old matplotlib.
        return {path.name: path for path in report(found).write(folder, ODD)}, found


def test_names_stay_text_and_every_number_can_be_traced(written):
    files, found = written
    assert sorted(files) == [
        *(
            "aggregate.csv",
            "aggregate.pdf",
            "aggregate.png",
            "curves.csv",
            "report.html",
            "runs.csv",
        ),
        *("seconds.pdf", "seconds.png", "steps.pdf", "steps.png", "table.csv", "table.tex"),
    ]
    page, latex = (files[name].read_text("utf-8") for name in ("report.html", "table.tex"))
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert r"\$x\_1\$ \textbackslash{}input\{a\}\&" in latex
    scores = {row["run_id"]: float(row["score"]) for row in rows(files["runs.csv"])}
    assert scores == {run.run_id: run.values[-1] for run in found}
    for row in rows(files["table.csv"]):
        assert float(row["iqm"]) == np.mean([scores[run] for run in row["run_ids"].split()])
    assert [len(row["run_ids"].split()) for row in rows(files["aggregate.csv"])] == [4, 4]


def test_a_cell_that_begins_like_a_formula_is_not_one(tmp_path):
    tables.write_csv(tmp_path / "a.csv", [{"task": ODD, "score": -1.0}])
    assert rows("a.csv") == [{"task": f"'{ODD}", "score": "-1.0"}]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.slow
def test_the_page_fits_a_phone(written):
    shutil.copy(written[0]["report.html"], "report.html")
    # In a frame, since Chromium has no window this narrow.
    Path("phone.html").write_text(
        """<iframe src="report.html" width="390" height="9000" onload="
        const page = this.contentDocument, name = page.querySelector('td');
        document.body.innerText = [page.documentElement.scrollWidth, name.offsetWidth].join(' ')
        "></iframe>"""
    )
    flags = (
        "--headless --no-sandbox --allow-file-access-from-files --user-data-dir=profile --dump-dom"
    )
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    browser = ["chromium", *flags.split(), offline, Path("phone.html").absolute().as_uri()]
    shown = subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout
    page_width, name_width = map(int, re.search(r"<body>(\d+) (\d+)", shown).groups())
    assert page_width <= 390 and name_width > 300


@pytest.mark.slow
def test_a_run_that_was_extended_is_kept_apart_and_ticks_are_the_environments(monkeypatch, said):
    monkeypatch.setattr(figures, "draw", lambda *_: None)  # For speed.
    line = f"{SMALL} env.num_envs=4 evaluation.final_episodes=2"
    extended = train(f"{line} max_steps=100").folder
    stage(f"resume={extended} max_steps=200 {QUIET}".replace("episodes=16", "episodes=2"))
    fresh = train(f"{line} max_steps=200 seed=1").folder
    for model in Path().rglob("*.onnx"):  # They only make this slow.
        model.unlink()
    stage("stage=sync")
    stage("stage=report report.x=ticks")
    found = {row["settings"]: row for row in rows("outputs/reports/pipeline/runs.csv")}
    assert sorted(found) == ["max_steps=100 then 200", "max_steps=200"]
    assert "seed 0: resumed (max_steps=100 then 200), so not pooled" in said.text
    summary, row = read_json(fresh / "summary.json"), found["max_steps=200"]
    assert (row["run_id"], float(row["ticks"])) == (summary["run_id"], summary["ticks"])
    assert summary["ticks"] < summary["steps"] == float(row["steps"])
    with pytest.raises(PipelineError, match="Did you mean 'Evaluation/Return'"):
        stage("stage=report report.metric=Evaluation/Retrun")


def test_a_setting_that_mostly_diverges_does_not_win():
    risky = runs("risky", [9, 9.1, 9.2, 9.3] + [8] * 6)
    risky[4:] = [replace(run, status="FAILED", error="It holds a NaN.") for run in risky[4:]]
    made = report(risky + runs("safe", np.linspace(5, 6, 10)))
    assert [row[:2] for row in made.sections[0].table[1:]] == [
        ["algo=safe", "10"],
        ["algo=risky", "10 (6 failed)"],
    ]
    assert made.text().count("counts as the worst score. It holds a NaN.") == 6


def names_a_loser(scores):
    groups = [Group(str(n), [runs("a", finals)]) for n, finals in enumerate(scores)]
    return any(challenge.lost for challenge in Comparison("", groups).challenges.values())


@pytest.mark.parametrize("kind", ["normal", "solved or not"])
def test_like_settings_are_seldom_told_apart(kind):
    """A loser needs the corrected p-value below the level, so this bounds the report's verdicts."""
    rng = np.random.default_rng(0)
    sweeps = rng.normal(size=(200, 12, 5))
    if kind == "solved or not":
        sweeps = (sweeps > 0) + rng.normal(0, 0.01, sweeps.shape)
    least = [statistics.all_pairs_test([[seeds] for seeds in sweep]).min() for sweep in sweeps]
    assert 0.01 < np.mean(np.less(least, statistics.SIGNIFICANCE)) < 0.085


def test_a_gap_that_is_luck_names_no_loser_and_a_real_one_does():
    scores = np.random.default_rng(1).normal(size=(12, 5))
    scores[0], scores[1] = [0.1, 0.3, 0.6, 0.9, 1.4], [-0.1, -0.3, -0.5, -0.9, -1.3]
    assert not names_a_loser(scores)
    scores[0] += 8
    assert names_a_loser(scores)


def test_stopped_runs_are_compared_at_the_steps_that_they_share():
    def stopped(run, steps, score):
        x = {axis: np.array([steps]) for axis in run.x}
        return replace(run, status="KILLED", x=x, values=np.array([score]))

    early, tried = stopped(runs("a", [0])[0], 150.0, 7), stopped(runs("c", [0])[0], 10.0, 0)
    made = report([early, tried, *runs("b", [10])])
    assert [row[:3] for row in made.sections[0].table[1:]] == [
        ["algo=a", "1", "7.000"],
        ["algo=b", "1", "5.000"],
    ]
    assert "compared at step 150" in made.text() and "stopped too early to compare" in made.text()


def labels_of(found, **options):
    return sorted({(each.task, each.label) for each in label_runs(found, {}, **options)})


def test_runs_are_told_apart_by_the_code_that_differs_and_by_no_other():
    def coded(seed, **code):
        return replace(runs("a", [1, 1, 1])[seed], code=code)

    assert len(labels_of([coded(0, loss="1"), coded(1, loss="1", other="7")])) == 1
    found = labels_of([coded(0, loss="1"), coded(1, loss="2"), coded(2, loss="1")])
    assert [label[:5] for _, label in found] == ["code=", "code="]
    older = [replace(run, commit=c) for run, c in zip(runs("a", [1, 1]), "ab", strict=True)]
    assert labels_of(older) == [("Game", "commit=a"), ("Game", "commit=b")]
    builds = [replace(run, build=c) for run, c in zip(runs("a", [1, 1]), "ab", strict=True)]
    assert [task for task, _ in labels_of(builds)] == ["Game build=a", "Game build=b"]


def test_lessons_that_end_elsewhere_are_another_task():
    def ending_at(size):
        key = "curriculum.lessons.l.{}.parameters.size.value"
        return runs("a", [1], **{key.format(0): "1.0", key.format(1): size})

    assert len({task for task, _ in labels_of(ending_at("9.0") + runs("a", [1]))}) == 1
    found = labels_of(ending_at("9.0") + ending_at("5.0"))
    assert [task for task, _ in found] == ["Game env.kwargs.size=5", "Game env.kwargs.size=9"]


def test_labels_have_all_that_differs_and_no_more_and_can_be_chosen():
    found = runs("a", [1], lr="1", batch="8") + runs("a", [1], lr="2", batch="9")
    found += runs("b", [1], lr="1", batch="8")
    assert [label for _, label in labels_of(found)] == [
        *("algo=a lr=1 batch=8", "algo=a lr=2 batch=9", "algo=b")
    ]
    assert ("Game", "Ours") in labels_of(found, names={"Ours": "algo=a lr=2.0"})
    with pytest.raises(PipelineError, match="fits both"):
        labels_of(found, names={"Ours": "algo=a"})
    named = runs("a", [1], lr="1", run_name="first") + runs("a", [1], lr="2", run_name="second")
    assert [label for _, label in labels_of(named)] == ["first (lr=1)", "second (lr=2)"]


def test_the_files_have_the_curves_the_colours_of_the_ui_and_no_verdicts(monkeypatch):
    lines = []

    def draw(panels, *files):
        with pictures.new_figure(4, 3) as figure:
            panels[0](axes := figure.add_subplot())
            lines.append({line.get_label().strip(): line.get_color() for line in axes.lines})

    monkeypatch.setattr(figures, "draw", draw)
    found = [replace(run, color="#d55e00") for run in runs("a", [1, 2])]
    found += [replace(run, color="#0072b2") for run in runs("b", [3, 4])]
    report(found).write(Path("report"), "")
    assert lines[0] == {"algo=a": "#d55e00", "algo=b": "#0072b2"}
    points = [(row["run_id"], row["steps"], row["score"]) for row in rows("report/curves.csv")]
    assert len(points) == 8 and (found[3].run_id, "200.0", "4.0") in points
    assert "so far" not in Path("report/table.tex").read_text("utf-8")
    page = Path("report/report.html").read_text("utf-8")
    assert found[0].run_id in page and "<a " not in page


def test_a_searchs_winner_is_announced_with_its_command():
    trials = [{"number": 0, "values": {"lr": 1}, "outcome": "finished", "score": 2.0}]
    search = {"trials": trials, "winner": 0, "confirmed": 1.0, "command": "pipeline lr=1"}
    found = [*runs("a", [2]), replace(runs("a", [0, 1])[1], confirmation=True)]
    settings = ReportSettings(metric="m", target=None, x="steps", runs=[], exclude=[], labels={})
    made = ReportPages(label_runs(found, {}), settings, [], search | {"logarithmic": []})
    assert made.text().endswith("To train it: pipeline lr=1") and not made.notes
    assert "` pipeline lr=1 `" in made.markdown("") and "2&emsp;" in made.markdown("")


def test_names_of_lessons_do_not_overlap():
    with pictures.new_figure(6.4, 3.6) as figure:
        (axes := figure.add_subplot()).set_xlim(0, 1000)
        pictures._mark_lessons(axes, [(step, f"lesson {step}") for step in (1, 2, 3, 500)])
        assert [text.get_text() for text in axes.texts] == ["lesson 500", "lesson 3"]


@pytest.mark.slow
def test_runs_that_were_stopped_failed_or_skipped_lessons_are_reported_as_that(monkeypatch):
    monkeypatch.setattr(figures, "draw", lambda *_: None)  # For speed.
    line = f"{SMALL} env.num_envs=4 evaluation.final_episodes=2 max_steps=100"
    train(line)
    train(f"{line} seed=1 lesson.dungeon=1")
    with pytest.raises(StoppedError):
        pipeline.train(*(QUIET + line).split(), "seed=2", callbacks=[StopAt(60)])
    for model in Path().rglob("*.onnx"):
        model.unlink()
    stage("stage=sync")
    stage("stage=report")
    found = rows("outputs/reports/pipeline/runs.csv")
    assert [(row["settings"], row["status"], row["left_out"]) for row in found] == [
        ("lesson=dungeon:1", "FINISHED", ""),
        ("the rest", "FINISHED", ""),
        ("the rest", "KILLED", ""),
    ]
    stage(["stage=report", "report.exclude=['seed=1']", "report.labels.Ours='seed=0'"])
    assert [row["settings"] for row in rows("outputs/reports/pipeline/runs.csv")] == ["Ours"] * 2
    with pytest.raises(PipelineError, match="no run is 'seed=7'"):
        stage(["stage=report", "report.runs=['seed=7']"])


def test_the_settings_that_a_later_format_added_tell_no_runs_apart():
    stored = yaml.safe_load((ROOT / "tests/format_1/ppo/config.yaml").read_bytes())
    old, new = (
        {k: str(v) for k, v in flattened(each).items()} for each in (stored, migrate(stored))
    )
    assert "max_lag" not in old and _migrated(old) == new


def test_greedy_and_sampled_scores_are_not_ranked_together():
    found = runs("a", [1], **{"evaluation.deterministic": "True"}) + runs("a", [2])
    assert [task for task, _ in labels_of(found)] == ["Game", "Game actions=greedy"]
