"""The key between routers and engines, on calls to engines and on the admin port."""

import asyncio

import pytest

from ascend_runtime.guard import key
from ascend_runtime.launch import drain
from tests.support.router_rig import Gate, replying

pytestmark = pytest.mark.asyncio


@pytest.fixture(autouse=True)
def _mounted_key(tmp_path, monkeypatch):
    (file := tmp_path / "key").write_text("sesame")
    monkeypatch.setenv(key.FILE_VARIABLE, str(file))


async def test_every_call_has_the_key_and_never_a_clients(rig):
    prefill, decode = await rig.start_pair()
    assert (await rig.post(headers={key.HEADER: "forged"})).status == 200
    assert (await rig.http.get(rig.url("/v1/models"))).status == 200
    sent = [headers.getall(key.HEADER) for headers in prefill.headers + decode.headers]
    assert len(sent) >= 3
    assert sent == [["sesame"]] * len(sent)


async def test_an_engine_that_refuses_the_key_has_failed_and_the_client_has_not(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [replying(401, {"error": {"code": "invalid_engine_key"}})]
    assert (await rig.post()).status == 200


async def test_without_the_key_the_admin_port_tells_only_that_an_instance_has_drained(
    rig, monkeypatch
):
    _, decode = await rig.start_pair()
    paths = {"/ready": 200, "/metrics": 200, "/instances/decode-0/1": 401, "/other": 401}
    assert {path: (await rig.admin(path)).status for path in paths} == paths

    def held():
        return asyncio.to_thread(drain._held_by, "127.0.0.1", rig.admin_port, "decode-0/1")

    assert "reports {'routable': True" in await held()
    # A released launcher asks in the same way, with no key.
    monkeypatch.delenv(key.FILE_VARIABLE)
    decode.scripts = [{"gate": (gate := Gate())}]
    running = asyncio.create_task(rig.post())
    await gate.reached.wait()
    rig.set_pods()
    assert "Not drained" in await held()
    gate.opened.set()
    assert (await running).status == 200
    assert await held() is None
