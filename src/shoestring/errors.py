"""Failures that reach the user as one message and an exit status."""


class ShoestringError(Exception):
    """Something outside the input went wrong, such as a full disk."""

    exit_status = 1


class InputError(ShoestringError, ValueError):
    """A file, setting or argument cannot be used. The message says what to do."""

    exit_status = 2


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. Torch has a class for that only on some devices."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
