"""The plugin behind `make check`: a test is skipped at the moment that it would start a process.

So no test needs a mark, and none can be marked wrongly.
"""

import sys

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "_posixsubprocess.fork_exec"}
_is_in_test = False


def _refuse(event, arguments):
    if _is_in_test and event in _STARTS:
        pytest.skip("it starts a process")


def pytest_configure():
    import multiprocessing.util

    sys.addaudithook(_refuse)
    # Before Python 3.14, a fork server or a spawned worker starts without an audit event.
    spawn = multiprocessing.util.spawnv_passfds
    multiprocessing.util.spawnv_passfds = lambda *args: _refuse("os.posix_spawn", args) or spawn(*args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    global _is_in_test
    _is_in_test = True
    try:
        return (yield)
    finally:
        _is_in_test = False
