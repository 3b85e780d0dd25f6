"""A stuck data loader worker's line is found however the worker was started."""

import pytest

from tests.support import jobs

SCRIPT = """
import multiprocessing, os, sys, time

def load():
    open("loading", "w").close()
    time.sleep(1000)  # the worker

if __name__ == "__main__":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=load)
        worker.start()
        worker.join()
    while not os.path.exists("loading"):
        time.sleep(0.05)
    dist.barrier()
"""


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_a_worker_that_is_no_fork_of_its_rank_shows_its_line(tmp_path, start_method):
    (tmp_path / "train.py").write_text(SCRIPT)

    run = jobs.run(tmp_path, "train.py", start_method, ranks=2, patience=1)

    jobs.assert_ended_by_watcher(run, "stalled")
    (stack,) = run._recording.attempt.traces[1].heartbeat.worker_stacks
    assert stack[-1].source.endswith("# the worker")
