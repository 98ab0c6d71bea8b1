"""Cluster IPs and cluster DNS, from Services and their EndpointSlices."""

import asyncio
import functools
import random
from typing import Any, NoReturn

import dnslib

from ascend_runtime.kube import Kube, Object, key_of
from ascend_sandbox.cluster import layout, relay

_ZONE = ".svc.cluster.local."


class Services(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self._services: dict[tuple[str, str], Object] = {}
        self._slices: dict[str, Object] = {}
        self._changed = asyncio.Event()

    async def start(self, kube: Kube, tasks: asyncio.TaskGroup) -> None:
        def on_services(services: dict[str, Object]) -> None:
            self._services = {key_of(service): service for service in services.values()}
            self._changed.set()

        def on_slices(slices: dict[str, Object]) -> None:
            self._slices = slices

        tasks.create_task(kube.follow("/api/v1/services", on_services))
        tasks.create_task(kube.follow("/apis/discovery.k8s.io/v1/endpointslices", on_slices))
        tasks.create_task(self._listen_on_cluster_ips())
        loop = asyncio.get_running_loop()
        self._dns, _ = await loop.create_datagram_endpoint(lambda: self, (layout.GATEWAY, 53))

    def _ready_endpoints(self, service: tuple[str, str]) -> list[tuple[Object, Object]]:
        return [
            (group, endpoint)
            for group in self._slices.values()
            if service
            == (key_of(group)[0], group["metadata"]["labels"].get("kubernetes.io/service-name"))
            for endpoint in group.get("endpoints") or ()
            if endpoint.get("conditions", {}).get("ready", True)
        ]

    async def _dial(self, service: tuple[str, str], port_name: str, _reader: Any) -> relay.Streams:
        targets = [
            (endpoint["addresses"][0], port["port"])
            for group, endpoint in self._ready_endpoints(service)
            for port in group["ports"]
            if port.get("name", "") == port_name
        ]
        if not targets:
            raise ConnectionRefusedError(f"{service} has no ready endpoint")
        return await asyncio.open_connection(*random.choice(targets))

    async def _listen_on_cluster_ips(self) -> NoReturn:
        listeners: dict[tuple[Any, ...], asyncio.Server] = {}
        while True:
            await self._changed.wait()
            self._changed.clear()
            wanted = {
                (service["spec"]["clusterIP"], port["port"], key, port.get("name", ""))
                for key, service in self._services.items()
                if service["spec"].get("clusterIP", "None") != "None"
                for port in service["spec"]["ports"]
                if port["protocol"] == "TCP"
            }
            for gone in listeners.keys() - wanted:
                listeners.pop(gone).close()
            for new in wanted - listeners.keys():
                address, port, key, port_name = new
                handler = relay.relaying_to(functools.partial(self._dial, key, port_name))
                listeners[new] = await asyncio.start_server(handler, address, port)

    def _resolve(self, name: str) -> list[str]:
        """`service.namespace`, or `pod.service.namespace` on a headless Service."""
        labels = name.removesuffix(_ZONE).split(".")
        if not name.endswith(_ZONE) or len(labels) not in (2, 3):
            return []
        key = labels[-1], labels[-2]
        cluster_ip = self._services.get(key, {}).get("spec", {}).get("clusterIP", "None")
        if cluster_ip != "None":
            return [cluster_ip] if len(labels) == 2 else []
        return [
            endpoint["addresses"][0]
            for _, endpoint in self._ready_endpoints(key)
            if len(labels) == 2 or endpoint.get("hostname") == labels[0]
        ]

    def datagram_received(self, data: bytes, addr: Any) -> None:
        try:
            query = dnslib.DNSRecord.parse(data)
        except dnslib.DNSError:
            return
        reply = query.reply()
        addresses = self._resolve(str(query.q.qname).lower())
        if not addresses:
            reply.header.rcode = dnslib.RCODE.NXDOMAIN
        elif query.q.qtype == dnslib.QTYPE.A:
            for address in addresses:
                reply.add_answer(dnslib.RR(query.q.qname, rdata=dnslib.A(address)))
        self._dns.sendto(reply.pack(), addr)
