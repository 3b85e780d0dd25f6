"""What a launcher told a process about its place in a job, through the environment that it started with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...format.entries import LARGEST_WORLD

# The variables for the rank, the world's size and the node's share of it, in order of precedence.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),  # torchrun, and the launchers that follow it
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
# With one of these, ranks that have different parents can be known for one job's.
_JOB_NAMES = ("MASTER_PORT", "SLURM_STEP_ID", "PMIX_NAMESPACE")
_JOB_DETAILS = ("MASTER_ADDR", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


@dataclass(frozen=True)
class Placement:
    """No other part of a process's environment is kept."""

    rank: int | None = None
    world: int = 0
    local_world: int = 0
    local_rank: int | None = None
    node_rank: int | None = None
    job: tuple[str, ...] = ()
    srun_port: int | None = None  # at which the srun that started it listens

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Placement:
        def number(name: str) -> int | None:
            text = environment.get(name, "")
            return int(text) if text.isdecimal() and len(text) < 9 and int(text) < LARGEST_WORLD else None

        rank, world, local_world = None, number("WORLD_SIZE") or 0, 0
        for rank_name, world_name, local_name in _LAUNCHERS:
            # A batch script, or a step of one task, has a number too, and is no rank for that.
            if number(rank_name) is not None and (number(world_name) or 0) > (rank_name != "RANK"):
                rank, world, local_world = number(rank_name), number(world_name) or 0, number(local_name) or 0
                break
        is_named = any(name in environment for name in _JOB_NAMES)
        job = tuple(environment.get(name, "") for name in _JOB_NAMES + _JOB_DETAILS) if is_named else ()
        return cls(
            rank, world, local_world, number("LOCAL_RANK"), number("NODE_RANK"), job, number("SLURM_SRUN_COMM_PORT")
        )
