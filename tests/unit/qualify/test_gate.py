"""The gate on a scripted cluster: it passes when all is well, and each fault fails its step."""

import asyncio
import contextlib
import json
import zlib
from dataclasses import asdict, replace
from decimal import Decimal

import pytest

from ascend_operator.cli.main import main
from ascend_operator.qualify import cases, gate, gsm8k, objects, target, workload
from ascend_operator.qualify.backend import GateError
from ascend_operator.qualify.report import Report
from ascend_runtime.device.description import Description
from tests.support import shapes

LOAD = replace(workload.for_hardware(), requests=4, tokens=8)
PROBLEMS = [gsm8k.Problem(f"Question: {n}", Decimal(n)) for n in range(40)]


def printed(*results):
    return "".join(f"noise\nascend-inference result: {json.dumps(r)}\n" for r in results)


class Service:
    def __init__(self, spec, fault):
        self.dbo, self.fault, self.steps = bool(spec["decode"].get("dbo")), fault, 0
        self.graphs = spec["decode"].get("graphMode") == "FullDecodeOnly"
        self.spec, self.index = spec, 0

    def instance(self, index):
        other = Service(self.spec, self.fault)
        other.index = index
        return other

    def solve(self, number):
        wrong = {"model is bad": True, "DBO loses answers": self.dbo and number < 8}
        return f"So #### {-1 if wrong.get(self.fault) else number}"

    async def ask(self, route, body, *, role="router"):
        self.steps += 1
        if "stop" in body:
            return {"choices": [{"text": self.solve(int(body["prompt"].split()[-1]))}]}
        asked = (
            ""
            if self.fault == "images unseen"
            else json.dumps(body.get("prompt") or body["messages"])
        )
        tokens = [f"t{zlib.crc32(asked.encode()) + i}" for i in range(body["max_tokens"])]
        rivals = [{token: -0.5, "tied": -0.6, "unlikely": -3} for token in tokens]
        if "messages" in body:
            if self.fault == "KV is corrupt" and role == "router":
                tokens[-1] = "unlikely"
            if self.fault == "the pool is corrupt" and self.index:
                tokens[-1] = "unlikely"
            tops = [[{"token": t, "logprob": p} for t, p in place.items()] for place in rivals]
            content = [
                {"token": t, "top_logprobs": top} for t, top in zip(tokens, tops, strict=True)
            ]
            return {"choices": [{"logprobs": {"content": content}}]}
        swaps = {
            "DBO changes a token": (-1, "unlikely"),
            "late tie": (-1, "tied"),
            "only ties": (0, "tied"),
        }
        if self.dbo and self.fault in swaps:
            place, tokens[place] = swaps[self.fault]
        if self.graphs and self.fault == "replay changes a token":
            tokens[-1] = "unlikely"
        return {"choices": [{"logprobs": {"tokens": tokens, "top_logprobs": rivals}}]}

    async def metric(self, role, name, **labels):
        if name == "ais_afd_graph_replays_total":
            replays = {f"{role} never replays": False, "eager replays": self.dbo}
            return self.steps * replays.get(self.fault, self.graphs)
        if role == "ffn":
            splits = {"DBO never splits": False, "DBO cannot be turned off": True}
            return self.steps * splits.get(self.fault, self.dbo)
        by_itself = self.fault == ("the pool misses" if self.index else "decode prefills")
        return 500 * (by_itself == (labels["source"] == "local_compute"))

    async def log(self, role):
        to_host = (
            "" if self.fault == "no host hop" else "[batch_transfer_sync_read] elapsed: 0.004 s"
        )
        return to_host + "".join(
            f"KV cache transfer for {what} took {n}.00 ms."
            for what, n in (("request r", 1), ("requests ['r', 's']", 2), ("request r", 9))
        )


class Cluster:
    def __init__(self, fault=None, chip="A3"):
        self.fault, self.chip, self.served = fault, chip, {}

    async def run_pod(self, name, command, *, files=None, output=None):
        if name == "device":
            chip = "A2" if self.fault == "another chip" else self.chip
            return printed(asdict(Description("Ascend9", chip, 1, [64 << 30], {"vLLM": "0.30.0"})))
        if self.fault == "operators crash":
            raise GateError("Pod failed: SIGSEGV")
        outcome = "failed" if self.fault == "operator is wrong" else "passed"
        result = {"name": "RoPE", "outcome": outcome, "detail": "a | b"}
        return "" if self.fault == "operators are silent" else printed(result)

    @contextlib.asynccontextmanager
    async def serving(self, name, spec):
        self.served[name] = spec
        if self.fault == "one layout dies" and name == "CAMP2P-TP2-dbo":
            raise GateError("ffn rank 0 was killed by SIGKILL")
        if self.fault == "a send cannot be captured" and name == "P2P-1A1F-graphs":
            raise GateError("HcclSend failed during capture")
        yield Service(spec, self.fault)


def qualify(cluster, load=LOAD, **choice):
    report = Report(cluster.chip, False, "image", "today")

    async def run():
        chosen = gate.Choice(**{"problems": PROBLEMS} | choice)
        return [check async for check in gate.run(cluster, load, chosen, report)]

    assert asyncio.run(run()) == report.checks
    return report


def test_a_sound_cluster_passes_every_step_and_the_report_says_on_what():
    cluster = Cluster()
    report = qualify(cluster)
    checks = {(check.step, check.name): check for check in report.checks}
    assert report.passed
    assert len(checks) == 13
    assert len(cluster.served) == 17
    assert checks["transfer", "D2H"].figures == {
        "tokens_moved": 500,
        "to_host_ms": 4,
        "to_device_ms": 2,
    }
    assert all("speed_up" in check.figures for check in report.checks if check.step == "dbo")
    assert all(
        checks["graphs", f"{c} 1A1F"].figures["split_replays"] == 4 for c in cases.CONNECTORS
    )
    assert checks["gsm8k", "P2P 1A1F"].figures["accuracy_with_dbo"] == 1
    assert json.loads(json.dumps(report.as_json()))["device"]["versions"] == {"vLLM": "0.30.0"}
    for text in ("PASSED on A3 (Ascend9), hardware", "| vLLM | 0.30.0 |", "a \\| b", "V2-Lite"):
        assert text in report.as_markdown()
    assert "emulated NPU" in replace(report, emulated=True).summary()
    assert not replace(report, finished=False).passed


@pytest.mark.parametrize(
    ("fault", "steps", "said"),
    [
        ("another chip", {"set-up"}, "The pool is for A3"),
        ("operator is wrong", {"operators"}, "a | b"),
        ("operators crash", {"operators"}, "SIGSEGV"),
        ("operators are silent", {"operators"}, "no result"),
        ("KV is corrupt", {"transfer"}, "were not tied"),
        ("images unseen", {"transfer"}, "did not see them"),
        ("decode prefills", {"transfer"}, "received 0 prompt tokens and computed 500"),
        ("no host hop", {"transfer"}, "no D2H transfer"),
        ("the pool is corrupt", {"transfer"}, "were not tied"),
        ("the pool misses", {"transfer"}, "none of the first one's prefix"),
        ("DBO changes a token", {"dbo"}, "unlikely at position 7"),
        ("only ties", {"dbo"}, "shows too little"),
        ("one layout dies", {"dbo"}, "SIGKILL"),
        ("DBO never splits", {"dbo", "graphs", "gsm8k"}, "With DBO on, 0 steps"),
        ("DBO cannot be turned off", {"dbo", "gsm8k"}, "With DBO off"),
        ("replay changes a token", {"graphs"}, "unlikely at position 7"),
        ("attention never replays", {"graphs"}, "With graphs on, attention replayed 0"),
        ("ffn never replays", {"graphs"}, "With graphs on, FFN replayed 0"),
        ("eager replays", {"dbo", "graphs", "gsm8k"}, "With graphs off"),
        ("a send cannot be captured", {"graphs"}, "during capture"),
        ("DBO loses answers", {"gsm8k"}, "DBO lost 8 answers and gained 0"),
        ("model is bad", {"gsm8k"}, "Accuracy is below 25%"),
    ],
)
def test_a_planted_fault_fails_its_step(fault, steps, said):
    report = qualify(Cluster(fault))
    failed = [check for check in report.checks if check.outcome == "failed"]
    assert not report.passed
    assert {check.step for check in failed} == steps
    assert all(said in check.detail for check in failed)


def test_a_tie_passes_and_is_reported():
    (check,) = qualify(
        Cluster("late tie"), steps=["dbo"], connectors=["P2P"], layouts=["TP2"]
    ).checks
    assert check.outcome == "passed"
    assert "28 of 32 tokens equal (4 of 4 answers part at a tie)" in check.detail


def test_one_baseline_gives_one_speed_up():
    cluster = Cluster()
    report = qualify(cluster, replace(LOAD, time_every_case=False), steps=["dbo"])
    assert len(cluster.served) == 7
    assert [check.name for check in report.checks if "speed_up" in check.figures] == ["P2P 1A1F"]


def test_gsm8k_alone_starts_two_services():
    cluster = Cluster()
    assert [check.step for check in qualify(cluster, steps=["gsm8k"]).checks] == ["gsm8k"]
    assert list(cluster.served) == ["P2P-1A1F-plain", "P2P-1A1F-dbo"]


def test_graphs_alone_start_an_eager_and_a_replaying_service_for_each_connector():
    cluster = Cluster()
    report = qualify(cluster, steps=["graphs"], layouts=["TP2", "DP2"], ffn_ranks=2)
    assert [check.name for check in report.checks] == ["P2P TP2 as 4A2F", "CAMP2P TP2 as 4A2F"]
    modes = [spec["decode"]["graphMode"] for spec in cluster.served.values()]
    assert modes == ["Eager", "FullDecodeOnly"] * 2


def test_what_cannot_run_is_skipped_by_name_and_skipping_alone_is_no_pass():
    report = qualify(Cluster(chip="A2"), problems=())
    skipped = [(check.step, check.name) for check in report.checks if check.outcome == "skipped"]
    assert (report.passed, skipped) == (True, [("gsm8k", "all"), ("dbo", "CAMP2P")])
    assert not qualify(Cluster(chip="310P"), steps=["transfer", "dbo"]).passed


@pytest.mark.parametrize(
    ("chip", "pool", "ffn_ranks"),
    [
        ("A2", {"scheduler": "volcano"}, 1),
        ("A3", {}, 1),
        ("A3", {"scheduler": "volcano"}, 2),
        ("A3", {"scheduler": "volcano", "policy": "chip2-node16-sp"}, 16),
    ],
)
def test_admission_takes_every_service_meant_for_hardware(tmp_path, capsys, chip, pool, ffn_ranks):
    site = json.dumps({"pools": {"own": {"accelerator": chip, "nodeSelector": {"a": "b"}, **pool}}})
    (values := tmp_path / "values.yaml").write_text(site)
    node = {"metadata": {"labels": {"a": "b"}}}
    node["status"] = {"allocatable": {"huawei.com/Ascend910": "8"}}
    where = target.choose([{"data": {"site.json": site}}], [node], "own", None)
    assert cases.smallest_pod(where.pool) == ffn_ranks
    cluster = Cluster(chip=chip)
    assert qualify(cluster, ffn_ranks=ffn_ranks).passed
    for spec in cluster.served.values():
        assert not spec["model"].get("trustRemoteCode")
        (file := tmp_path / "service.yaml").write_text(
            json.dumps(objects.service("q", where, spec))
        )
        model = shapes.write(shapes.name_in(spec["model"]["uri"]), tmp_path)
        arguments = ["validate", str(file), f"--model-config={model}", f"--values={values}"]
        assert main(arguments) == 0, capsys.readouterr()
