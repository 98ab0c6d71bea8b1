"""The pinned vllm-ascend's model tutorials, from its source distribution."""

import os
import re
import subprocess
import tarfile
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from ascend_sandbox.supply import cache, software
from tests.support import releases

_LOCK = software.LOCKS / "ascend.txt"
_DOWNLOAD = ["-I", "-m", "pip", "download", "--quiet", "--no-deps", "--no-build-isolation"]


def _fetch(target):
    (pinned,) = re.findall(r"^vllm-ascend==(?:.*\\\n)*.*", _LOCK.read_text(), re.MULTILINE)
    python = software.ensure_engine(print).python
    with tempfile.TemporaryDirectory() as scratch:
        (lock := Path(scratch, "lock.txt")).write_text(pinned)
        options = ["--no-binary=vllm-ascend", "--require-hashes", "-r", lock, "-d", scratch]
        subprocess.run([python, *_DOWNLOAD, *options], env=os.environ | releases.BUILD, check=True)
        target.mkdir(exist_ok=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                if re.search(r"/docs/source/tutorials/models/[^/]+\.md$", member.name):
                    content = archive.extractfile(member).read()
                    (target / Path(member.name).name).write_bytes(content)


def pages():
    """The text of each tutorial, by name."""
    folder = cache.ensure(cache.entry("tutorials", _LOCK), _fetch)
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.md"))}


@dataclass(frozen=True)
class Script:
    """A block of a tutorial that runs `vllm serve`."""

    # The number of its section, and the tabs that it lies in.
    section: str
    tabs: str
    text: str


def scripts(page):
    section, tabs = "", {}
    parts = r'^( *)```.*\n((?:.*\n)*?) *``` *$|^#+ (\S+)|^( *)=== "(.*)"'
    for found in re.finditer(parts, page, re.MULTILINE):
        indent, block, heading, tab_indent, tab = found.groups()
        if heading:
            section, tabs = heading, {}
        elif tab:
            tabs = {at: t for at, t in tabs.items() if at < len(tab_indent)} | {
                len(tab_indent): tab
            }
        elif "vllm serve" in block:
            within = " / ".join(title for at, title in tabs.items() if at < len(indent))
            yield Script(section, within, textwrap.dedent(block))
