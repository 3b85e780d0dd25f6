import os


def pytest_pyfunc_call():
    """The variable holds the test's parameters, whose secrets a scrubber would learn from it."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
