"""Writes a model's facts as JSON, or one line that says why it cannot."""

import argparse
import json
import sys
from pathlib import Path

from ascend_operator.inspector.sources import InspectionError
from ascend_operator.inspector.summary import inspect


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m ascend_operator.inspector")
    parser.add_argument("--model", required=True, help="a hub URI or a folder")
    parser.add_argument("--draft", help="the same for a draft model")
    parser.add_argument("--output", type=Path, default=Path("/dev/termination-log"))
    arguments = parser.parse_args()
    try:
        text, status = json.dumps(inspect(arguments.model, arguments.draft).dump()), 0
    except InspectionError as failure:
        text, status = str(failure), 1
    print(text)
    arguments.output.write_text(text)
    return status


if __name__ == "__main__":
    sys.exit(main())
