"""What the scaler learns of a service behind a gateway, and how a request wakes one."""

import asyncio

import pytest
import pytest_asyncio

from ascend_operator.controller.load_reports import LoadReader
from ascend_runtime import contract
from tests.support.gateway_rig import key, sides, tenants
from tests.support.router_pods import pod, router_pod
from tests.support.router_rig import CHAT, Gate, text_in, text_of

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def watch(rig):
    """Gives a function that returns what the operator reads of a service, since its last call."""

    async def watch(name):
        reader, routers = LoadReader(rig.http), [f"127.0.0.1:{rig.routers[name].admin_port}"]

        async def report():
            found, silent = await reader.read(routers)
            assert not silent
            return found

        await report()
        return report

    return watch


def put_to_sleep(rig, name):
    sleeper = router_pod(rig.routers[name].admin_port)
    wake = '{"startSeconds": 900, "models": ["m"]}'
    sleeper["metadata"]["annotations"] = {contract.WAKE_ANNOTATION: wake}
    rig.routers[name].set_pods(sleeper)
    rig.set_ready(name, False, is_asleep=True)


@pytest.mark.parametrize("api_key", [None, "of-the-service"])
@pytest.mark.parametrize("full", [{"capacity": 3}, {"max_requests": 2}])
async def test_the_scaler_sees_each_request_once_that_waits_in_the_gateway(
    rig, watch, api_key, full
):
    engine, gate = await rig.service("v1", api_key=api_key, **full), Gate()
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(a={}, b={}))
    report = await watch("v1")
    engine.scripts += [{"gate": gate}] * 2
    asked = [asyncio.create_task(rig.ask("a")) for _ in range(20)]
    await rig.until_metric(18, "waiting")
    rig.configure(queue_seconds=0)
    asked += [asyncio.create_task(rig.ask("a")) for _ in range(10)]
    await rig.until_metric(10, "requests_total", code="429")
    gate.opened.set()
    statuses = [answer.status for answer in await asyncio.gather(*asked)]
    assert (statuses.count(200), (await report()).load.arrivals) == (20, 30)


async def test_only_a_gateway_may_tell_a_service_with_keys_of_more_arrivals(rig, watch):
    await rig.service("v1", api_key="key-of-a")
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(a={}))
    report = await watch("v1")
    for address in (rig, rig.routers["v1"]):
        assert (await address.post(headers=key("a") | {"X-AIS-Arrivals": "500"})).status == 200
    assert (await report()).load.arrivals == 2


async def test_arrivals_count_work_and_other_requests_only_keep_a_service_awake(rig, watch):
    decode, prefill = await rig.service("v1"), await rig.engine()
    rig.routers["v1"].set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port]))
    await rig.open(models={"chat": sides(v1=1)})
    report = await watch("v1")
    assert (await rig.post(prompt=["a", "b"], n=3)).status == 200
    load = (await report()).load
    assert (load.arrivals, load.prompts, load.answers) == (6, 6, 6)
    assert [(await rig.post("/tokenize")).status, (await rig.post(n=0)).status] == [200, 400]
    found = await report()
    assert (found.load.arrivals, found.in_flight) == (0, 1)
    assert (await report()).in_flight == 0


async def test_a_tenants_request_wakes_a_service_and_waits_for_it(rig, watch):
    engine = await rig.open_one(tenants=tenants(a={"tokens_per_minute": 1000}, b={}))
    put_to_sleep(rig, "v1")
    report = await watch("v1")
    listed = await rig.http.get(rig.url("/v1/models"), headers=key("a"))
    assert [model["id"] for model in (await listed.json())["data"]] == ["chat"]
    assert (await rig.ask("nobody")).status == 401
    assert (await rig.ask("a", max_tokens=2000)).status == 429
    found = await report()
    assert (found.load.arrivals, found.in_flight) == (0, 0)

    asking = asyncio.create_task(rig.stream(CHAT, headers=key("a"), max_tokens=5))
    await rig.routers["v1"].until_metric(1, "queue_depth")
    assert (await report()).load.arrivals == 1
    rig.set_ready("v1", False)
    rig.routers["v1"].set_pods(pod("decode-0", [engine.port], pairing=None))
    assert text_in(await asking) == text_of(5)
    assert await rig.tokens(tenant="a") == (3, 0, 5)


async def test_past_a_sleeping_routers_limit_a_tenant_learns_when_to_return(rig):
    await rig.service("v1", max_requests=1)
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(a={}, b={}))
    put_to_sleep(rig, "v1")
    waiting = asyncio.create_task(rig.ask("a"))
    await rig.routers["v1"].until_metric(1, "queue_depth")
    refused = await rig.ask("b")
    assert (refused.status, refused.headers["Retry-After"]) == (503, "900")
    assert await rig.tokens() == (0, 0, 0)
    waiting.cancel()


async def test_a_ready_side_answers_the_request_that_wakes_a_sleeping_one(rig, watch):
    ready, _ = [await rig.service(name) for name in ("v1", "v2")]
    await rig.open(models={"chat": sides(v1=1, v2=10**6)}, tenants=tenants(a={}))
    put_to_sleep(rig, "v2")
    report = await watch("v2")
    assert (await asyncio.wait_for(rig.ask("a"), 10)).status == 200
    assert len(ready.bodies) == (await report()).load.arrivals == 1
    assert await rig.metric("service_requests_total", ais_service="ns/v2") == 0
