"""Seeing other threads without holding their frames, and without collecting their garbage."""

import ast
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kit
from kit.format.stack_text import is_cut_off, parse_stack
from kit.probe.capture import instructions
from kit.probe.collector import CollectorRoom
from kit.probe.sampling import MainThreadWitness, Sampler
from tests.support import jobs

# Each would hand the probe another thread's frames, parse source, show its thread, or run a loader of the script's.
FORBIDDEN = {"_current_frames", "ast", "linecache", "Thread", "Timer", "current_thread", "settrace", "setprofile"}


@pytest.fixture
def sampler():
    sampler = Sampler()
    yield sampler
    sampler.forget()


def test_the_probe_uses_nothing_that_is_known_to_harm_a_job():
    for path in (Path(kit.__file__).parent / "probe").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        names = {getattr(node, field, None) for node in nodes for field in ("attr", "id", "name", "module")}
        assert not names & FORBIDDEN, path


def test_a_sample_has_each_threads_stack_and_says_where_one_is_cut_off(sampler):
    def größe(depth):
        return größe(depth - 1) if depth else release.wait()

    release = threading.Event()
    shallow, deep = threads = [threading.Thread(target=größe, args=(depth,)) for depth in (0, 120)]
    for thread in threads:
        thread.start()
    try:
        jobs.wait_until(lambda: all(sampler.take().stack(each.ident)[0].function == "wait" for each in threads), "both")
        sample = sampler.take()
    finally:
        release.set()

    assert [line.function for line in sample.stack(shallow.ident) if line.file == __file__] == ["größe"]
    assert sample.is_whole and sample.shows_start_of(shallow.ident) and not sample.shows_start_of(deep.ident)


def test_a_sample_of_too_many_threads_is_not_whole(sampler):
    release = threading.Event()
    with ThreadPoolExecutor(110) as pool:
        for _ in range(110):
            pool.submit(release.wait)
        sample = sampler.take()
        release.set()

    assert not sample.is_whole


def test_the_instruction_at_which_the_main_thread_rests():
    def watch():
        try:
            return instructions.callee(*jobs.wait_until(witness.resting_at, "it rests", timeout=20))
        finally:
            resting.release()

    witness, resting = MainThreadWitness(), threading.Lock()
    resting.acquire()
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: time.sleep(0.1) or watch())
        resting.acquire(timeout=float("30"))

    assert found.result() == ".acquire"


def test_a_beat_starts_no_collection_although_one_is_nearly_due():
    class Counted:
        pass

    room, collections = CollectorRoom(), []
    gc.collect()
    garbage = [Counted() for _ in range(gc.get_threshold()[0] - gc.get_count()[0] - 20)]
    gc.callbacks.append(lambda *_: collections.append(None))
    try:
        with room:
            assert len([Counted() for _ in range(200)]) == 200
    finally:
        gc.callbacks.pop()

    assert garbage and not collections


def test_the_frames_that_python_3_14_makes_up_are_no_lines_of_the_script():
    text = '  File "/a.py", line 2 in __init__\n  File "__init__", line ??? in __init__\n  <invalid frame>\n'

    assert (parse_stack(text), is_cut_off(text)) == ([("/a.py", 2, "__init__")], True)
