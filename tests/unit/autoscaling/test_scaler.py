"""The controller's scaler, reading a real router in front of scripted engines."""

import asyncio

import pytest
import pytest_asyncio

from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.controller import scaler
from ascend_operator.controller.gateways.offers import offer_of
from ascend_operator.plan import ports
from ascend_operator.plan.gateway import resolve
from ascend_runtime import contract
from ascend_runtime.gateway import services
from tests.support import router_rig
from tests.support.router_pods import pod
from tests.support.router_rig import CHAT, Gate, until
from tests.unit.controller.rig import KEY, SPEC, Rig

pytestmark = pytest.mark.asyncio

ROUTER_POD = "/api/v1/namespaces/default/pods/chat-router-1"
AUTHORISED = {"Authorization": "Bearer sesame"}


class Service:
    """Joins the two rigs: the router sees the instances that the controller has made ready."""

    def __init__(self, router, engine, **spec):
        self.router, self.engine, self.controller = router, engine, Rig(SPEC | spec)
        labels = {contract.SERVICE_LABEL: "chat", contract.ROLE_LABEL: "router"}
        metadata = {"name": "chat-router-1", "namespace": "default", "labels": labels}
        owner = {"kind": "ReplicaSet", "uid": "set", "controller": True}
        self.controller.store(
            ROUTER_POD,
            {
                "kind": "Pod",
                "metadata": metadata | {"ownerReferences": [owner]},
                "spec": {"containers": []},
                "status": {
                    "podIP": "127.0.0.1",
                    "conditions": [{"type": "Ready", "status": "True"}],
                },
            },
        )

    async def reaches(self, count):
        async def look():
            await self.controller.settle()
            return self.controller.status.decode == f"{count}/{count}"

        await until(look)
        await self.controller.settle()
        engines = [pod(f"decode-{n}", [self.engine.port], pairing=None) for n in range(count)]
        self.router.set_pods(self.controller.objects[ROUTER_POD], *engines)

    def events(self, reason):
        return [message for kind, message in self.controller.events if kind == reason]

    async def stop(self):
        self.controller.cache.services.pop(KEY)
        await self.controller.reconcile()


@pytest_asyncio.fixture
async def start(monkeypatch):
    async with router_rig.Rig() as router:

        async def started(limits=None, **spec):
            await router.start(api_key="sesame", **limits or {})
            monkeypatch.setattr(ports, "ROUTER_ADMIN", router.admin_port)
            monkeypatch.setattr(scaler, "REPORT_SECONDS", 0.02)
            made = Service(router, await router.engine(), **spec)
            router.push_async_callback(made.stop)
            await made.reaches(1)
            return made

        yield started


SLEEPY = {"decode": {"autoscale": {"min": 0, "max": 2}}, "scaling": {"idleSeconds": 1}}


async def test_only_a_real_request_wakes_a_sleeping_service_and_it_waits(start):
    service = await start(**SLEEPY)
    router, controller = service.router, service.controller
    await service.reaches(0)
    reasons = {c.type: c.reason for c in controller.status.conditions}
    assert (reasons["Ready"], reasons["Progressing"]) == ("Asleep", "Complete")
    assert service.events("Scaled") == ["decode from 1 to 0: no request for 1 seconds"]
    assert not service.events("NotReady")

    writes = len(controller.writes)
    listed = await router.http.get(router.url("/v1/models"), headers=AUTHORISED)
    assert [model["id"] for model in (await listed.json())["data"]] == ["chat"]
    assert (await router.http.get(router.url("/health"))).status == 200
    assert (await router.post(CHAT)).status == 401
    assert (await (await router.admin("/load")).json())["totals"]["arrivals"] == 0
    await controller.settle()
    assert len(controller.writes) == writes

    asked = asyncio.create_task(router.post(CHAT, AUTHORISED))
    await service.reaches(1)
    assert (await asked).status == 200
    assert service.events("Scaled")[1] == "decode from 0 to 1: a request has come"


async def test_a_gateway_gives_a_sleeping_side_its_share_until_it_is_starting(start):
    service = await start(**SLEEPY)
    cache = service.controller.cache

    def share():
        cache.services[KEY]["metadata"]["creationTimestamp"] = "2020"
        offers = {KEY: offer_of(cache, KEY, None)}
        config, _ = resolve(("default", "llm"), GatewaySpec(), offers)
        told = {"chat": config.services["default/chat"], "canary": services.ServiceConfig("", 0)}
        chat, canary = (services.Service(name, each, b"") for name, each in told.items())
        sides = services.Side(chat, "m", 9), services.Side(canary, "m", 1)
        return sum(services.choose(sides, b"%d" % n).service is chat for n in range(1000))

    awake = share()
    await service.reaches(0)
    assert share() == awake > 800
    conditions = cache.services[KEY]["status"]["conditions"]
    next(found for found in conditions if found["type"] == "Ready")["reason"] = "Starting"
    assert share() == 0


async def test_a_request_that_cannot_wait_learns_when_to_return_and_the_waking_goes_on(start):
    service = await start({"queue_seconds": 0.01}, **SLEEPY)
    await service.reaches(0)
    annotations = service.controller.objects[ROUTER_POD]["metadata"]["annotations"]
    annotations[contract.WAKE_ANNOTATION] = '{"startSeconds": 900, "models": ["chat"]}'
    service.router.set_pods(service.controller.objects[ROUTER_POD])
    refused = await service.router.post(CHAT, AUTHORISED)
    assert (refused.status, refused.headers["Retry-After"]) == (503, "900")
    await service.reaches(1)


async def test_full_slots_add_an_instance_which_a_restart_and_lost_reports_keep(start, monkeypatch):
    monkeypatch.setattr(scaler.decision, "_LEAST_SECONDS", 0.1)
    service = await start(decode={"autoscale": {"max": 2}, "args": ["--max-num-seqs=1"]})
    router, controller = service.router, service.controller

    async def client():
        while True:
            service.engine.scripts.append({"gate": (gate := Gate()), "after": 1})
            asyncio.get_running_loop().call_later(0.05, gate.opened.set)
            await (await router.post(CHAT, AUTHORISED, stream=True)).read()

    clients = [asyncio.create_task(client()) for _ in range(4)]
    await service.reaches(2)
    for task in clients:
        task.cancel()
    (why,) = service.events("Scaled")
    assert "output tokens a second" in why
    assert "decode step takes" in controller.status.autoscaling.capacity

    await service.stop()
    monkeypatch.setattr(ports, "ROUTER_ADMIN", router.port)
    controller.restart()

    async def is_silent():
        await controller.settle()
        return service.events("NoReports")

    await until(is_silent)
    assert controller.status.decode == "2/2"


async def test_an_outside_scaler_is_undone_and_told_which_field_is_in_force(start):
    service = await start(decode={"autoscale": {"max": 2}})
    ((path, role),) = service.controller.of_kind("AscendInferenceRole").items()
    service.controller.store(path, role | {"spec": {"replicas": 5}})
    await service.reaches(1)
    assert service.controller.objects[path]["spec"]["replicas"] == 1
    assert service.events("ReplicasPinned")[0].startswith("spec.decode.autoscale fixes")
