"""The parameter checks, under the name by which the released notebooks import them."""

from ..notebook.parameters import check_demo, check_investigation

__all__ = ["check_demo", "check_investigation"]
