"""Our AscendC operators: sources, loader, references and self-check. No torch in this file."""

from pathlib import Path
from typing import Final

# The image sets it to the absolute folder that `build.sh` filled.
DIRECTORY_VARIABLE: Final = "AIS_OPS_DIR"
LIBRARY: Final = "libais_ops.so"
SOURCES: Final = Path(__file__).parent / "csrc"


class OperatorError(RuntimeError):
    """An operator cannot be used. The text is the cause and the fix, on one line."""

    def __init__(self, text: str) -> None:
        super().__init__(" ".join(text.split()))
