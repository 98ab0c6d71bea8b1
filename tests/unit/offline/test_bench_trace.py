"""Reading a trace, and its way into the benchmark's pod. The tutorial's test replays one."""

import json
import lzma
import random
import subprocess
import sys

import pytest

from ascend_operator.cli.commands.bench import replay, trace
from ascend_operator.cli.errors import CommandError

ROWS = [
    {"timestamp": 9000, "input_length": 600, "output_length": 5, "hash_ids": [7, 2]},
    {"timestamp": 6000, "input_length": 512, "output_length": 1, "hash_ids": [7]},
    {"timestamp": 6000, "input_length": 3, "output_length": 9, "hash_ids": [2**63], "more": 1},
]
TEXT = "\n".join(map(json.dumps, ROWS))
EXPECTED = [(0, 512, [7]), (1500, 3, [2**63]), (3000, 600, [7, 2])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", TEXT.encode()),
        ("t.jsonl", f"\n{TEXT}\n \n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.jsonl", TEXT.encode("utf-16")),
        ("t.jsonl.xz", lzma.compress(TEXT.encode())),
    ],
    ids=["plain", "notepad", "powershell", "xz"],
)
def test_a_trace_is_sorted_and_its_batches_are_spread(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    requests = trace.load(str(tmp_path / name))
    assert [(r.timestamp, r.input_length, r.hash_ids) for r in requests] == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t", "", "It has no request"),
        ("t", TEXT[:-3], "line 3: Invalid JSON"),
        ("t", TEXT.replace('"output_length": 1', '"output": 1'), "line 2: output_length"),
        ("t", TEXT.replace("[7, 2]", "[7]"), "line 1: hash_ids has 1 items"),
        ("t.xz", TEXT, "Name a readable .xz file"),
    ],
    ids=["empty", "cut", "field", "blocks", "xz"],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CommandError, match=message):
        trace.load(str(tmp_path / name))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--trace=t", "--input-tokens=9"], "Remove --input-tokens"),
        (["--speed=2"], "needs --trace"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(command, words, message):
    status, _, remarks = command("bench", "chat", *words)
    assert status != 0 and message in remarks


def test_the_pod_unpacks_the_requests_that_fit(tmp_path, capsys):
    dice = random.Random(1)
    requests = [
        trace.TracedRequest(
            timestamp=at,
            input_length=1024,
            output_length=1 + at % 2,
            hash_ids=[dice.getrandbits(256), at],
        )
        for at in range(6000)
    ]
    kept = replay.fitting(requests, 1025)
    assert "3000 of 6000 requests" in capsys.readouterr().err
    container = {"command": [""], "args": ["[]"], "env": [], "resources": {"requests": {}}}
    replay.attach(container, kept, seed=1)
    assert len(container["args"]) > 2
    program = container["command"][0].replace("/tmp/", f"{tmp_path}/")
    subprocess.run([sys.executable, "-c", program, *container["args"]], check=True)
    assert trace.load(str(tmp_path / "trace.jsonl")) == requests[::2]
