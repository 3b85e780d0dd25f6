from pathlib import Path

from ..errors import RanktraceError
from .model import Recording


def read_dumps(folder: Path) -> Recording:
    raise RanktraceError(f"{folder} is not a run folder")
