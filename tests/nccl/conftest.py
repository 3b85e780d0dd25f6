"""These tests run their ranks on the stand-in, with the Python in STANDIN_PYTHON. `make test-nccl` sets it."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def standin_python():
    python = os.environ.get("STANDIN_PYTHON")
    if not python:
        pytest.skip("needs the stand-in: run `make test-nccl`")
    return python
