"""Run a function on real ranks. They are forked from a server that has imported torch, so a launch is quick."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import tempfile
import time
import traceback

from tests.support.fork_ranks import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.backend.warm"])
_kept = {}


def _rank_main(pipe, rank, size, port):
    multiprocessing.set_start_method("fork", force=True)  # For data loader workers, as in a script.
    os.setpgid(0, 0)
    os.environ.pop("RANKTRACE_FIX", None)
    os.environ.update(LOCAL_RANK=str(rank), TEST_RANKS=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    while True:  # Until reaped: rank 0 holds the store, and an exit would hide a wait that never ends.
        folder, function, args = pipe.recv()
        os.chdir(folder)
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size):
        self._processes, self._pipes, port = [], [], free_port()
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_rank_main, args=(theirs, rank, size, port))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, args, seconds):
        pipes, results, deadline = self._pipes, {}, time.monotonic() + seconds
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for pipe in pipes:
                pipe.send((folder, function, args))
            while len(results) < len(pipes):
                waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
                ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"only ranks {sorted(results)} of {len(pipes)} ended within {seconds} s"
                for pipe in ready:
                    succeeded, result = pipe.recv()
                    assert succeeded, f"rank {pipes.index(pipe)} raised:\n{result}"
                    results[pipes.index(pipe)] = result
        return [results[rank] for rank in range(len(pipes))]

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):  # With whatever the rank has started.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self._processes:
            process.join()


def run_on_new_ranks(size, function, *args, seconds=120):
    """What `function(*args)` returns on each rank. It runs in an empty folder that the ranks share."""
    with contextlib.closing(Ranks(size)) as ranks:
        return ranks.run(function, args, seconds)


def run_ranks(size, function, *args, seconds=120):
    """The same, on ranks that earlier tests have used. For functions that leave their process as they found it."""
    ranks = _kept.pop(size, None) or Ranks(size)
    try:
        results = ranks.run(_in_group, (function, args), seconds)
    except BaseException:
        ranks.close()
        raise
    _kept[size] = ranks
    return results


def _in_group(function, args):
    from tests.backend import toys  # Not at the top, where every pytest run would import Lightning.

    if toys.size() > 1:
        toys.join_group()
    return function(*args)


def stop_server():
    while _kept:
        _kept.popitem()[1].close()
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()
