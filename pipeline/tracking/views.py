"""What MLflow's UI shows first: saved views of the score curves, and the runs' colours.

A saved view is an experiment tag that holds the UI's own state as JSON. The keys are those of
MLflow 3.18, and a browser test checks them. A UI that does not know one uses its default.
"""

import colorsys
import json
import time
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pipeline.data.metrics import SCORE
from pipeline.settings.nested import within

if TYPE_CHECKING:
    from mlflow import MlflowClient

#: A copy of the score's curve. Where no view applies, the UI sorts by name, and this comes first.
SCORE_COPY = "At a Glance/Score"
#: A sweep's parent and its jobs have this tag, so that one filter finds them all.
SWEEP = "pipeline.sweep"
#: Without this in its address, a page opens in MLflow's mode for generative models.
TRAINING_MODE = "workflowType=machine_learning"
_SETTINGS, _COLORS_USED, _COLOR = "pipeline.settings", "pipeline.colors", "mlflow.runColor"
#: Okabe and Ito's colours, which people with colour blindness can tell apart.
_PALETTE = ("0072b2", "d55e00", "009e73", "cc79a7", "e69f00", "56b4e9")
#: Runs that differ only in these keys share a colour.
_SAME_SETTINGS = ("seed", "run_name", "output_dir", "tracking")


@dataclass(frozen=True)
class View:
    """The score curves of some of an experiment's runs, best run first."""

    key: str = "scores"
    name: str = "Scores of all runs"
    search_filter: str = ""
    searched: tuple[str, ...] = ()  # a search's keys, which are plotted against the score

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """A sweep's runs, or for a single run all runs in the same environment."""
        if sweep := config.get("sweep"):
            uid, varied, is_search = sweep["uid"], tuple(sweep["varied"]), sweep.get("search")
            name = f"{'Search' if is_search else 'Sweep'} {uid[:6]} over {', '.join(varied)}"[:60]
            return cls(uid[:8], name, f"tags.`{SWEEP}` = '{uid}'", varied if is_search else ())
        env = config.get("env") or {}
        key = "id" if env.get("id") else "name"
        if "algo" not in config or not env.get(key) or set(env[key]) & set("'\\"):
            return cls()  # MLflow's filters cannot escape a quote.
        same = f"params.env.{key} = '{env[key]}'"
        return cls(_digest(same), f"Scores in {env[key]}", same)

    def page(self, experiment_id: str) -> str:
        query = f"{TRAINING_MODE}&compareRunsMode=CHART&viewStateShareKey={self.key}"
        return f"/#/experiments/{experiment_id}/runs?{query}"

    def save(self, client: "MlflowClient", experiment_id: str) -> None:
        """A view that is there already is left alone, since the user may have changed it."""
        tag = f"mlflow.sharedViewState.{self.key}"
        if tag not in client.get_experiment(experiment_id).tags:
            state, now = json.dumps(self._state()), int(1000 * time.time())
            view = {"name": self.name, "createdAt": now, "state": state}
            client.set_experiment_tag(experiment_id, tag, json.dumps(view))

    def _state(self) -> dict[str, Any]:
        line = {"type": "LINE", "xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0}
        sections: dict[str, list[dict[str, Any]]] = {
            "Score": [line | {"metricKey": SCORE}],
            "Score in training": [line | {"metricKey": "Environment/Return"}],
        }
        if keys := self.searched:
            parallel = {"type": "PARALLEL", "selectedParams": keys, "selectedMetrics": [SCORE]}
            scatter = {"type": "SCATTER", "yaxis": {"type": "METRIC", "key": SCORE}}
            scatters = [scatter | {"xaxis": {"type": "PARAM", "key": key}} for key in keys[:20]]
            sections = {"Settings": [parallel], **sections, "Each setting": scatters}
        columns = [f"metrics.`{SCORE}`"]
        columns += [f"params.`{key}`" for key in self.searched or ("algo.name", "seed")]
        return {
            "searchFilter": self.search_filter,
            "orderByKey": f"metrics.`{SCORE}`",
            "orderByAsc": False,
            "selectedColumns": columns,
            "runsHiddenMode": "SHOW_ALL" if self.searched else "FIRST_20_RUNS",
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
    if "seed" not in params:  # A sweep's parent or a tournament, which has no curve.
        return name, {_COLOR: "#999999"}
    settings = _digest(str(sorted(p for p in params.items() if not within(p[0], _SAME_SETTINGS))))
    alike = client.search_runs([experiment_id], f"tags.`{_SETTINGS}` = '{settings}'")
    if not (color := alike[0].data.tags.get(_COLOR) if alike else None):
        used = int(client.get_experiment(experiment_id).tags.get(_COLORS_USED, 0))
        client.set_experiment_tag(experiment_id, _COLORS_USED, used + 1)
        color = _color(used)
    taken = {run.info.run_name for run in alike}
    names = [name, *(f"{name} ({number + 2})" for number in range(len(alike)))]
    return next(each for each in names if each not in taken), {_SETTINGS: settings, _COLOR: color}


def _color(number: int) -> str:
    """Past the palette, steps of the golden angle keep each hue away from the latest ones."""
    rgb = colorsys.hsv_to_rgb(0.382 * number % 1, 0.85, 0.5 + 0.2 * (number % 3))
    generated = bytes(round(255 * part) for part in rgb).hex()
    return f"#{_PALETTE[number] if number < len(_PALETTE) else generated}"


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
