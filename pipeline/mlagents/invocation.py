"""One `pipeline-learn` command line, and the files that it names."""

import logging
from collections.abc import Sequence
from itertools import pairwise

from pipeline.mlagents import flags
from pipeline.mlagents.legacy import modernised
from pipeline.mlagents.resolving import resolve, trainers_in
from pipeline.settings.documents import block_at, read_document
from pipeline.settings.nested import Block, merged
from pipeline.system import shell
from pipeline.system.console import show_log

log = logging.getLogger(__name__)


class Invocation:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        #: The options of the command itself, and the file's keys that were given as flags.
        self.options, self.flagged = flags.parse(arguments)

    def __str__(self) -> str:
        return shell.command(*self._arguments, program="pipeline-learn")

    def to_resume(self, resuming: bool) -> str:
        """The same command, which must not go back to the lesson that the run was started at."""
        own, for_the_build = flags.split_at_env_args(self._arguments)
        kept = [] if resuming else ["--resume"]
        for before, word in pairwise(["", *own]):
            if before != "--lesson" and word.partition("=")[0] != "--lesson":
                kept.append(word)
        return shell.command(*kept, *for_the_build, program="pipeline-learn")

    def read_files(self) -> tuple[Block, Block]:
        """What they say as one document, and that with every default and with the flags on top."""
        document, options = self._document(), self.options
        resolved = merged(resolve(document), self.flagged)
        if options.debug or resolved["debug"]:
            show_log(logging.DEBUG)
        where, typed = resolved["checkpoint_settings"], self.flagged.get("checkpoint_settings", {})
        if options.torch or typed.get("train_model"):
            log.warning("--train, --torch and --tensorflow have no effect, as in ML-Agents.")
        if where["initialize_from"] and (where["resume"] or where["load_model"]):
            # As in ML-Agents, the command line beats the file, and otherwise resuming wins.
            fresh = "initialize_from" in typed and not typed.keys() & {"resume", "load_model"}
            if fresh:
                where["resume"] = where["load_model"] = False
            else:
                where["initialize_from"] = None
            log.warning(
                "Both resume and initialize_from are set. Using %s.",
                "initialize_from" if fresh else "resume",
            )
        if options.deterministic:
            for trainer in trainers_in(resolved).values():
                trainer["network_settings"]["deterministic"] = True
        return document, resolved

    def _document(self) -> Block:
        """In the present format. A sampler beats a curriculum."""
        paths = list(self.options.files)
        for path in filter(None, (self.options.curriculum, self.options.sampler)):
            inside = sorted(path.glob("*.json")) if path.is_dir() else []
            paths += inside or [path]
        document: Block = {}
        for path in paths:
            part = modernised(path, read_document(path))
            key = "environment_parameters"
            parameters = block_at(key, document.get(key)) | block_at(key, part.get(key))
            document = merged(document, part)
            if parameters:  # A later file's parameter replaces an earlier one's whole.
                document[key] = parameters
        return document
