"""The address at which the other ranks can reach this one."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
CONNECT_S = 20.0
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def own_address(store_server: tuple[str, int] | None) -> str:
    """The address from which this rank reaches the job's store, unless the user has named an interface.

    The host's name is the last resort, since on many clusters it resolves to 127.0.1.1.
    """
    named = _address_of_interface(os.environ.get(INTERFACE_VARIABLE, "").split(",")[0])
    if named is not None and not is_loopback(named):
        return named
    if store_server is not None:
        with suppress(OSError), socket.create_connection(store_server, CONNECT_S) as link:
            return link.getsockname()[0]
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return _LOOPBACK


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _address_of_interface(name: str) -> str | None:
    if not name:
        return None
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        # Linux's `struct ifreq`: the name in 16 bytes, then a family, a port and the address.
        return socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
    return None
