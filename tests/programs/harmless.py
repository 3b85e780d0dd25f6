"""Healthy programs that tracing could harm or misjudge, and a few that it could miss: `harmless.py NAME`."""

import asyncio
import atexit
import code
import ctypes
import gc
import multiprocessing
import os
import pickle
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist

# Long enough for several heartbeats, and for the watcher to act on them.
PAUSE_S = 0.8


def keeps_nothing(rank):
    def stage():
        group, activations, unawaited = dist.new_group(), torch.ones(8), torch.ones(8)
        dist.all_reduce(unawaited, group=group, async_op=True)
        time.sleep(0.3 * rank)  # Rank 0 is looked at while it waits, and rank 1 while it sleeps.
        dist.all_reduce(activations, group=group)
        dist.destroy_process_group(group)
        return [weakref.ref(each) for each in (group, activations, unawaited)]

    gc.disable()
    references = stage()
    time.sleep(0.3)
    print("alive", [reference() is not None for reference in references])


def forks_with_an_open_operation(rank):
    if rank == 0:
        total = torch.ones(1)
        dist.all_reduce(total, async_op=True)
        if (child := os.fork()) == 0:
            gc.collect()
            os._exit(0)
        print("child", os.waitpid(child, 0)[1])
        open("forked", "w").close()
    else:
        while not os.path.exists("forked"):
            time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def breaks_a_cycle(rank, start):
    """Rank 0 issues the collective that rank 1 waits for from another thread, which is idle until then."""
    spare = dist.new_group()
    if rank == 0:
        start(lambda: dist.barrier(spare))
    else:
        dist.barrier(spare)
    dist.all_reduce(torch.ones(1))
    time.sleep(0.1)


def event_loop_breaks_a_cycle(rank):
    def start(function):
        loop = asyncio.new_event_loop()
        loop.call_later(PAUSE_S, function)
        threading.Thread(target=loop.run_forever, daemon=True).start()

    breaks_a_cycle(rank, start)


def bare_thread_breaks_a_cycle(rank):
    import _thread

    breaks_a_cycle(rank, lambda function: _thread.start_new_thread(lambda: (time.sleep(PAUSE_S), function()), ()))


def shows_errors_and_goes_on(rank):
    if rank == 0:
        try:
            raise ConnectionError("the upload failed")
        except ConnectionError:
            sys.excepthook(*sys.exc_info())
        code.InteractiveConsole().push("misspelt")
        code.InteractiveConsole().push("1 +* 2")
    dist.barrier()


def second_error_takes_the_first_ones_address(rank):
    for step in range(2):
        try:
            raise ValueError(f"error {step}")
        except ValueError:
            try:
                sys.exit(1)
            except SystemExit:
                dist.barrier()
    for _ in range(2):  # It carries on.
        dist.barrier()


def ends_at_once(rank):
    dist.barrier()
    time.sleep(0.2)
    os._exit(3 * rank)  # cite


class WordedError(Exception):
    def __str__(self):
        print("worded", flush=True)
        return f"shard {self.args[0]} is missing"


def looks_for_the_probe(rank):
    class Holder:
        kill = os.kill

    try:
        raise WordedError(3)
    except WordedError:
        dist.barrier()
    replaced = [os.kill, os.waitpid, os._exit, sys.exit, dist.destroy_process_group]
    assert pickle.loads(pickle.dumps(replaced)) == replaced
    Holder().kill(os.getpid(), 0)
    assert threading.enumerate() == [threading.current_thread()]


def raises_an_error_that_words_itself(rank):
    dist.barrier()
    if rank == 1:
        raise WordedError(3)


def prints_a_parameter(rank):
    """Printing sets torch's guards, which a frame that is held elsewhere would keep."""
    if rank == 1:
        time.sleep(3 * PAUSE_S)
        return dist.send(torch.ones(1), 0)
    heartbeat = sys.modules["_ranktrace.probe.heartbeat"]
    heartbeat.PERIOD_S = heartbeat.ALERT_PERIOD_S = heartbeat.QUIET_S = 1e-4
    waiter = threading.Thread(target=dist.recv, args=(torch.ones(1), 1))
    waiter.start()
    sys.setswitchinterval(1e-5)
    weight = torch.nn.Parameter(torch.ones(8))
    while waiter.is_alive():
        repr(weight)
    print("gradient", torch.func.grad(lambda x: x * x)(torch.tensor(3.0)).item(), flush=True)


def repeats_itself(rank):
    def reduce(size=1, dtype=torch.float32, op=dist.ReduceOp.SUM, group=None, is_async=False):
        if work := dist.all_reduce(torch.ones(size, dtype=dtype), op, group, is_async):
            work.wait()

    variants = [{}, {"size": 2}, {"dtype": torch.int64}, {"op": dist.ReduceOp.MAX}, {"is_async": True}]
    variants.append({"group": dist.new_group()})
    for _ in range(3):
        for variant in variants:
            reduce(**variant)
        reduce()


def waits_in_a_thread(rank):
    thread = threading.Thread(target=dist.barrier, name="reporter", daemon=True)
    thread.start()
    thread.join()


def calls_an_unknown_operation(rank):
    torch.ops.c10d.novel(torch.ones(1))


def calls_a_backend_itself(rank):
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(1)]).wait()


def be_rank(function, rank, world="store"):
    dist.init_process_group("gloo", init_method=f"file://{os.path.abspath(world)}", rank=rank, world_size=2)
    function(rank)
    dist.destroy_process_group()


def reduces(size, late):
    def function(rank):
        time.sleep(PAUSE_S if rank == late else 0)
        dist.all_reduce(torch.ones(size))

    return function


def two_worlds():
    small, large = reduces(2, late=1), reduces(8, late=0)
    ranks = [(small, 0, "small"), (large, 1, "large"), (large, 0, "large"), (small, 1, "small")]
    workers = [multiprocessing.get_context("fork").Process(target=be_rank, args=each) for each in ranks]
    for worker in workers:
        worker.start()
        time.sleep(0.1)
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    if sys.argv[1] == "calls_an_unknown_operation":
        library = torch.library.Library("c10d", "FRAGMENT")
        library.define("novel(Tensor tensor) -> Tensor")
        library.impl("novel", torch.clone, "CPU")
    if sys.argv[1] == "two_worlds":
        two_worlds()
        os._exit(0)
    else:
        # The probe does not see this parent collect a status, as with a shell.
        for rank in range(2):
            if os.fork() == 0:
                be_rank(globals()[sys.argv[1]], rank)
                atexit._run_exitfuncs()
                ctypes.CDLL(None)._exit(0)  # Unseen by the probe. Taking torch apart would take longer than the test.
        os._exit(max([os.waitid(os.P_ALL, 0, os.WEXITED).si_status for _ in range(2)]))
