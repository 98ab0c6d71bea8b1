"""Saved benchmark runs: their table, comparison and plot. The tutorial's test makes real ones."""

import json
from xml.etree import ElementTree

import pytest

from ascend_operator.cli.commands.bench.targets import Fit


def saved(path, speed, revision="chat-1", **more):
    points = [
        {
            "concurrency": concurrency,
            "completed": 8,
            "failed": 0,
            "seconds": 3,
            "outputTokens": 80,
            "ttftMedianMs": 100 * concurrency / speed,
            "ttftP99Ms": 300,
            "tpotMedianMs": 20,
            "tpotP99Ms": 30,
            "outputTokensPerSecond": 40 * speed,
            "outputTokensPerSecondPerDevice": 10 * speed,
        }
        | more
        for concurrency in (1, 4)
    ]
    run = {"service": "chat", "revision": revision, "started": "2026-01-01T00:00:00Z", "seed": 1}
    run |= {"accelerator": "A3", "devices": 4, "inputTokens": 100, "outputTokens": 10}
    path.write_text(json.dumps(run | {"points": points}))
    return path


def test_two_runs_are_compared_in_a_table_as_json_and_in_a_plot(command, tmp_path):
    new, old = saved(tmp_path / "new", 2, "<chat&2>"), saved(tmp_path / "old", 1)
    words = ("bench", "--load", new, "--compare", old)
    status, output, _ = command(*words, "--plot", tmp_path / "plot.svg")
    assert status == 0
    assert " ".join(output.splitlines()[-1].split()) == (
        "4 8/8 200.0 (-50%) 300.0 (+0%) 20.0 (+0%) 30.0 (+0%) 80.0 (+100%) 20.0 (+100%)"
    )
    change = json.loads(command(*words, "-o", "json")[1])["changes"][0]
    assert (change["ttftMedianMs"], change["outputTokensPerSecondPerDevice"]) == (-0.5, 1)
    plot = ElementTree.parse(tmp_path / "plot.svg")
    assert len(plot.findall("{*}svg")) == 3
    assert len(plot.findall(".//{*}circle")) == 3 * 2 * 2
    assert plot.find(".//{*}script") is None
    assert any((text.text or "").startswith("<chat&2>") for text in plot.iterfind(".//{*}text"))


def test_failed_requests_give_no_figures_and_exit_1(command, tmp_path):
    run = saved(tmp_path / "run", 1, completed=0, failed=8, error="Bad Request")
    status, output, remarks = command("bench", "--load", run)
    assert (status, output.splitlines()[-1].split()) == (1, ["4", "0/8", *"------"])
    assert "8 requests failed at concurrency 4: Bad Request" in remarks


@pytest.mark.parametrize(
    ("target", "said", "fit"),
    [
        (["--first-token-seconds=0.3"], "At least 4 users fit", (4, None)),
        (["--first-token-seconds=9", "--token-seconds=.04"], "1 user fits", (1, 4)),
        (["--token-seconds=0.029"], "missed already at concurrency 1", (0, 1)),
    ],
)
def test_a_target_says_how_many_users_fit(command, tmp_path, target, said, fit):
    run = json.loads(saved(tmp_path / "run", 1).read_text())
    run["points"][1]["tpotP99Ms"] = 50
    (tmp_path / "run").write_text(json.dumps(run))
    words = ("bench", "--load", tmp_path / "run", *target)
    assert said in command(*words)[1]
    assert tuple(json.loads(command(*words, "-o=json")[1])["fit"].values()) == fit


def test_a_failed_request_misses_any_target_and_an_unmeasured_figure_is_no_target(
    command, tmp_path
):
    words = ("bench", "--load", saved(tmp_path / "run", 1, failed=1, error="Too Many Requests"))
    assert "missed already" in command(*words, "--token-seconds=9")[1]
    assert "did not measure whole requests" in command(*words, "--request-seconds=9")[2]


@pytest.mark.parametrize(
    ("users", "missed_at", "next_tries"),
    [(16, 32, [20, 24, 28]), (2, 4, [3]), (1, 2, []), (0, 1, []), (8, None, [])],
)
def test_a_search_narrows_the_gap_below_its_first_miss(users, missed_at, next_tries):
    assert Fit(users, missed_at).between() == next_tries


@pytest.mark.parametrize("content", ["", "[]", '{"service": "chat"}'])
def test_another_file_is_refused(command, tmp_path, content):
    (tmp_path / "run").write_text(content)
    status, _, remarks = command("bench", "--load", tmp_path / "run")
    assert status == 1
    assert "It is not a saved run" in remarks
