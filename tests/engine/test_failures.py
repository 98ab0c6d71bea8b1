"""Whatever fails, every rank ends, the cause is named, and no request gets a wrong token."""

import os
import signal
import time

import pytest

from tests.engine.instance import Instance, Layout, Request
from tests.support import models

MODEL = models.folder() / "qwen3-moe"
REQUESTS = [Request(list(range(3, 40)), 50), Request([5, 6, 7], 50)]
TIMEOUT = 6


def started(**options):
    return Instance(Layout(MODEL, **{"timeout": TIMEOUT, **options}))


def is_gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def assert_ends(*pids):
    """The bound only keeps a hang from stalling the suite."""
    give_up = time.monotonic() + 60
    while not all(map(is_gone, pids)):
        assert time.monotonic() < give_up, [pid for pid in pids if not is_gone(pid)]
        time.sleep(0.1)


def assert_requests_fail(instance):
    assert [(r.error, r.tokens) for r in instance.generate(REQUESTS)] == [
        ("EngineDeadError", [])
    ] * 2


@pytest.mark.parametrize("stage", [0, 1])
def test_exception_in_a_micro_batch_unwinds_both_and_leaves_nothing_open(stage):
    with started() as instance:
        (worker,) = instance.wait_until_started().rpc("pid")
        cause = f"Attention rank 0 failed: ZeroDivisionError: planted in stage {stage}"
        assert instance.rpc("fail_a_step", stage) == [
            {
                "error": cause,
                "parked": [],
                "contexts": [],
                "forward context": False,
                "open stages": [],
            }
        ]
        assert_requests_fail(instance)
        assert_ends(worker, instance.ffn[0].pid)
        assert instance.cause("engine") == instance.cause("ffn-0") == cause


@pytest.mark.parametrize(
    ("action", "victim", "witness", "cause"),
    [
        ("SIGKILL", "ffn", "engine", "FFN rank 0 closed its connection"),
        ("SIGKILL", "attention", "ffn-0", "Attention rank 0 closed its connection"),
        ("SIGSTOP", "ffn", "engine", "FFN rank 0"),
        ("hang", "attention", "ffn-0", "stalled for 6 s"),
    ],
)
def test_fault_in_mid_step(action, victim, witness, cause):
    with started() as instance:
        (worker,) = instance.wait_until_started().rpc("pid")
        ffn = instance.ffn[0].pid
        instance.rpc("plant_fault", 1, action, ffn if victim == "ffn" else worker)
        assert_requests_fail(instance)
        assert_ends(worker, *([] if action == "SIGSTOP" else [ffn]))
        assert cause in instance.cause(witness)


def test_one_killed_ffn_rank_ends_all_four_ranks_while_idle():
    with started(data=2, ffn=2, timeout=30) as instance:
        (worker,) = instance.wait_until_started().rpc("pid")
        os.kill(instance.ffn[1].pid, signal.SIGKILL)
        assert_ends(worker, instance.ffn[0].pid)
        assert instance.cause("engine").startswith("FFN rank 1 closed its connection")


def test_idle_instance_outlasts_its_deadline_and_stops_cleanly():
    with started() as instance:
        first = instance.wait_until_started().generate([Request([5, 6, 7], 3)])
        time.sleep(1.5 * TIMEOUT)
        assert instance.generate([Request([5, 6, 7], 3)])[0].tokens == first[0].tokens != []
        instance.ffn[0].terminate()
        instance.shut_down_engine()
        instance.ffn[0].join(60)
        assert (instance.engine.exitcode, instance.ffn[0].exitcode) == (0, 0)
        assert "fatal" not in instance.log("engine") + instance.log("ffn-0")


def test_different_dtypes_are_named_on_both_sides_before_weights_load():
    with started(ffn_flags=("--dtype=bfloat16",)) as instance:
        assert_ends(instance.engine.pid, instance.ffn[0].pid)
        for side in ("engine", "ffn-0"):
            assert (
                "dtype is 'torch.float32' on attention and 'torch.bfloat16' on FFN"
                in instance.cause(side)
            )
            assert "Loading model" not in instance.log(side)


def test_unsupported_engine_is_refused_before_it_meets_anyone():
    with started(engine={"enable_lora": True}) as instance:
        assert_ends(instance.engine.pid)
        assert instance.cause("engine") == "An FFN role does not work with LoRA."
        assert instance.ffn[0].is_alive()
        assert "Loading model" not in instance.log("engine")
