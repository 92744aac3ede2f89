"""The error that the command shows as a message, with no traceback."""


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message says what, and where."""
