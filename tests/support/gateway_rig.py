"""A gateway in this process, before routers in this process and their scripted engines."""

import asyncio
import json
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from ascend_runtime.gateway.config import Config, ServiceConfig, SideConfig, TenantConfig
from ascend_runtime.gateway.server import Settings, serve_until
from ascend_runtime.router.front.gateway_keys import TrustedGateways
from tests.support.gateway_process import write_keys
from tests.support.router_pods import free_ports, pod
from tests.support.router_rig import COMPLETIONS, Rig, until


def key(tenant):
    return {"Authorization": f"Bearer key-of-{tenant}"}


def sides(**weights):
    return tuple(SideConfig(f"ns/{name}", f"served-by-{name}", w) for name, w in weights.items())


def tenants(**settings):
    return {name: TenantConfig(name, **given) for name, given in settings.items()}


class GatewayRig(Rig):
    """`post`, `stream` and `admin` reach the gateway."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.config = folder, Config()
        self.public_key = write_keys(folder, {})
        self.routers, self.trusted = {}, {}

    async def service(self, name, capacity=2048, **settings):
        """Start a router with one engine, which is returned."""
        router = self.routers[name] = await self.enter_async_context(Rig())
        trusted = self.trusted[name] = TrustedGateways(f"ns/{name}")
        trusted.update([self.public_key])
        engine = await router.engine()
        await router.start(trusted, **settings)
        router.set_pods(pod("decode-0", [engine.port], pairing=None))
        self.config.services[f"ns/{name}"] = ServiceConfig("127.0.0.1", router.port, True, capacity)
        return engine

    async def open(self, counters=None, **config):
        self.port, self.admin_port = free_ports(2)
        self.stop, following = asyncio.Event(), asyncio.Event()

        async def follow(configure):
            self._configure = configure
            self.configure(**config)
            following.set()
            await asyncio.Event().wait()

        files = self.folder / "private", self.folder
        ports = self.port, self.admin_port
        settings = Settings("ns/llm", *files, counters, "127.0.0.1", *ports, 0, 0)
        self.gateway = asyncio.create_task(serve_until(self.stop, settings, follow))
        self.push_async_callback(asyncio.wait_for, self.gateway, 10)
        self.callback(self.stop.set)
        await following.wait()

    async def open_one(self, capacity=2048, **config):
        """With the model `chat` on one service, whose engine is returned."""
        engine = await self.service("v1", capacity)
        await self.open(models={"chat": sides(v1=1)}, **config)
        return engine

    def configure(self, **changes):
        self.config = replace(self.config, **changes)
        for name in self.config.tenants:
            if not (self.folder / name).exists():
                (self.folder / name).write_text(f"key-of-{name}\n")
        self._configure(self.config)

    def set_ready(self, name, is_ready, is_asleep=False):
        known = self.config.services[f"ns/{name}"]
        changed = replace(known, is_ready=is_ready, is_asleep=is_asleep)
        self.configure(services=self.config.services | {f"ns/{name}": changed})

    async def ask(self, tenant, path=COMPLETIONS, model="chat", **fields):
        return await self.post(path, key(tenant), model=model, **fields)

    async def metric(self, name, **labels):
        families = text_string_to_metric_families(await (await self.admin("/metrics")).text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"ais_gateway_{name}" and labels.items() <= sample.labels.items()
        )

    async def tokens(self, **labels):
        kinds = ("prompt", "cached", "completion")
        return tuple([await self.metric("tokens_total", kind=kind, **labels) for kind in kinds])


async def logged(capfd, count):
    """The gateway's next lines in the access log, which its routers share here."""
    text = ""

    def lines():
        return [json.loads(line) for line in text.split("\n")[:-1] if '"tenant"' in line]

    async def has_all():
        nonlocal text
        text += capfd.readouterr().out
        return len(lines()) >= count

    await until(has_all)
    return lines()
