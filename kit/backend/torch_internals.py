"""Every private torch name that the backend uses, and what differs between torch versions."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_gloo() -> bool:
    return dist.is_available() and dist.is_gloo_available()


def job_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def connect_again(store: Any, timeout: timedelta) -> Any:
    """A new handle on the server behind `store`. A TCP client serves one call at a time: a thread needs its own."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return dist.TCPStore(store.host, store.port, is_master=False, timeout=timeout)
    if isinstance(store, dist.PrefixStore):  # torch 1.x hides what is underneath, but Lightning exports the address.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(host, port, is_master=False, timeout=timeout)
    return store


def private_gloo_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A group that torch does not register: `new_group` would change the names of the user's later groups."""
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def group_ranks(group: Any) -> tuple[int, ...] | None:
    """The global ranks of a process group, or None if this rank is not one of them."""
    if group is dist.GroupMember.NON_GROUP_MEMBER or group == -100:
        return None
    if hasattr(dist, "get_process_group_ranks"):
        return tuple(sorted(dist.get_process_group_ranks(group)))
    return tuple(sorted(dist.distributed_c10d._pg_group_ranks[group]))


def never_compiled(function: _Function) -> _Function:
    disable = getattr(getattr(torch, "compiler", None), "disable", None)
    return function if disable is None else disable(function)
