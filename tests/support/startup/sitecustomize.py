"""On the path of every Python that the tests start. A fifth of the time to import torch goes on garbage collection."""

import gc

gc.set_threshold(100_000)
