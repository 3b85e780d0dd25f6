"""Healthy programs that others wrote do the same traced as untraced, and get no finding."""

import hashlib

import pytest

import kit
from tests.ecosystem import output
from tests.ecosystem.programs import PROGRAMS
from tests.ecosystem.runs import free_port, run_program


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    from tests.ecosystem.inputs import write_inputs  # It needs transformers, and collecting the tests must not.

    folder = tmp_path_factory.mktemp("inputs")
    write_inputs(folder)
    return folder


def weights(program, result):
    files = result.folder.glob(program.weights)
    return {file.relative_to(result.folder): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=program.name, marks=[pytest.mark.short] if program.short else [])
        for program in PROGRAMS
    ],
)
def test_tracing_changes_nothing_and_finds_nothing(program, inputs, tmp_path):
    port, run_folder = free_port(), tmp_path / "run"
    untraced = run_program(program, inputs, tmp_path, port)
    assert untraced.status == 0, f"it fails untraced:\n{untraced.stdout[-3000:]}\n{untraced.stderr[-3000:]}"

    traced = run_program(program, inputs, tmp_path, port, trace_to=run_folder)

    assert traced.status == 0, f"{traced.stderr[-3000:]}\n{traced.stdout[-3000:]}"
    verdict = kit.load(run_folder).verdict
    if program.weights:
        assert weights(program, untraced), "it saved no weights"
        assert weights(program, traced) == weights(program, untraced)
    assert output.differences(untraced.stdout, output.without_verdict(traced.stdout, verdict, run_folder)) == ([], [])
    assert output.differences(untraced.stderr, output.without_progress(traced.stderr)) == ([], [])
    assert (verdict.outcome, verdict.ranks, verdict.trace_complete) == ("completed", 2, True), verdict
    assert not verdict.findings, verdict
    assert sorted(hint.kind for hint in verdict.hints) == sorted(hint.kind for hint in program.hints), verdict
