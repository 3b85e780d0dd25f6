"""Most of a test program's time goes on importing torch and Lightning, and a quarter of that on garbage collection."""

import contextlib
import gc


@contextlib.contextmanager
def never_collected():
    """Keeps the collector off what is imported inside. The program's own objects are collected as usual."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
