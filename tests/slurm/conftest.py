import os
import sys

import pytest

from tests.slurm.batch import slurm
from tests.support import jobs


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    """Never a cluster that this machine happens to belong to."""
    if "TEST_CLUSTER" not in os.environ:
        pytest.fail("run these tests with `make test-slurm`, which starts a cluster for them")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    yield
    slurm("scancel", "--partition=all")
    jobs.wait_until(lambda: not slurm("squeue", "--noheader"), "the cluster is idle")
