"""What MLflow's UI shows first: saved views of the score curves, and the runs' colours.

A saved view is an experiment tag that holds the UI's own state as JSON. The keys are those of
MLflow 3.18 and 3.19, and a browser test checks them. A UI that does not know one uses its default.
"""

import colorsys
import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pipeline.data.metrics import SCORE
from pipeline.runs.code import digest
from pipeline.runs.journal import safe_key
from pipeline.runs.tasks import plain_name
from pipeline.settings.nested import within

if TYPE_CHECKING:
    from mlflow import MlflowClient

#: The key of the task that a training run plays now.
TASK = "pipeline.task"
#: A sweep's parent and its jobs have this tag, so that one filter finds them all.
SWEEP = "pipeline.sweep"
#: Without this in its address, a page opens in MLflow's mode for generative models.
TRAINING_MODE = "workflowType=machine_learning"
_SETTINGS, _COLORS_USED, COLOR = "pipeline.settings", "pipeline.colors", "mlflow.runColor"
#: A sweep's parent, an evaluation and a tournament have no budget.
_TRAINING_RUNS = "params.max_steps != ''"
_ALL, _MOST_COLUMNS = "all", 8
#: Okabe and Ito's colours, which people with colour blindness can tell apart.
_PALETTE = ("0072b2", "d55e00", "009e73", "cc79a7", "e69f00", "56b4e9")
#: Runs that differ only in these keys share a colour.
_SAME_SETTINGS = ("seed", "run_name", "output_dir", "tracking")


def glance_at(task: str) -> str:
    """The name of a copy of the score's curve, one for each task, so that no two share an axis.

    Where no view applies, the UI sorts its charts by name, and these come first.
    """
    return safe_key(f"At a Glance/{plain_name(task)}")


@dataclass(frozen=True)
class View:
    """The score curves of some of an experiment's runs. Those of one task are ranked."""

    key: str
    name: str
    search_filter: str
    tasks: tuple[str, ...]
    varied: tuple[str, ...] = ()  # a sweep's keys
    is_search: bool = False  # Then they are plotted against the score.

    @classmethod
    def of_task(cls, key: str, name: str) -> Self:
        return cls(key, f"Scores in {name}"[:60], f"tags.`{TASK}` = '{key}'", (name,))

    @classmethod
    def of_experiment(cls, client: "MlflowClient", experiment_id: str) -> Self:
        """Its one task's view, or else a list of its training runs by task."""
        runs = client.search_runs([experiment_id], _TRAINING_RUNS)
        tasks = {run.data.tags.get(TASK, ""): run.data.tags.get("task", "") for run in runs}
        if len(tasks) == 1 and "" not in tasks:
            return cls.of_task(*tasks.popitem())
        scored = {key for run in runs for key in run.data.metrics}
        names = [name for name in tasks.values() if glance_at(name) in scored]
        return cls(_ALL, "All runs, by task", _TRAINING_RUNS, tuple(sorted(names[:_MOST_COLUMNS])))

    @classmethod
    def of_sweep(cls, sweep: dict[str, Any]) -> Self:
        uid, varied, is_search = sweep["uid"], tuple(sweep["varied"]), bool(sweep.get("search"))
        name = f"{'Search' if is_search else 'Sweep'} {uid[:6]} over {', '.join(varied)}"[:60]
        tasks = tuple(sweep.get("tasks", ()))
        return cls(uid[:8], name, f"tags.`{SWEEP}` = '{uid}'", tasks, varied, is_search)

    @property
    def _score(self) -> str | None:
        """The one curve that all its runs compete on, if there is one."""
        if self.key == _ALL:
            return None
        if len(self.tasks) == 1:
            return glance_at(self.tasks[0])
        return SCORE if self.is_search or not self.tasks else None  # An earlier format's sweep.

    @property
    def _curves(self) -> list[str]:
        """That one, or else a curve for each task."""
        return [self._score] if self._score else list(map(glance_at, self.tasks))

    @property
    def _order(self) -> str:
        """Any order but by date also unfolds a sweep's jobs."""
        return f"metrics.`{self._score}`" if self._score else "tags.`task`"

    @property
    def _columns(self) -> list[str]:
        keys = ["algo.name" if key == "algo" else key for key in self.varied]
        return [
            "attributes.`Dataset`",
            *(f"metrics.`{score}`" for score in self._curves or [SCORE]),
            *(f"params.`{key}`" for key in dict.fromkeys([*keys, "algo.name", "seed"])),
        ]

    def page(self, experiment_id: str) -> str:
        """The UI copies the filter and the order into the address, so Back and a reload keep those.

        It ignores the view if the address has them already.
        """
        mode = "TABLE" if self.key == _ALL else "CHART"
        query = f"{TRAINING_MODE}&compareRunsMode={mode}&viewStateShareKey={self.key}"
        return f"/#/experiments/{experiment_id}/runs?{query}"

    def save(self, client: "MlflowClient", experiment_id: str) -> None:
        """One that is there is left alone, since the user may have changed it. The list of all
        runs gains a column with each new task."""
        tag = f"mlflow.sharedViewState.{self.key}"
        if self.key == _ALL or tag not in client.get_experiment(experiment_id).tags:
            state, now = json.dumps(self._state()), int(1000 * time.time())
            view = {"name": self.name, "createdAt": now, "state": state}
            client.set_experiment_tag(experiment_id, tag, json.dumps(view))

    def _state(self) -> dict[str, Any]:
        line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
        sections: dict[str, list[dict[str, Any]]] = {
            "Score": [line | {"metricKey": curve} for curve in self._curves]
        }
        if self._score:
            sections["Score in training"] = [line | {"metricKey": "Environment/Return"}]
        if self.is_search:
            keys = self.varied
            parallel = {
                "type": "PARALLEL",
                "selectedParams": keys,
                "selectedMetrics": [self._score],
            }
            scatter = {"type": "SCATTER", "yaxis": {"type": "METRIC", "key": self._score}}
            scatters = [scatter | {"xaxis": {"type": "PARAM", "key": key}} for key in keys[:20]]
            sections = {"Settings": [parallel], **sections, "Each setting": scatters}
        return {
            "searchFilter": self.search_filter,
            "orderByKey": self._order,
            "orderByAsc": not self._score,
            "selectedColumns": self._columns,
            "runsHiddenMode": "SHOW_ALL" if self.is_search else "FIRST_20_RUNS",
            "isAccordionReordered": True,  # Or the sections are sorted by name.
            "compareRunSections": [
                {"uuid": name, "name": name, "display": True, "columns": min(len(charts), 2)}
                | {"cardHeight": 300 if name == "Settings" else 360}  # So that it fits the screen.
                for name, charts in sections.items()
            ],
            "compareRunCharts": [
                chart | {"uuid": f"{name} {number}", "metricSectionId": name}
                for name, charts in sections.items()
                for number, chart in enumerate(charts)
            ],
        }


def name_and_color(
    client: "MlflowClient", experiment_id: str, name: str, params: dict[str, Any]
) -> tuple[str, dict[str, str]]:
    """For a new run. Seeds of one setting share a colour, and a repeated run is numbered."""
    if "max_steps" not in params:  # A sweep's parent, an evaluation or a tournament has no curve.
        return name, {COLOR: "#999999"}
    settings = digest(sorted(p for p in params.items() if not within(p[0], _SAME_SETTINGS)))
    alike = client.search_runs([experiment_id], f"tags.`{_SETTINGS}` = '{settings}'")
    if not (color := alike[0].data.tags.get(COLOR) if alike else None):
        used = int(client.get_experiment(experiment_id).tags.get(_COLORS_USED, 0))
        client.set_experiment_tag(experiment_id, _COLORS_USED, used + 1)
        color = _color(used)
    taken = {run.info.run_name for run in alike}
    names = [name, *(f"{name} ({number + 2})" for number in range(len(alike)))]
    return next(each for each in names if each not in taken), {_SETTINGS: settings, COLOR: color}


def _color(number: int) -> str:
    """Past the palette, steps of the golden angle keep each hue away from the latest ones."""
    rgb = colorsys.hsv_to_rgb(0.382 * number % 1, 0.85, 0.5 + 0.2 * (number % 3))
    generated = bytes(round(255 * part) for part in rgb).hex()
    return f"#{_PALETTE[number] if number < len(_PALETTE) else generated}"
