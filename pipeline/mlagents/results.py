"""The parts of `results/<run-id>/` that ML-Agents' users and their tools expect."""

import importlib.util
import logging
import time
from pathlib import Path
from typing import Any

from pipeline.curriculum.schedules import LessonSchedule
from pipeline.mlagents.pt_files import STATUS, read_status
from pipeline.nets.export import export
from pipeline.runs import checkpoints
from pipeline.runs.exports import stamp_all
from pipeline.runs.folder import GAME_LOGS
from pipeline.system.files import remove, safe_name, write_json, write_yaml
from pipeline.training.callbacks import Callback, Training

log = logging.getLogger(__name__)
#: Beside `lesson_num` in `training_status.json`, so that an edit of that can be told.
_WRITTEN = "lesson_num_as_written"


def edited_lessons(folder: Path) -> dict[str, Any]:
    """The lessons that the user has set by editing `training_status.json`, as ML-Agents allows."""
    entries = {name: each for name, each in read_status(folder).items() if "lesson_num" in each}
    return {
        name: each["lesson_num"]
        for name, each in entries.items()
        if each["lesson_num"] != each.get(_WRITTEN)
    }


class ResultsFolder(Callback):
    """TensorBoard events are written if that package is installed."""

    def __init__(self, folder: Path, resolved: dict[str, Any]) -> None:
        self._folder, self._resolved = folder, resolved
        self._writers: dict[str, Any] = {}
        self._writer_class = None
        self._edits = edited_lessons(folder)  # those from before the run, which it has honoured
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._writer_class = SummaryWriter

    def on_metrics(
        self, training: Training, behavior: str | None, values: dict[str, float], step: int
    ) -> None:
        if self._writer_class is None:
            return
        if behavior is not None and behavior not in self._writers:
            # Purging hides the points that a killed run wrote after its last checkpoint.
            folder = str(self._folder / safe_name(behavior))
            self._writers[behavior] = self._writer_class(folder, purge_step=step, flush_secs=10)
        # What belongs to no one behaviour is filed under each, as in ML-Agents.
        for name in self._writers if behavior is None else [behavior]:
            for key, value in values.items():
                self._writers[name].add_scalar(key, value, step)

    def on_checkpoint(self, training: Training) -> None:
        trainer = training.trainer
        logs, keep = self._folder / GAME_LOGS, trainer.settings.keep_checkpoints
        status, edited = read_status(self._folder), edited_lessons(self._folder)
        about = trainer.policies()
        for name, policy in trainer.live_policies.items():
            behavior = trainer.behaviors[trainer.team_of[name]]
            steps, safe = behavior.learner.steps, safe_name(name)
            path = self._folder / safe / f"{safe}-{steps}.onnx"
            export(policy, path, about["policies"][name].get("examples"))
            stamp_all({name: path}, about, self._folder)
            entry: dict[str, Any] = {
                "steps": steps,
                "file_path": str(path),
                "reward": sum(behavior.recent) / len(behavior.recent) if behavior.recent else None,
                "creation_time": time.time(),
                "auxillary_file_paths": [str(checkpoints.path_at(self._folder, trainer.steps))],
            }
            earlier = status.get(name, {}).get("checkpoints", [])
            entries = [*(e for e in earlier if e["steps"] < steps), entry]
            while keep and len(entries) > keep:
                remove(path.parent / f"{safe}-{int(entries.pop(0)['steps'])}.onnx")
            final = entry | {"file_path": str(self._folder / f"{safe}.onnx")}
            status[name] = {"checkpoints": entries, "final_checkpoint": final}
            if behavior.opponents:
                status[name]["elo"] = behavior.opponents.elo
        for schedule in trainer.curriculum.schedules.values():
            if isinstance(schedule, LessonSchedule):
                entry = status.setdefault(schedule.name, {})
                taken_at_the_start = self._edits.pop(schedule.name, None)
                if edited.get(schedule.name) not in (None, taken_at_the_start):
                    log.warning(
                        "An edit of %s has no effect while the run trains. Use stage=steer.",
                        STATUS.name,
                    )
                entry |= dict.fromkeys(("lesson_num", _WRITTEN), schedule.level)
        status["metadata"] = {"stats_format_version": "0.3.0"}
        write_json(self._folder / STATUS, status)
        phases = {name: {"total": seconds} for name, seconds in trainer.seconds.items()}
        total = sum(trainer.seconds.values())
        write_json(logs / "timers.json", {"name": "root", "total": total, "children": phases})
        write_yaml(self._folder / "configuration.yaml", self._resolved)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
