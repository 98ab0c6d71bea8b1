"""The real entry point's pod watch, against a scripted API server."""

import asyncio
import json

import pytest
from aiohttp import web

from ascend_runtime import contract
from ascend_runtime.router.__main__ import route_service
from ascend_runtime.router.settings import Settings
from tests.support.router_pods import free_ports, pod
from tests.support.router_rig import Gate, until


@pytest.mark.asyncio
async def test_the_router_follows_its_services_pods(rig, tmp_path, monkeypatch):
    decode, watch, asked = await rig.engine(), Gate(), set()
    serving = pod("decode-0", [decode.port], pairing=None)
    serving["metadata"] |= {"uid": "u", "name": "decode", "resourceVersion": "1"}

    async def api(request):
        asked.add((request.method, request.path, request.query["labelSelector"]))
        if "watch" not in request.query:
            return web.json_response({"items": [serving], "metadata": {"resourceVersion": "1"}})
        response = web.StreamResponse()
        await response.prepare(request)
        await watch.hold()
        await response.write(json.dumps({"type": "DELETED", "object": serving}).encode() + b"\n")
        return await asyncio.Future()

    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [
            {"name": "c", "cluster": {"server": f"http://127.0.0.1:{await rig.serve(api)}"}}
        ],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "config").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    rig.port, rig.admin_port = free_ports(2)
    router = asyncio.create_task(
        route_service(Settings("chat", "127.0.0.1", rig.port, rig.admin_port))
    )
    rig.push_async_callback(asyncio.wait, [router])
    rig.callback(router.cancel)

    async def unrouted():
        return await rig.instance("decode-0") == (False, 0)

    await asyncio.wait_for(watch.reached.wait(), 30)
    assert (await rig.post()).status == 200
    watch.opened.set()
    await until(unrouted)
    assert asked == {("GET", "/api/v1/namespaces/team/pods", f"{contract.SERVICE_LABEL}=chat")}
