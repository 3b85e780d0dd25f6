"""Two nodes on this machine, with a network of their own. Each resolves its own name to 127.0.1.1, as Debian does."""

import contextlib
import ctypes
import os
import socket
import subprocess
from pathlib import Path

INTERFACE = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000


def _run(command):
    subprocess.run(command.split(), check=True, timeout=30)


@contextlib.contextmanager
def two_nodes():
    nodes = [f"ranktrace-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        for node in nodes:
            _run(f"ip netns add {node}")
            cleanup.callback(_run, f"ip netns delete {node}")
        _run(f"ip link add {INTERFACE} netns {nodes[0]} type veth peer name {INTERFACE} netns {nodes[1]}")
        for node, address in zip(nodes, ADDRESSES, strict=True):
            _run(f"ip -n {node} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {node} link set {INTERFACE} up")
            _run(f"ip -n {node} link set lo up")
        yield nodes


def enter(nodes, index):
    """Moves this process to a node. Its host name and its view of /etc/hosts become its own."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{nodes[index]}") as network:
        if libc.setns(network.fileno(), _NEW_NETWORK) or libc.unshare(_NEW_MOUNTS | _NEW_HOST_NAME):
            raise OSError(ctypes.get_errno(), "cannot enter the node")
    socket.sethostname(f"node{index}")
    hosts = Path(f"hosts{os.getpid()}").absolute()
    hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{index}\n{ADDRESSES[1 - index]} node{1 - index}\n")
    _run("mount --make-rprivate /")
    _run(f"mount --bind {hosts} /etc/hosts")
