"""`make test`: every suite, two at a time, since most spend much of their time waiting."""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ascend_sandbox import memory
from ascend_sandbox.supply import kernels
from tests.support import models, releases, tools

PYTEST = [sys.executable, "-m", "pytest"]
ON_EMULATOR = [str(Path(sys.executable).with_name("aisctl")), "sandbox", "run", "--", "pytest"]
# These share a cluster whose nodes only admit pods.
SHARING = [
    "tests/cluster/test_admission.py",
    "tests/cluster/test_day_two.py",
    "tests/cluster/test_gateway.py",
    "tests/cluster/test_model_cache.py",
    "tests/cluster/test_node.py",
    "tests/cluster/test_operations.py",
    "tests/cluster/test_ownership.py",
]
LONGEST_FIRST = ["tests/cluster/test_lossless.py", "tests/cluster/test_serving.py"]
# These need no engine, so they run while it is installed.
DURING_SET_UP = [
    "tests/cluster/test_faults.py",
    "tests/cluster/test_upgrade.py",
    "tests/cluster/test_chart_lifecycle.py",
]
GIB_PER_SUITE = 9


def suites():
    named = {*SHARING, *LONGEST_FIRST, *DURING_SET_UP}
    others = sorted({str(path) for path in Path("tests/cluster").glob("test_*.py")} - named)
    return [
        [*ON_EMULATOR, "tests/engine"],
        *([*PYTEST, path] for path in LONGEST_FIRST),
        [*PYTEST, *SHARING],
        [*PYTEST, "tests", "--ignore=tests/engine", "--ignore=tests/cluster"],
        # The short suites come last, so that both lanes end together.
        *([*PYTEST, path] for path in others),
    ]


def slowest(output):
    """The steps of half a minute or more, from pytest's table of durations."""
    steps = re.findall(r"^(\d+)\.\d+s (\w+ +\S+)", output, re.MULTILINE)
    return "".join(f"  {seconds:>4} s {step}\n" for seconds, step in steps if int(seconds) >= 30)


def run(command):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = [
            "-q",
            "--tb=short",
            "--durations=10",
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
            f"--basetemp={scratch}/tmp",
        ]
        result = subprocess.run(
            [*command, *options, *sys.argv[1:]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        totals = ElementTree.parse(report).find("testsuite").attrib if report.exists() else {}
    tests, failures, errors, skipped = (
        int(totals.get(key, 0)) for key in ("tests", "failures", "errors", "skipped")
    )
    # 5 is pytest's code for a filter that matched nothing.
    broke = result.returncode not in ((0, 5) if sys.argv[1:] else (0,))
    failed = max(failures + errors, broke)
    name = " ".join(word for word in command if word.startswith("tests"))
    print(
        (
            f"{name}: {'FAILED' if failed else 'ok'}, {tests} tests in "
            f"{time.monotonic() - began:.0f} s"
        ),
        flush=True,
    )
    print(result.stdout[-60000:] if failed else slowest(result.stdout), flush=True)
    return Counter(passed=max(0, tests - failed - skipped), failed=failed, skipped=skipped)


def set_up():
    kernels.ensure(print)
    models.folder()
    if os.environ.get("AIS_ALL_TESTS"):
        for release in releases.OTHERS:
            releases.folder(release)


def main():
    tools.folder()
    at_once = max(
        1, min(len(os.sched_getaffinity(0)), int(memory.available_gib() // GIB_PER_SUITE))
    )
    with ThreadPoolExecutor(at_once) as pool:
        installing = pool.submit(set_up)
        early = pool.map(run, [[*PYTEST, path] for path in DURING_SET_UP])
        installing.result()
        total = sum(itertools.chain(early, pool.map(run, suites())), Counter())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
