"""The failure that `aisctl` prints as one message, without a traceback."""


class CommandError(Exception):
    """The text says what went wrong and what to do."""
