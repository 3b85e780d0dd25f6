"""A channel stands in for the job's stdout or stderr, so that what passes through it can be saved on its way."""

from __future__ import annotations

import fcntl
import os
import termios

_OUTPUT_MODES = 1  # in the list that tcgetattr returns


def open_channel(like: int) -> tuple[int, int]:
    """Its ends to read and to write: a terminal if `like` is one, or else a pipe, which no full disk can fail."""
    if not os.isatty(like):
        return os.pipe()
    modes = termios.tcgetattr(like)
    modes[_OUTPUT_MODES] &= ~termios.OPOST  # The real terminal translates line ends, and once is enough.
    read_end, write_end = os.openpty()
    termios.tcsetattr(write_end, termios.TCSANOW, modes)
    fcntl.ioctl(write_end, termios.TIOCSWINSZ, window_size(like))
    return read_end, write_end


def window_size(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))


def channel_id(descriptor: int) -> str:
    """The same for all descriptors of one pipe, terminal or file. Empty for a closed one."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return ""
    return f"{status.st_dev}.{status.st_ino}"
