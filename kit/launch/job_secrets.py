"""The secrets that a job gets from its environment or has in its script, which a later reader could not know."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from ..format import files
from ..sources.rank_output import end_of
from ..verdict.known_secrets import learn, learn_from_command, secrets_of_environment, secrets_of_text
from .options import Options

_MOST_BYTES = 256 << 10


class JobSecrets:
    """Learns them at the start, since a notebook shows the job's output while it runs."""

    def __init__(self, options: Options) -> None:
        command = options.reproduction()
        learn_from_command(command)
        self._secrets = set(secrets_of_environment())
        for script in (options.cwd / word for word in command if word.endswith(".py")):
            with contextlib.suppress(OSError, ValueError):
                self._secrets.update(secrets_of_text(end_of(script, _MOST_BYTES)) if script.is_file() else ())
        for secret in self._secrets:
            learn(secret)

    def printed(self, folder: Path, launch: str, ranks: Iterable[int]) -> list[str]:
        """Only those that the run folder holds anyway: noting the others would put them there."""
        if not self._secrets:
            return []
        traces = (folder / files.TRACE_FOLDER).glob(f"{launch}*")
        paths = [folder / f"launch-{launch}.log", *(folder / f"rank{rank}.log" for rank in ranks)]
        found: set[str] = set()
        for path in (*paths, *(path for path in traces if path.suffix in (files.TABLE_SUFFIX, files.ENDS_SUFFIX))):
            with contextlib.suppress(OSError):
                text = end_of(path, _MOST_BYTES)
                found.update(each for each in self._secrets if each in text or json.dumps(each)[1:-1] in text)
        return sorted(found)
