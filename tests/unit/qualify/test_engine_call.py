"""The gate reaches engines from a pod of their service, which opens nothing."""

import asyncio

import pytest

from ascend_operator.api.site import Site
from ascend_operator.qualify import engine_call, objects
from ascend_runtime import contract
from ascend_runtime.guard import key
from tests.support.router_rig import Rig, replying


def test_the_pod_belongs_to_the_service_mounts_its_key_and_listens_nowhere():
    pod = objects.engine_call("call", "chat", Site(), ["http://engine/", '{"prompt": "$(A)"}'])
    (container,), (volume,) = pod["spec"]["containers"], pod["spec"]["volumes"]
    assert pod["metadata"]["labels"][contract.SERVICE_LABEL] == "chat"
    assert volume["secret"]["secretName"] == "chat-engine-key"
    assert (container["args"][1], "ports" in container) == ('{"prompt": "$$(A)"}', False)


@pytest.mark.asyncio
async def test_a_call_has_the_key_and_a_refusal_is_its_last_words(tmp_path, monkeypatch, capsys):
    (file := tmp_path / "key").write_text("sesame")
    monkeypatch.setenv(key.FILE_VARIABLE, str(file))
    async with Rig() as rig:
        engine = await rig.engine()
        engine.scripts = [replying(200, {"a": 1}), replying(400, "too long")]
        url = f"http://127.0.0.1:{engine.port}/v1/completions"
        await asyncio.to_thread(engine_call.main, url, "{}")
        assert (capsys.readouterr().out, engine.headers[0][key.HEADER]) == ('{"a": 1}', "sesame")
        with pytest.raises(SystemExit, match=r"answered 400.*too long"):
            await asyncio.to_thread(engine_call.main, url, "{}")
