"""The error type that is shown to users, and helpers for one-line messages."""

from pydantic import ValidationError

MAX_CAUSE_LENGTH = 200


class InputError(Exception):
    """An error that the user can fix. The message is one line and names the cause."""


def format_validation_error(error: ValidationError) -> str:
    """Return the first of pydantic's errors as `field.path: message`."""
    first_error = error.errors()[0]
    field_path = ".".join(str(part) for part in first_error["loc"])
    # A key of the input is part of the path, and may be long or have line breaks.
    return f"{_shorten_text(field_path)}: {first_error['msg']}" if field_path else first_error["msg"]


def format_cause(error: BaseException) -> str:
    """Return a library's error message as one line of at most `MAX_CAUSE_LENGTH` characters."""
    return _shorten_text(str(error))


def _shorten_text(text: str) -> str:
    return " ".join(text.split())[:MAX_CAUSE_LENGTH]
