"""Runs torch's tests of torch.distributed, which come with no main program. Takes unittest's arguments."""

import multiprocessing
import unittest

from torch.testing._internal.distributed import distributed_test


class Gloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # torch spawns the ranks, which then import it again for every test.
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    unittest.main()
