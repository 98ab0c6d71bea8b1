"""The failure type that `aisctl` prints as one message, without a traceback."""


class SandboxError(Exception):
    """The sandbox cannot do what was asked; the text says why and what to do."""
