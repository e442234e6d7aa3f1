"""A Minari dataset on this machine, read by Minari's own library."""

import math
from pathlib import Path

from pipeline.demos.episodes import Episode, demonstration_of
from pipeline.demos.parsing import Demonstration
from pipeline.envs.gym.observations import leaves
from pipeline.errors import PipelineError
from pipeline.system.memory import check_fits

#: A value is held as Minari gives it, which may be a double, and then twice as a float.
_BYTES_OF_A_VALUE = 16


def is_dataset(path: Path) -> bool:
    return (path / "data" / "metadata.json").is_file()


def read_dataset(folder: Path) -> Demonstration:
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        # Without them, Minari would import and run whatever game the file names.
        needed = {"observation_space", "action_space"}
        if missing := needed - MinariStorage.read_raw_metadata(folder / "data").keys():
            raise ValueError(f"it has no {min(missing)}. Save it again with a present Minari")
        dataset = minari.MinariDataset(folder / "data")
        values = sum(math.prod(leaf.shape or ()) for _, leaf in leaves(dataset.observation_space))
        check_fits(dataset.total_steps * values * _BYTES_OF_A_VALUE, str(folder))
        episodes = [
            Episode(each.observations, each.actions, each.rewards, bool(each.terminations[-1]))
            for each in dataset.iterate_episodes()
            if len(each)
        ]
    except ImportError as error:
        raise PipelineError(f'{folder} needs pip install ".[minari]" ({error}).') from None
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise PipelineError(f"{folder} cannot be read as a Minari dataset: {error}.") from None
    return demonstration_of(episodes, dataset.observation_space, dataset.action_space, folder)
