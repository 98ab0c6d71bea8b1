"""The real entry points of a gateway and of a router with keys, against a scripted API server."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web

from ascend_runtime import contract
from ascend_runtime.gateway.__main__ import serve_in_cluster
from ascend_runtime.gateway.config import CONFIG_KEY, Config, ServiceConfig
from ascend_runtime.gateway.server import Settings
from ascend_runtime.router import settings as router
from ascend_runtime.router.__main__ import route_service
from tests.support.gateway_process import write_keys
from tests.support.gateway_rig import sides, tenants
from tests.support.router_pods import free_ports, pod
from tests.support.router_rig import until


@pytest.mark.asyncio
async def test_a_router_lets_a_gateway_in_while_its_config_map_says_so(rig, tmp_path, monkeypatch):
    engine = await rig.engine()
    *router_ports, rig.port, rig.admin_port = free_ports(4)
    service = ServiceConfig("localhost", router_ports[0])
    config = Config({"ns/v1": service}, {"chat": sides(v1=1)}, tenants(a={}))
    metadata = {"uid": "u", "name": "any", "resourceVersion": "1"}
    trusted = {"metadata": metadata, "data": {"ns.llm": write_keys(tmp_path, config.tenants)}}
    serving = pod("decode-0", [engine.port], pairing=None)
    serving["metadata"] |= metadata
    own = {"metadata": metadata, "data": {CONFIG_KEY: msgspec.json.encode(config).decode()}}
    listed = {"pods": [serving], "v1-gateways": [], "llm-gateway": [own]}
    events = {name: asyncio.Queue() for name in listed}

    async def api(request):
        name = request.query.get("fieldSelector", "pods").removeprefix("metadata.name=")
        if "watch" not in request.query:
            return web.json_response({"items": listed[name], "metadata": metadata})
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(json.dumps(await events[name].get()).encode() + b"\n")

    server = f"http://127.0.0.1:{await rig.serve(api)}"
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "ns"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv(contract.TRUSTED_GATEWAYS, "v1-gateways")
    files = tmp_path / "private", tmp_path
    settings = Settings("ns/llm", *files, None, "127.0.0.1", rig.port, rig.admin_port)
    for program in (
        route_service(router.Settings("v1", "127.0.0.1", *router_ports, api_key="its-own")),
        serve_in_cluster("llm-gateway", settings),
    ):
        task = asyncio.create_task(program)
        rig.push_async_callback(asyncio.wait, [task])
        rig.callback(task.cancel)
    await rig.until_ready()

    for event, status in (("ADDED", 200), ("DELETED", 502)):
        events["v1-gateways"].put_nowait({"type": event, "object": trusted})

        async def has_followed(status=status):
            return (await rig.ask("a")).status == status

        await until(has_followed)
