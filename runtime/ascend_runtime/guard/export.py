"""`python -m ascend_runtime.guard.export FOLDER`, after which `python FOLDER` is the wrapper."""

import shutil
import sys
from pathlib import Path
from typing import Final

# The image has an `ascend_runtime` of its own, which must stay the one that its engine imports.
PACKAGE: Final = "ais_guard"


def export(folder: Path) -> None:
    """Copy the guard to a folder that an engine image can run."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(__file__).parent, folder / PACKAGE, ignore=ignored, dirs_exist_ok=True)
    (folder / "__main__.py").write_text(f"from {PACKAGE} import wrapper\n\nwrapper.main()\n")


if __name__ == "__main__":
    export(Path(sys.argv[1]))
