"""Jobs that tracing must neither change nor misjudge."""

import pytest

from kit.format.entries import Context, ContextKind
from tests import jobs

HARMLESS = jobs.PROGRAMS / "harmless.py"


def healthy(folder, name):
    run = jobs.run(folder, HARMLESS, name)
    assert (run.outcome, run.findings) == ("completed", []), run.verdict
    return run


def traces(run):
    return run._recording.attempt.traces


def test_no_tensor_or_group_outlives_its_function(tmp_path):
    run = healthy(tmp_path, "keeps_nothing")

    assert all("alive [False, False, False]" in run.output(rank) for rank in (0, 1))


def test_a_child_that_is_forked_during_an_operation_ends(tmp_path):
    assert "child 0" in healthy(tmp_path, "forks_with_an_open_operation").output(0)


@pytest.mark.parametrize("name", ["event_loop_breaks_a_cycle", "bare_thread_breaks_a_cycle"])
def test_an_idle_thread_may_yet_issue_the_missing_collective(tmp_path, name):
    assert len(traces(healthy(tmp_path, name))[0].contexts) == 2


def test_worlds_that_run_at_once_are_kept_apart(tmp_path):
    attempts = healthy(tmp_path, "two_worlds")._recording.attempts

    sizes = [[int(trace.calls["elements"][-1]) for trace in attempt.traces.values()] for attempt in attempts]
    assert sorted(sizes) == [[2, 2], [8, 8]]


def test_an_error_that_is_only_shown_is_no_failure(tmp_path):
    run = healthy(tmp_path, "shows_errors_and_goes_on")

    assert "NameError" in run.output(0)
    assert traces(run)[0].exit.failure is None


def test_each_error_has_its_own_time(tmp_path):
    trace = traces(healthy(tmp_path, "second_error_takes_the_first_ones_address"))[0]

    assert trace.exit.failure.message == "error 1"
    assert trace.exit.failure.time > trace.calls["start"][1]


def test_os_exit_leaves_its_status_and_its_line(tmp_path):
    run = jobs.run(tmp_path, HARMLESS, "ends_at_once")

    assert [trace.exit.status for trace in traces(run).values()] == [0, 3]
    assert (run.outcome, run.findings[0].ranks) == ("crashed", [1])
    assert jobs.cited_sources(run.findings[0])[0].endswith("# cite")


def test_a_thread_is_a_context_of_its_own(tmp_path):
    trace = traces(healthy(tmp_path, "waits_in_a_thread"))[0]

    assert trace.contexts[trace.calls["thread"][-1]] == Context(ContextKind.THREAD, "reporter", daemon=True)


@pytest.mark.parametrize(
    ("name", "says"), [("calls_an_unknown_operation", "c10d::novel"), ("calls_a_backend_itself", "on a backend")]
)
def test_a_collective_that_may_have_gone_unseen_makes_the_trace_incomplete(tmp_path, name, says):
    run = healthy(tmp_path, name)

    assert not run.verdict.trace_complete
    assert says in traces(run)[0].incomplete
