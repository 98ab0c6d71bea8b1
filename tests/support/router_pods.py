"""Pod objects as the router reads them, and a router process on a fixed list of them.

python -m tests.support.router_pods '[{"instance": "decode-0", "ports": [8100]}]' --port=...
"""

import asyncio
import json
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ascend_runtime import contract


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def pod(
    instance: str,
    ports: Sequence[int] = (),
    pairing: str | None = "a",
    epoch: str = "1",
    size: int = 1,
    ready: bool = True,
    terminating: bool = False,
    created: str = "2020-01-01T00:00:00Z",
    args: Sequence[str] = (),
    traits: str | None = "{}",
    node: str | None = None,
    revision: str = "first",
) -> dict[str, Any]:
    labels = {
        contract.ROLE_LABEL: instance.partition("-")[0] if ports else "ffn",
        contract.INSTANCE_LABEL: instance,
        contract.EPOCH_LABEL: epoch,
        contract.REVISION_LABEL: revision,
    }
    annotations = {contract.INSTANCE_SIZE_ANNOTATION: str(size)}
    metadata = {"labels": labels, "annotations": annotations, "creationTimestamp": created}
    if pairing:
        labels[contract.PAIRING_LABEL] = pairing
    if ports:
        annotations[contract.HTTP_PORTS_ANNOTATION] = ",".join(map(str, ports))
    if terminating:
        metadata["deletionTimestamp"] = created
    conditions = [{"type": "Ready", "status": str(ready)}]
    spec = {"containers": [{"name": "engine", "args": list(args)}], "nodeName": node}
    status = {"podIP": "127.0.0.1", "conditions": conditions}
    made = {"metadata": metadata, "spec": spec, "status": status}
    if args:
        # Imported late, since a benchmark measures the memory of this process.
        from ascend_operator.render.traits import annotations_of

        annotations |= annotations_of(made)
    elif traits:
        annotations[f"{contract.GROUP}/traits"] = traits
    return made


def router_pod(admin_port: int) -> dict[str, Any]:
    container = {"name": "router", "ports": [{"name": "admin", "containerPort": admin_port}]}
    return {
        "metadata": {"labels": {contract.ROLE_LABEL: "router"}},
        "spec": {"containers": [container]},
        "status": {"podIP": "127.0.0.1"},
    }


def by_uid(pods: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {str(uid): item for uid, item in enumerate(pods)}


def router_command(
    python: str, pods: Sequence[dict[str, Any]], port: int, admin_port: int
) -> list[str]:
    """`pods` holds arguments of `pod` or `router_pod`. Run it from the root of the checkout."""
    ports = [f"--port={port}", f"--admin-port={admin_port}"]
    return [python, "-m", "tests.support.router_pods", json.dumps(pods), *ports]


def main() -> None:
    # Imported late: the engine's environment builds the command, but cannot run the router.
    import uvloop

    from ascend_runtime.http.program import prepare_process
    from ascend_runtime.router.server import serve
    from ascend_runtime.router.settings import parse_settings

    async def follow(on_change: Callable[[dict[str, dict[str, Any]]], None]) -> None:
        listed = json.loads(sys.argv[1])
        on_change(by_uid([(pod if "instance" in each else router_pod)(**each) for each in listed]))
        await asyncio.Event().wait()

    prepare_process()
    uvloop.run(serve(parse_settings(["--service=test", "--host=127.0.0.1", *sys.argv[2:]]), follow))


if __name__ == "__main__":
    main()
