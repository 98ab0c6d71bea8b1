"""The folder of test models, made once and kept in the cache."""

import subprocess
from pathlib import Path

from ascend_sandbox.supply import cache, software

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TRANSCRIBER = "openai/whisper-tiny"
RECIPE = Path(__file__).with_name("make_models.py")
QUANTISER = RECIPE.with_name("quantised.py")
FAMILIES = sorted(RECIPE.with_name("families").glob("*.py"))


def folder():
    def build(target):
        from ascend_sandbox.supply import models

        python = software.ensure_engine(print).python
        subprocess.run([python, "-I", RECIPE, models.ensure(SMOL), target], check=True)

    return cache.ensure(cache.entry("test-models", RECIPE, QUANTISER, *FAMILIES), build)


if __name__ == "__main__":
    folder()
