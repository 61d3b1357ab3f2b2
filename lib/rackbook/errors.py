"""Errors that are meant for the user: a cause and a remedy, with no traceback."""

from rackbook.prose import in_notebook_syntax


class Error(Exception):
    """A failure that the user can fix. Its message gives the cause and the remedy.

    A notebook shows the message as one line, without a traceback.
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines instead of a traceback."""
        return [f"rackbook: {in_notebook_syntax(str(self))}"]


class UsageError(Error, ValueError):
    """An invalid argument, parameter or input file."""


def describe(kind: str, message: str) -> str:
    """Describe an exception in one line. rackbook's own errors are given without their type."""
    message = " ".join(message.split())[:1000]
    if kind in ("Error", "UsageError", "FieldError", "RankError"):
        return message
    return f"{kind}: {message}" if message else kind


def one_line(error: BaseException) -> str:
    return describe(type(error).__name__, str(error))
