"""The exceptions that mean "could not run" and "ran, and went wrong"."""


class RanktraceError(Exception):
    """Bad input or a missing tool. The message is one line that names the cause and, if there is one, the remedy."""


class VerdictError(AssertionError):
    """Raised by `Run.check`. Its text is the verdict."""
