"""Mistakes that have an HTTP status of their own. Any other `CaemError` is a 400."""

from caem_jax.errors import CaemError


class Refusal(CaemError):
    http_status = 400


class ReadOnly(Refusal):
    http_status = 403


class NotFound(Refusal):
    http_status = 404


class Conflict(Refusal):
    http_status = 409


class Gone(Refusal):
    http_status = 410


class NotReady(Refusal):
    http_status = 503


def message_of(error: Exception) -> str:
    """What the user is told. A file's name may hold bytes that are not UTF-8, and JSON cannot."""
    if isinstance(error, CaemError):
        text = str(error)
    elif isinstance(error, OSError):
        text = f"{error.filename or 'A file'}: {error.strerror or error}. Check its permissions and the free space."
    else:
        text = f"Something went wrong ({type(error).__name__}). The server's terminal has the details."
    return text.encode(errors="backslashreplace").decode()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
