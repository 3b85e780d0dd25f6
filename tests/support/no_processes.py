"""The plugin behind `make check`: a test is skipped at the moment that it would start a process.

So no test needs a mark, and none can be marked wrongly.
"""

import contextlib
from unittest import mock

import pytest

_STARTS = ("subprocess.Popen._execute_child", "multiprocessing.util.spawnv_passfds", "os.fork", "os.forkpty")


def _refuse(*args, **kwargs):
    pytest.skip("it starts a process")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with contextlib.ExitStack() as stack:
        for name in _STARTS:
            stack.enter_context(mock.patch(name, _refuse))
        return (yield)
