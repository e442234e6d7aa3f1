"""What MLflow's UI shows: names, colours, descriptions, models, and the first screen."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

from helpers import QUIET, SMALL, stage, start, toy, train, wait_until
from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.runs import checkpoints
from pipeline.runs.description import short_name
from pipeline.runs.journal import curves
from pipeline.stages import ui
from pipeline.system import shell
from pipeline.system.files import read_json
from pipeline.tracking import server
from pipeline.tracking.views import View
from stores import client_of, free_port, is_up, runs_in

TINY = f"{toy('Echo')} {SMALL} max_steps=2000 evaluation.interval=500 "
NOTE = "mlflow.note.content"


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """An empty store, which is faster to copy than to create."""
    client_of(folder := tmp_path_factory.mktemp("blank"))
    return folder


@pytest.fixture(scope="module")
def swept(tmp_path_factory, blank):
    """An output folder with a sweep in which only the later setting learns, and a search."""
    outputs = shutil.copytree(blank, tmp_path_factory.mktemp("ui") / "outputs")
    shared = [*f"{QUIET} {TINY} algo=ppo".split(), f"output_dir={outputs}"]
    main.run([*shared, "-m", "algo.learning_rate=1e-9,0.01", "seed=0,1"])
    search = "search=optuna hydra.sweeper.n_trials=3 confirmations=1 experiment=tuning"
    main.run([*shared, *search.split(), "max_steps=500", "algo.beta=interval(0.001,0.1)"])
    for model in outputs.rglob("*.onnx"):  # They are slow to log, and have tests of their own.
        model.unlink()
    return outputs


@pytest.fixture(scope="module")
def served(swept):
    """The process of `stage=ui` for the sweep, its port, and the address that it prints."""
    process = start(
        "stage=ui", f"run={next(swept.glob('*_sweep'))}", f"port={(port := free_port())}"
    )
    try:
        yield (
            process,
            port,
            next(line for line in process.stdout if line.startswith("Open")).split()[1],
        )
    finally:
        process.terminate()
        process.communicate()


def on_screen(browser, selector, value):
    """`value`, a script in `e`, of each element that matches and lies wholly in the window."""
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].filter(e => {"
        "  const box = e.getBoundingClientRect();"
        "  return box.width && box.top > 0 && box.bottom < innerHeight && box.right < innerWidth;"
        f"}}).sort((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)"
        f".map(e => {value})",
        selector,
    )


@pytest.mark.slow
def test_the_printed_address_shows_who_won_with_no_click(browser, served):
    browser.get(served[2])
    lines = (".scatterlayer .trace:has(.point) .js-line", "e.style.stroke")
    wait_until(lambda: len(on_screen(browser, *lines)) == 4, 60)
    colors = on_screen(browser, *lines)  # The highest curve's comes first.
    assert colors[0] == colors[1] != colors[2] == colors[3]
    (title,) = on_screen(
        browser, "[data-testid=experiment-view-compare-runs-card] h4", "e.innerText"
    )
    assert title.startswith("At a Glance/Echo")
    names = on_screen(browser, ".ag-row a", "e.innerText")
    assert [name.split()[0] for name in names] == ["lr=0.01"] * 2 + ["lr=1e-09"] * 2 + ["sweep"]
    assert "Model registry" in on_screen(browser, "aside a", "e.innerText")  # Not GenAI's menu.


@pytest.mark.slow
def test_a_search_opens_on_its_settings_against_their_scores(browser, served, swept, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:secret@127.0.0.1:{served[1]}")
    browser.get("about:blank")
    line = ui.how_to_open(next(swept.glob("*_search")), swept)
    assert "secret" not in line
    browser.get(line.split()[-1])
    axes = wait_until(
        lambda: on_screen(browser, ".parcoords .dimension .label", "e.textContent"), 60
    )
    score, setting = sorted(axes)  # MLflow may shorten a long label in the middle.
    assert score.startswith("At a G") and setting == "algo.beta"


@pytest.mark.slow
def test_unlike_tasks_are_listed_apart_and_a_failure_explains_itself(browser, served, swept):
    shared = [*QUIET.split(), f"output_dir={swept}", "experiment=mixed", "algo=ppo", "max_steps=16"]
    main.run(shared)
    with pytest.raises(PipelineError):
        main.run([*shared, "-m", "env=gym", "env.id=CartPole-v1,Absent-v0"])
    stage(f"stage=sync output_dir={swept}")
    client = client_of(swept)
    experiment = client.get_experiment_by_name("mixed").experiment_id
    (view := View.of_experiment(client, experiment)).save(client, experiment)
    assert view.tasks == ("CartPole-v1", "dungeon")

    def cells(column):
        return wait_until(
            lambda: on_screen(browser, f".ag-cell[col-id*='{column}']", "e.innerText"), 60
        )

    browser.get("about:blank")
    browser.get(f"http://127.0.0.1:{served[1]}{view.page(experiment)}")
    assert [bool(text.strip("-")) for text in cells("Glance/CartPole")] == [False, True, False]
    browser.find_element("link text", "Absent-v0").click()
    wait_until(
        lambda: "Failed at step 0. env.id" in browser.find_element("tag name", "body").text, 60
    )
    for go in (browser.back, browser.refresh):
        go()
        assert [text.split()[0] for text in cells("Dataset")] == [
            "Absent-v0",
            "CartPole-v1",
            "dungeon",
        ]
        assert [text.split()[0] for text in cells("Source")] == ["failed", "score", "score"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGHUP")
@pytest.mark.slow
def test_the_server_ends_with_its_terminal(served):
    process, port, _ = served
    wait_until(lambda: is_up(port))
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 130 and not is_up(port)


def test_the_default_port_gives_way_and_a_chosen_one_does_not(monkeypatch):
    def started(command, **options):
        raise LookupError(*command)

    monkeypatch.setattr(server.processes, "start", started)
    monkeypatch.setattr(server, "_is_listening", {5000, 5001}.__contains__)
    with pytest.raises(LookupError) as stop:
        server.serve_ui("sqlite:///mlflow.db", Path().absolute(), 5000, "/")
    assert "--port=5002" in stop.value.args
    with pytest.raises(PipelineError, match="Port 5001 is in use"):
        server.serve_ui("sqlite:///mlflow.db", Path().absolute(), 5001, "/")


@pytest.fixture
def store(blank):
    shutil.copytree(blank, "outputs")
    return client_of()


@pytest.mark.slow
def test_a_misspelt_experiment_is_refused_and_an_unused_default_is_not(store, monkeypatch):
    number, pages = store.create_experiment("rewards"), []
    monkeypatch.setattr(ui, "serve_ui", lambda *arguments: pages.append(arguments[-1]))
    with pytest.raises(PipelineError, match="Did you mean 'rewards'"):
        stage("stage=ui experiment=rewrds")
    stage("stage=ui")
    assert pages[0].startswith(f"/#/experiments/{number}/runs?")


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("algo=ppo algo.learning_rate=0.00031234 seed=1", "ppo lr=0.000312 seed=1"),
        ("env.id=CartPole-v1 algo.network.hidden_units=64", "CartPole-v1 hidden=64"),
        ("a.gail.strength=1 a.rnd.strength=0.5", "gail.strength=1 rnd.strength=0.5"),
    ],
)
def test_names_are_short(overrides, name):
    assert short_name(overrides.split()) == name


@pytest.mark.slow
def test_single_runs_can_be_told_apart_and_seeds_share_a_colour(store):
    for line in ("", "", "seed=1", "algo.learning_rate=0.01"):
        folder = train(f"algo=ppo max_steps=1 evaluation.final_episodes=1 {line}").folder
        for model in folder.rglob("*.onnx"):
            model.unlink()
        stage(f"stage=sync run={folder}")
    runs = runs_in(store)[::-1]
    assert [run.info.run_name.replace(" max_steps=1", "") for run in runs] == [
        *("ppo dungeon", "ppo dungeon (2)", "ppo seed=1 dungeon", "ppo lr=0.01 dungeon")
    ]
    colors = [run.data.tags["mlflow.runColor"] for run in runs]
    assert colors[0] == colors[1] == colors[2] != colors[3]
    assert min(runs[0].data.metrics) == "At a Glance/dungeon" and "_ppo-dungeon" in folder.name


def test_the_description_gives_the_result_the_lessons_and_the_command(store):
    def lesson(name, threshold):
        criteria = f"{{threshold:{threshold},min_lesson_length:16}}"
        return f"{{name:'{name}',parameters:{{level:1}},completion_criteria:{criteria}}}"

    lessons = f"[{lesson('easy', -1)},{lesson('<b>*', 9)},{{name:last,parameters:{{level:2}}}}]"
    result = train(f"{toy('Graded')} curriculum.lessons.l={lessons} max_steps=200")
    stage("stage=sync")
    (run,) = runs_in(store)
    began = next(s for s, n in curves(result.folder)["Environment/Lesson Number/l"] if n == 1)
    assert run.data.tags[NOTE].split("\n\n")[1:] == [
        f"To repeat it: ` {shell.command(repeat=result.folder)} `",  # Its own is too long to show.
        f"Lessons of l: easy (step 0), &#60;b&#62;&#42; (step {began}), last (not reached).",
    ]
    assert run.data.tags[NOTE].startswith(f"**Score: {result.eval_return:.4g}** ")
    assert "over 16 episodes of Graded, level 2" in run.data.tags[NOTE]

    store.set_tag(run.info.run_id, NOTE, "My own notes.")
    stage(f"resume={result.folder} max_steps=300")
    stage("stage=sync")
    assert runs_in(store)[0].data.tags[NOTE] == "My own notes."


def test_a_resumed_run_has_one_scored_model_of_each_name_and_no_stale_error(store):
    def models():
        stage("stage=sync")
        return sorted(
            store.search_logged_models(["1"]), key=lambda m: (m.name, m.creation_timestamp)
        )

    with pytest.raises(RuntimeError):
        train(f"{toy('Faulty')} {SMALL} evaluation.interval=32 env.kwargs={{tick:9,fault:raise}}")
    (folder,) = Path("outputs").glob("*Faulty")
    store.create_registered_model("kept")
    store.create_model_version("kept", (registered := models()[-1]).artifact_location)
    assert "**Failed** at step" in runs_in(store)[0].data.tags[NOTE]

    stage(f"resume={folder} max_steps=400 env.kwargs.tick=999 algo.beta=0.5")
    best, kept, final = models()
    summary, saved = read_json(folder / "summary.json"), folder / "checkpoints" / "best.safetensors"
    assert (best.name, kept.model_id, final.name) == ("best", registered.model_id, "model")
    assert {m.key: m.value for m in final.metrics} == {
        "Score": summary["eval_return"],
        "Step": summary["steps"],
    }
    assert {m.key: m.value for m in best.metrics} == {
        "Score": summary["best_return"],
        "Step": checkpoints.read(saved)["steps"],
    }
    assert final.params["algo.beta"] == "0.5" and "error" not in runs_in(store)[0].data.tags


def test_a_sweeps_view_has_a_column_for_each_key_and_a_chart_for_each_task():
    sweep = {"uid": "0" * 32, "varied": ["algo.learning_rate"], "tasks": ["dungeon", "baton"]}
    state = View.of_sweep(sweep)._state()
    assert "params.`algo.learning_rate`" in state["selectedColumns"]
    charts = [chart["metricKey"] for chart in state["compareRunCharts"]]
    assert charts == ["At a Glance/dungeon", "At a Glance/baton"]
    assert not state["orderByKey"].startswith("metrics.")
