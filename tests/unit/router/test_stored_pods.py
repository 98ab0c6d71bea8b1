"""Today's router with the Deployment and the engine pods that a revision of format 1 stored."""

import json
from pathlib import Path

from ascend_runtime import contract
from ascend_runtime.router.fleet.balancer import Balancer
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.protocol.prefix import NO_PREFIX
from ascend_runtime.router.settings import Settings, parse_settings
from tests.support.router_pods import by_uid, pod

STORED = json.loads((Path(__file__).parents[1] / "plan/format-1.json").read_text())
REVISION = STORED["revision"]["data"]


def test_the_stored_flags_and_key_variable_are_taken(monkeypatch):
    (deployment,) = (item for item in REVISION["front"]["objects"] if item["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    monkeypatch.setenv(contract.API_KEY, "sesame\n")
    assert parse_settings(container["args"]) == Settings("golden", api_key="sesame")


def test_the_stored_pods_are_routed():
    templates = {
        template["metadata"]["labels"][contract.ROLE_LABEL]: template
        for role in REVISION["roles"].values()
        for template in role["pods"]
    }
    pods = []
    for labels in STORED["podLabels"].values():
        template = templates[labels[contract.ROLE_LABEL]]
        metadata = template["metadata"] | {"labels": labels}
        pods.append(pod("any") | template | {"metadata": metadata})
    fleet = Fleet()
    fleet.update(by_uid(pods))
    path = Balancer(fleet).claim_path(NO_PREFIX, ())
    assert [(claim.rank.role, claim.rank.port) for claim in path] == [
        ("prefill", 8100),
        ("decode", 8200),
    ]
    assert [claim.rank.revision for claim in path] == [
        REVISION["roles"][role]["hash"] for role in ("prefill", "decode")
    ]
