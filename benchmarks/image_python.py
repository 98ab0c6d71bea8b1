"""A Python like that of the operator's image: 3.12, optimised, with the image's own lock.

A Python that was built without profile-guided optimisation, as pyenv's is, runs the router far
slower than any pod does.
"""

import subprocess
import sys
from pathlib import Path

from ascend_sandbox.supply import cache, conda

LOCK = Path(__file__).with_name("python.conda.jsonl")
_REQUIREMENTS = Path(__file__).parents[1] / "requirements/operator.txt"


def program() -> str:
    def build(prefix: Path) -> None:
        print("Installing the image's Python", file=sys.stderr)
        conda.install(LOCK, prefix)
        pip = [str(prefix / "bin/python"), "-I", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--require-hashes", "--no-deps", f"-r{_REQUIREMENTS}"], check=True)

    return str(cache.ensure(cache.entry("image-python", LOCK, _REQUIREMENTS), build) / "bin/python")
