"""The exceptions that mean "could not run" and "ran, and went wrong"."""

import importlib.util


class RanktraceError(Exception):
    """Bad input or a missing tool. The message is one line that names the cause and, if there is one, the remedy."""


class VerdictError(AssertionError):
    """Raised by `Run.check`. Its text is the verdict."""


def require(user: str, *modules: str) -> None:
    """Refuse, in the name of `user`, unless these parts of the extra `notebooks` are installed. None is imported."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise RanktraceError(
            f"{user} needs {', '.join(missing)}: install ranktrace with its extra, ranktrace[notebooks]"
        )
