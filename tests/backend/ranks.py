"""Run a function on real ranks. They are forked from a server that has imported torch, so a launch is quick."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import socket
import tempfile
import time
import traceback

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.backend.warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(pipe, function, args, rank, size, port, folder):
    multiprocessing.set_start_method("fork", force=True)  # For data loader workers, as in a script.
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.pop("RANKTRACE_FIX", None)
    os.environ.update(LOCAL_RANK=str(rank), TEST_RANKS=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.recv()  # Stay alive until reaped: rank 0 holds the store, and an exit would hide a wait that never ends.


def run_ranks(size, function, *args, seconds=120):
    """What `function(*args)` returns on each rank. It runs in an empty folder that the ranks share."""
    port, processes, pipes = free_port(), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_rank_main, args=(theirs, function, args, rank, size, port, folder))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            deadline, results = time.monotonic() + seconds, {}
            while len(results) < size:
                waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
                ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"only ranks {sorted(results)} of {size} ended within {seconds} s"
                for pipe in ready:
                    succeeded, result = pipe.recv()
                    assert succeeded, f"rank {pipes.index(pipe)} raised:\n{result}"
                    results[pipes.index(pipe)] = result
            return [results[rank] for rank in range(size)]
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):  # With whatever the rank has started.
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
            for process in processes:
                process.join()


def stop_server():
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()
