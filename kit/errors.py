"""The one exception that means "could not run"."""


class RanktraceError(Exception):
    """Bad input or a missing tool. The message is one line that names the cause and, if there is one, the remedy."""
