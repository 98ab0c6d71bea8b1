"""Writes a model's facts as JSON, or one line that says why it cannot."""

import argparse
import json
import logging
import os
import sys
from pathlib import Path

from ascend_operator.facts.model import ModelFacts
from ascend_operator.inspector.sources import InspectionError, locate
from ascend_operator.inspector.summary import inspect

# Kubelet cuts a termination message off here.
_LONGEST_REPORT = 4096


def _report(facts: ModelFacts, adapters: list[str]) -> str:
    """The facts, and then a line with each adapter's commit."""
    commits = (str(locate(uri).commit) for uri in adapters)
    text = "\n".join([json.dumps(facts.dump(), separators=(",", ":")), *commits])
    if len(text) > _LONGEST_REPORT:
        raise InspectionError(
            f"The model's facts and the commits of {len(adapters)} adapters exceed the "
            f"{_LONGEST_REPORT} bytes that a pod can report. Put some adapters on a volume."
        )
    return text


def main() -> int:
    """Run in the inspection pod, whose termination message carries the result."""
    parser = argparse.ArgumentParser(prog="python3 -m ascend_operator.inspector")
    parser.add_argument("--model", required=True, help="a hub URI or a folder")
    parser.add_argument("--draft", help="the same for a draft model")
    parser.add_argument("--adapter", action="append", default=[], help="a hub URI to pin")
    parser.add_argument("--model-uri", help="what messages call the model's folder")
    parser.add_argument("--draft-uri", help="what messages call the draft's folder")
    parser.add_argument("--output", type=Path, default=Path("/dev/termination-log"))
    arguments = parser.parse_args()
    # The hub client's own output would bury the one line, and can quote a request.
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    logging.disable()
    try:
        facts = inspect(arguments.model, arguments.draft)
        text, status = _report(facts, arguments.adapter), 0
    except InspectionError as failure:
        text, status = str(failure), 1
        # The user wrote a URI, and has never seen where the pod mounts it.
        names = {arguments.model: arguments.model_uri, arguments.draft: arguments.draft_uri}
        for folder in (folder for folder in names if folder and names[folder]):
            text = text.replace(folder, names[folder])
    print(text)
    try:
        arguments.output.write_text(text)
    except OSError as failure:
        print(f"Cannot write {arguments.output}: {failure.strerror}. Name a file with --output.")
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())
