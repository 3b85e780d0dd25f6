"""The `attach` subcommand."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NoReturn

import click

from ..privacy.printable import printable
from .attaching import attach_to


@click.command()
@click.argument("pid", type=int)
@click.option(
    "--out",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="The run folder: new or empty.  [default: runs/NAME-TIME]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as in verdict.json.")
def attach(pid: int, out: Path | None, as_json: bool) -> NoReturn:
    """Look at a job that is hanging now, and leave it running. PID is its launcher's or any rank's.

    It samples the stacks of this node's ranks for a few seconds, with py-spy.
    """
    diagnosis = attach_to(pid, out and out.expanduser())
    verdict, saved = diagnosis.verdict, f"The run is in {printable(str(diagnosis.folder))}"
    click.echo(verdict.to_json() if as_json else f"{verdict}\n")
    click.echo(saved, err=as_json)
    sys.exit(0 if verdict.ok else 1)
