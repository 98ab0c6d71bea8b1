"""The real Codex CLI, with the documented settings, in a network namespace. It needs npm."""

import base64
import hashlib
import subprocess
import sys
import tarfile

from ascend_sandbox.isolation.enclose import enclosed
from ascend_sandbox.supply import cache
from tests.support.marks import extended

VERSION = "0.177.3"
SHA512 = "l6avzBA53njl5CfebGNa2PN/sYb7QrNMgb598P9SRgpGmemNGVrt3IeW8Ov4ZCsZdMzkoZvl897mBzR+RjzRmg=="


def install(folder):
    subprocess.run(
        ["npm", "pack", "-s", f"@openai/codex@{VERSION}-linux-x64"], cwd=folder, check=True
    )
    (archive,) = folder.glob("*.tgz")
    assert hashlib.sha512(archive.read_bytes()).digest() == base64.b64decode(SHA512)
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    archive.unlink()


@extended
def test_codex_calls_a_tool_resumes_and_understands_both_limits(tmp_path):
    (codex,) = cache.ensure(cache.root() / f"codex-{VERSION.replace('.', '-')}", install).glob(
        "**/bin/codex"
    )
    session = [sys.executable, "-m", "tests.support.codex_session", str(codex), str(tmp_path)]
    done = subprocess.run(enclosed(session), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
