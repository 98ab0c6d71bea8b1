"""Runs the scaling decision for one service, on its routers' reports.

It only changes its own counts and asks for a reconciliation, which records them before it acts.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Final

import aiohttp
import msgspec

from ascend_operator.api.base import Object
from ascend_operator.api.status import Autoscaling, Controls, Instance, Status
from ascend_operator.autoscaling import decision, explanation, forecast
from ascend_operator.controller.load_reports import LoadReader
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import room
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.plan import ports
from ascend_operator.plan.batches import DEFAULT_SEQUENCES
from ascend_operator.plan.identity import Identity
from ascend_operator.render.revision import Revision
from ascend_runtime.router.fleet.waking import Wake
from ascend_runtime.router.telemetry.load import LONGEST_WAIT_SECONDS

REPORT_SECONDS = 15.0
# Until the service has shown a start.
_ASSUMED_START_SECONDS: Final = 600
# Status gets new figures at most this often, unless a count or the condition changes.
_FIGURES_SECONDS: Final = 300
# A router that has just started or stopped may miss a report or two.
_MISSED_REPORTS: Final = 3

log = logging.getLogger(__name__)


class Scaler:
    def __init__(self, status: Status, on_change: Callable[[], None]) -> None:
        self.status, self._shown_at = status.autoscaling or Autoscaling(), 0.0
        headroom = self.status.headroom or forecast.FIRST_HEADROOM
        self._state = decision.State({}, active_at=time.time(), first_headroom=headroom)
        self._on_change, self._changed = on_change, asyncio.Event()
        self._controls, self._may_shrink = Controls(), True
        self._roles: dict[str, decision.Role] = {}
        self._routers: list[str] = []
        self._models: tuple[str, ...] = ()
        self._sizing: decision.Sizing | None = None
        self._missed, self._silent = 0, ""
        # By instance, the tokens that it holds or owes.
        self.work: Mapping[str, int] = {}
        self._task: asyncio.Task[None] | None = None

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def replicas(
        self, controls: Controls, otherwise: Mapping[str, int], *, at_least: Mapping[str, int]
    ) -> Mapping[str, int]:
        """The count of each autoscaled role. One that is new to the scaler begins as it is."""
        known = {**otherwise, **self._state.replicas}
        raised = {role: count for role, count in at_least.items() if count > known[role]}
        known |= raised
        counts = {
            role: min(max(known[role], bounds.min), bounds.max)
            for role, bounds in (controls.autoscale or {}).items()
            if role in known
        }
        # Without a record of its needs, a role keeps its count for one start time.
        needed_at = {r: needs for r, needs in self._state.needed_at.items() if r not in raised}
        self._state = replace(self._state, replicas=counts, needed_at=needed_at)
        # A report may come before the rest of this reconciliation.
        self._roles = {
            name: replace(role, bounds=(controls.autoscale or {}).get(name))
            for name, role in self._roles.items()
        }
        return counts

    def observe(
        self,
        service: ServiceSnapshot,
        revision: Revision,
        controls: Controls,
        instances: list[Instance],
        *,
        is_rolling: bool,
    ) -> None:
        """Take in the instances that a reconciliation is about to record."""
        identity = revision.identity()
        model = identity.roles["decode"]["model"]
        self._models = (model["servedName"], *model.get("adapters", ()))
        self._note_starts(service, instances)
        before = self._roles, self._routers, self._controls, self._may_shrink
        self._controls, self._may_shrink = controls, not is_rolling
        if any(role.is_starting for role in self._roles.values()):
            self._state = replace(self._state, active_at=time.time())
        self._roles = {name: self._role(name, identity, instances) for name in identity.roles}
        self._routers = sorted(
            f"{pod.address}:{ports.ROUTER_ADMIN}"
            for pod in service.deployment_pods
            if pod.role == "router" and pod.ready and pod.address and pod.deadline is None
        )
        if before != (self._roles, self._routers, self._controls, self._may_shrink):
            self._changed.set()
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    def _role(self, name: str, identity: Identity, instances: list[Instance]) -> decision.Role:
        engine = identity.roles[name][name]
        own = [record for record in instances if record.role == name and record.phase != "Draining"]
        return decision.Role(
            bounds=(self._controls.autoscale or {}).get(name),
            ranks_per_instance=engine.get("parallelism", {}).get("data", 1),
            slots=int(engine["args"].get("--max-num-seqs") or DEFAULT_SEQUENCES),
            start_seconds=(self.status.start_seconds or {}).get(name, _ASSUMED_START_SECONDS),
            is_starting=bool(own) and not any(record.phase == "Ready" for record in own),
            lacks_devices=any(map(room.lacks_room, own)),
        )

    def _note_starts(self, service: ServiceSnapshot, instances: list[Instance]) -> None:
        """A start counts from when its pods got their nodes, not from when they began to wait."""
        starting = {(r.name, r.epoch): r for r in service.status.instances if r.phase == "Starting"}
        for record in instances:
            if record.phase == "Ready" and (key := (record.name, record.epoch)) in starting:
                placed = (p.placed_at for p in service.engine_pods if (p.instance, p.epoch) == key)
                seconds = max(1, round(time.time() - max(starting[key].since, *placed, 0)))
                known = (self.status.start_seconds or {}) | {record.role: seconds}
                self.status = self.status.model_copy(update={"start_seconds": known})

    @property
    def wake(self) -> str:
        """The routers' annotation, which is empty unless a request can wake the service."""
        may_sleep = any(role.bounds and not role.bounds.min for role in self._roles.values())
        if self._controls.suspend or not may_sleep:
            return ""
        seconds = round(max(role.start_seconds for role in self._roles.values()))
        return msgspec.json.encode(Wake(seconds, self._models)).decode()

    @property
    def is_asleep(self) -> bool:
        return 0 in self._state.replicas.values()

    def verdict(self) -> Verdict:
        """The Autoscaled condition."""
        roles = " and ".join(self._state.replicas)
        if self._missed >= _MISSED_REPORTS:
            message = f"No counts change, since the operator gets no report from {self._silent}"
            return Verdict("False", "NoReports", message)
        if lacking := [n for n in self._state.replicas if self._roles[n].lacks_devices]:
            message = f"A {lacking[0]} instance finds no free devices, so the role grows no further"
            return Verdict("False", "NoDevices", message)
        if self._sizing and (targets := self._sizing.unreachable):
            message = f"No number of instances meets spec.scaling.targets.{targets[0]}"
            return Verdict("False", "TargetUnreachable", f"{message}, so it is left aside")
        return Verdict("True", "Sizing", f"autoscale sets the count of {roles}")

    async def _run(self) -> None:
        async with aiohttp.ClientSession() as http:
            reader = LoadReader(http)
            while True:
                try:
                    await self._follow(reader)
                except Exception:
                    log.exception("The scaler failed, and goes on")
                    await asyncio.sleep(REPORT_SECONDS)

    async def _follow(self, reader: LoadReader) -> None:
        self._changed.clear()
        if self._controls.suspend or not self._routers:
            await self._changed.wait()
            return
        report, silent = await reader.read(self._routers)
        self.work = reader.work
        self._take(report, silent)
        if silent or report.in_flight or report.load.arrivals:
            await asyncio.sleep(REPORT_SECONDS)
        else:
            await self._rest(reader)

    def _take(self, report: decision.Report, silent: list[str]) -> None:
        state, now = self._state, time.time()
        if not state.replicas.keys() <= self._roles.keys():
            return
        before = state.replicas, self.verdict()
        self._missed, self._silent = self._missed + 1 if silent else 0, ", ".join(silent)
        if silent:
            self._state = decision.without_full_report(state, report, now)
        else:
            self._state, self._sizing = decision.decide(
                state, report, self._roles, self._controls.scaling, now, may_shrink=self._may_shrink
            )
        has_requests = report.load.arrivals or report.in_flight
        is_due = has_requests and self._sizing and now >= self._shown_at + _FIGURES_SECONDS
        if is_due or before != (self._state.replicas, self.verdict()):
            self._show(now, woke=0 in state.replicas.values() and not self.is_asleep)
            self._on_change()

    def _show(self, now: float, *, woke: bool) -> None:
        state, sizing, idle_seconds = self._state, self._sizing, self._controls.scaling.idle_after
        figures: Object = {"headroom": round(state.headroom, 2), "load": None, "next_step": None}
        if sizing and (capacity := explanation.capacity(sizing, state, self._roles)):
            figures["capacity"] = capacity
        if woke:
            figures["load"] = "a request has come"
        elif now >= state.active_at + idle_seconds:
            figures["load"] = f"no request for {idle_seconds} seconds"
        elif sizing:
            figures["load"] = explanation.load(sizing)
            figures["next_step"] = explanation.next_step(sizing, state, self._roles)
        self.status, self._shown_at = self.status.model_copy(update=figures), now

    async def _rest(self, reader: LoadReader) -> None:
        """Wait for a request, a change, or the next moment at which a count could fall."""
        state = self._state
        bounds = self._controls.autoscale or {}
        is_least = all(count == bounds[role].min for role, count in state.replicas.items())
        until_idle = state.active_at + self._controls.scaling.idle_after - time.time()
        seconds = min(until_idle, 4 * REPORT_SECONDS) if until_idle > 0 else 4 * REPORT_SECONDS

        async def watch(router: str) -> None:
            while await reader.stays_quiet(router, LONGEST_WAIT_SECONDS):
                pass
            # A router that fails at once must not be asked without a pause.
            await asyncio.sleep(0.1)

        waits = [*map(watch, self._routers), self._changed.wait()]
        tasks = list(map(asyncio.ensure_future, waits))
        try:
            timeout = None if is_least else seconds
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
