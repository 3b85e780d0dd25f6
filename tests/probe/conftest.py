from types import SimpleNamespace

import pytest

from kit.format.settings import Settings
from kit.frameworks.lookup import classify_stack
from kit.probe.capture.collectives import Collectives
from kit.probe.capture.origins import Origins
from kit.probe.recorder import Recorder
from kit.reader.run_folder import FolderReader


@pytest.fixture
def rank(tmp_path):
    """Rank 0 of two, recorded in this process with nothing wrapped."""
    (tmp_path / "trace").mkdir()
    recorder = Recorder(Settings(str(tmp_path), "test", ""))
    trace = recorder.open(0, 2)

    def read():
        trace.in_flight.poll_all()
        return FolderReader([tmp_path], classify_stack).read().attempt.traces[0]

    return SimpleNamespace(
        recorder=recorder, trace=trace, collectives=Collectives(recorder, trace, Origins()), read=read
    )
