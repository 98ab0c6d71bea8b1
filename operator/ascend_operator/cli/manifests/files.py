"""The text of a file that the user names, within a size limit."""

import json
import re
import sys
from pathlib import Path

from ascend_operator.cli.errors import UnreadableError


def name_of(path: str) -> str:
    """What messages call this path, where - is standard input."""
    return "standard input" if path == "-" else path


def read_text(path: str, largest: int) -> str:
    """Read Unicode text of at most `largest` bytes. Every line ending becomes a line feed."""
    source = name_of(path)
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            content = file.read(largest + 1)
        if len(content) > largest:
            raise UnreadableError(source, f"It exceeds {largest >> 20} MiB.", "Split it.")
        text = content.decode(json.detect_encoding(content))
    except OSError as failure:
        raise UnreadableError(source, f"{failure.strerror}.", "Name a readable file.") from None
    except UnicodeDecodeError as failure:
        line = failure.object.count(b"\n", 0, failure.start) + 1
        cause = f"Byte {failure.object[failure.start]:#x} is not {failure.encoding.upper()}."
        raise UnreadableError(source, cause, "Save the file as UTF-8.", line) from None
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", text)
