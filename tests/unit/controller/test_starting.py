"""`kopf run` ends, and says why, when the operator cannot start or stops working."""

import os
import subprocess
import sys

import pytest

# The handlers, with a replica that fails once it works, and a login that never reaches a cluster.
FAILING = """
import asyncio
import kopf
from ascend_operator.controller import handlers

async def run(replica):
    replica._is_working.set()
    await asyncio.sleep(0.1)
    raise RuntimeError("the watch broke")

handlers.Replica._run = run

@kopf.on.login()
async def never(**_arguments):
    await asyncio.Event().wait()

kopf.login_via_client = lambda **_arguments: None
"""


@pytest.mark.parametrize(
    ("namespace", "cause"), [("team-*", "A pattern cannot be watched"), ("team", "the watch broke")]
)
def test_a_failure_ends_the_process(tmp_path, namespace, cause):
    (tmp_path / "site.json").write_text("{}")
    (tmp_path / "failing.py").write_text(FAILING)
    ended = subprocess.run(
        [sys.executable, "-m", "kopf", "run", "failing.py", f"--namespace={namespace}"],
        cwd=tmp_path,
        env=os.environ | {"AIS_OPERATOR_FLAGS": "--site=site.json"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert ended.returncode == 1
    assert cause in ended.stderr
