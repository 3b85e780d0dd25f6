"""Every private Lightning name that the backend uses is in this package."""

from .install import install, uninstall
from .support import PACKAGES

__all__ = ["PACKAGES", "install", "uninstall"]
