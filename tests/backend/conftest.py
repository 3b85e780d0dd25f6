from pathlib import Path

from tests.backend.ranks import stop_server


def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or Path(__file__).parent not in nextitem.path.parents:
        stop_server()


def pytest_sessionfinish():
    stop_server()
