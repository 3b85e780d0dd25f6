"""Tells the user's source files from libraries'. The probe and the launcher share it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_SCENARIOS = PACKAGE_ROOT + "scenarios" + os.sep
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[.\d]*t?/|/torchinductor_|/bin/torchrun$"
    # Also when they are checked out and installed editable.
    r"|/torch/(distributed|nn|autograd|utils|optim|_\w+)[/.]|/lightning/(pytorch|fabric)/"
    r"|/(pytorch_lightning|lightning_fabric|torchmetrics)/"
)


def is_users(file: str, own_roots: Iterable[str] = ()) -> bool:
    """`own_roots` are installed packages that hold the user's script or model."""
    if file.startswith(PACKAGE_ROOT):
        return file.startswith(_SCENARIOS)
    if file.startswith("<"):
        return file in ("<string>", "<stdin>") and "-c" in own_roots
    return file.startswith(tuple(own_roots)) or not _LIBRARY.search(file.replace("\\", "/"))


def installed_root(file: str) -> str | None:
    """The top folder of the installed package that holds `file`, unless that is one of the frameworks."""
    found = re.match(r".*/(?:site|dist)-packages/([^/]+)/?", file)
    if found and not re.fullmatch(r"torch(metrics)?|lightning\w*|pytorch_lightning|kit|_?pytest", found[1]):
        return found[0]
    return None
