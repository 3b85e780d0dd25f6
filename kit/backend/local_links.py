"""Unix sockets between a few ranks on one machine.

A Gloo collective passes through two more threads on each rank, and on a busy machine waking them costs as much as
the rest of a small training step. Here the training thread does the exchange itself.
"""

from __future__ import annotations

import os
import select
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

MOST_RANKS = 16
"""Each rank talks to every other, which stops paying for more ranks than this."""


class LocalLinks:
    def __init__(self, rank: int, links: dict[int, socket.socket], seconds: float) -> None:
        self._rank, self._links, self._seconds = rank, links, seconds
        self._rank_of = {link.fileno(): peer for peer, link in links.items()}
        for link in links.values():
            link.setblocking(False)

    @classmethod
    def connect(cls, rank: int, size: int, seconds: float, gather: Callable[[Any], list[Any]]) -> LocalLinks | None:
        """None, on every rank, unless each can reach all the others. `gather` is how they agree on that."""
        if size > MOST_RANKS:
            return None
        with ExitStack() as listening, ExitStack() as unless_kept:
            listener = _listen(listening, size, seconds)
            paths = gather(listener.getsockname() if listener else None)
            if listener is None or None in paths:
                return None
            links = {}
            with suppress(OSError):
                for peer in range(rank):
                    link = unless_kept.enter_context(socket.socket(socket.AF_UNIX))
                    link.settimeout(seconds)
                    link.connect(paths[peer])
                    link.sendall(bytes([rank]))
                    links[peer] = link
            if not all(gather(len(links) == rank)):
                return None
            while len(links) < size - 1:
                link = unless_kept.enter_context(listener.accept()[0])
                link.settimeout(seconds)
                links[link.recv(1)[0]] = link
            unless_kept.pop_all()
        return cls(rank, links, seconds)

    def exchange(self, data: bytes) -> bytearray:
        """Every rank's `data`, in rank order. All pass the same length."""
        length, deadline = len(data), time.monotonic() + self._seconds
        received = bytearray(length * (len(self._links) + 1))
        parts = memoryview(received)
        parts[self._rank * length : (self._rank + 1) * length] = data
        unsent = {peer: memoryview(data) for peer in self._links}
        unfilled = {peer: parts[peer * length : (peer + 1) * length] for peer in self._links}
        ready = list(self._links)
        while True:
            for peer in ready:
                self._advance(peer, unsent, unfilled)
            if not unsent and not unfilled:
                return received
            poll = select.poll()
            for peer in {*unsent, *unfilled}:
                poll.register(self._links[peer], select.POLLOUT * (peer in unsent) | select.POLLIN * (peer in unfilled))
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("timed out")
            ready = [self._rank_of[descriptor] for descriptor, _ in poll.poll(1000 * min(left, 3600))]

    def _advance(self, peer: int, unsent: dict[int, memoryview], unfilled: dict[int, memoryview]) -> None:
        link = self._links[peer]
        for rest, move in ((unsent, link.send), (unfilled, link.recv_into)):
            if peer not in rest:
                continue
            try:
                moved = move(rest[peer])
            except BlockingIOError:
                continue
            if not moved:
                raise ConnectionResetError(f"rank {peer} has closed its end")
            rest[peer] = rest[peer][moved:]
            if not rest[peer]:
                del rest[peer]

    def close(self) -> None:
        for link in self._links.values():
            with suppress(OSError):  # Forked data loader workers hold the socket too, so closing would wake nobody.
                link.shutdown(socket.SHUT_WR)
            link.close()


def _listen(cleanup: ExitStack, size: int, seconds: float) -> socket.socket | None:
    if not hasattr(socket, "AF_UNIX") or not hasattr(select, "poll"):
        return None
    try:
        # Only this user can enter the folder, and it is gone as soon as the ranks are connected.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ranktrace-"))
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.path.join(folder, "link"))
        listener.listen(size)
    except OSError:
        return None
    listener.settimeout(seconds)
    return listener
