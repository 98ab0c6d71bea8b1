"""The commands of the pods that work on a model cache."""

import argparse
import errno
import json
import logging
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from ascend_operator.inspector.sources import InspectionError
from ascend_operator.model_cache import store

_POLL_SECONDS = 1


def _download(root: Path, uris: list[str]) -> str:
    # The clients' own output would bury the progress, and can quote a request.
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    logging.disable()
    warnings.simplefilter("ignore")
    from ascend_operator.model_cache import download

    total = download.download(root, uris)
    return download.progress_line(total, total)


def _fault(root: Path, uris: list[str]) -> str | None:
    return next(filter(None, (store.Copy(root, uri).fault() for uri in uris)), None)


def _check(root: Path, uris: list[str]) -> str:
    if fault := _fault(root, uris):
        raise InspectionError(f"{fault}. The operator downloads it again.")
    return ""


def _await(root: Path, uris: list[str]) -> str:
    told = None
    while fault := _fault(root, uris):
        if fault != told:
            print(f"{(told := fault)}. Waiting for the download.", flush=True)
        time.sleep(_POLL_SECONDS)
    return ""


def _list(root: Path, _nothing: list[str]) -> str:
    print(json.dumps(store.entries(root)))
    return ""


def _remove(root: Path, names: list[str]) -> str:
    entries = [entry for entry in store.entries(root) if entry["name"] in names]
    print(json.dumps([entry for entry in entries if store.remove(root, entry["name"])]))
    return ""


_COMMANDS = {
    "download": _download,
    "check": _check,
    "await": _await,
    "list": _list,
    "remove": _remove,
}


def _explained(failure: OSError) -> str:
    if failure.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The cache is full. {store.MAKE_ROOM}"
    fix = "Check the volume."
    if failure.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = (
            f"Let user {os.getuid()} write to it and to its folders, or name another user in the "
            "securityContext of each role's podTemplate."
        )
    return f"The cache cannot be used: {failure.strerror}. {fix}"


def main() -> int:
    """Run one command. Its result, or the cause of its failure, is the termination message."""
    parser = argparse.ArgumentParser(prog="python3 -m ascend_operator.model_cache")
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("entries", nargs="*", help="hub URIs, each with its revision")
    parser.add_argument("--root", type=Path, default=Path("/cache"))
    parser.add_argument("--output", type=Path, default=Path("/dev/termination-log"))
    arguments = parser.parse_args()
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
    try:
        text, status = _COMMANDS[arguments.command](arguments.root, arguments.entries), 0
    except InspectionError as failure:
        text, status = str(failure), 1
    except OSError as failure:
        text, status = _explained(failure), 1
    if text:
        print(text)
        arguments.output.write_text(text)
    return status


if __name__ == "__main__":
    sys.exit(main())
