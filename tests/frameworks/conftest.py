"""These jobs are forked from a server that has imported the frameworks too."""

from unittest import mock

import pytest

from tests.support import fork_server, jobs

_FRAMEWORKS = "transformers.trainer, torch.distributed.checkpoint.state_dict, torch.distributed.pipelining"


@pytest.fixture(scope="package", autouse=True)
def server_with_frameworks():
    with mock.patch.object(fork_server, "_SERVE", f"import {_FRAMEWORKS}; {fork_server._SERVE}"):
        server = fork_server.ForkServer()
    try:
        with mock.patch.object(jobs, "fork_server", lambda: server):
            yield
    finally:
        server.stop()
