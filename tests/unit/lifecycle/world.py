"""A model of a cluster, in which the pure decisions are carried out second by second."""

from collections import Counter
from types import SimpleNamespace

from ascend_operator.api.spec import Repair, Rollout
from ascend_operator.api.status import Trial
from ascend_operator.lifecycle import conditions, repair, rollout
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.step import next_step

STARTUP_SECONDS = 7200
FULL = {
    "unschedulable": True,
    "trouble": "Unschedulable: 0/2 nodes are available: 2 Insufficient huawei.com/Ascend910.",
    "trouble_reason": "Unschedulable",
}


class World:
    """A revision is named by its prefill hash, decode hash and pairing, as in "p1 d1 k1".

    A pairing of "-" means that there is no prefill role. `room` is how many instances the
    cluster has devices for. Templates in `broken` cannot be pulled, and those in `crashing` end.
    """

    def __init__(self, prefill=2, decode=2, repair=None, decode_size=2, room=1000, **options):
        self.revision, self.replicas = "p1 d1 k1", {"prefill": prefill, "decode": decode}
        if prefill is None:
            self.revision, self.replicas = "p1 d1 -", {"decode": decode}
        self.sizes = {"prefill": 1, "decode": decode_size}
        self.rollout, self.repair = Rollout(**options), repair or Repair()
        self.records, self.pods, self.epoch, self.now = [], {}, 0, 1000
        self.faults, self.broken, self.deleted, self.graces = {}, set(), set(), []
        self.room, self.crashing, self.served, self.trial = room, set(), None, Trial()
        self.settle(3)

    def template(self, role, revision):
        prefill, decode, pairing = revision.split()
        own = prefill if role == "prefill" else decode
        kind = rollout.DeletedTemplate if revision in self.deleted else SimpleNamespace
        return kind(hash=own + pairing, pairing=pairing.strip("-") or None, size=self.sizes[role])

    def template_of(self, record):
        return self.template(record.role, record.revision)

    @property
    def goal(self):
        hashes = {role: self.template(role, self.revision).hash for role in self.replicas}
        pairing = self.template("decode", self.revision).pairing
        served = None
        if self.served and self.served not in self.deleted:
            paired = self.template("decode", self.served).pairing
            roles = rollout.ROLES if paired else ["decode"]
            known = {role: self.template(role, self.served).hash for role in roles}
            served = rollout.Served(self.served, known, paired)
        known = {"served": served, "trial": self.trial}
        return rollout.Goal(self.revision, hashes, self.replicas, pairing, self.rollout, **known)

    def reconcile(self):
        context = repair.RepairContext(self.now, self.repair, self.faults, "service")
        pods = list(self.pods.values())
        step = next_step(self.records, self.epoch, pods, self.goal, self.template_of, {}, context)
        self.records, self.epoch = step.instances, step.last_epoch
        self.served, self.trial = step.served_revision, step.trial
        for pod, grace in step.to_delete:
            self.change(pod.name, deadline=self.now + (grace or 300))
            self.graces.append(grace)
        for record in step.to_start:
            assert record.revision not in self.deleted
            for member in range(self.sizes[record.role]):
                name = f"{record.name}-{record.epoch}-{member}"
                pod = Pod(name, name, record.role, record.name, record.epoch, "", (name,), **FULL)
                template = self.template_of(record).hash
                self.pods.setdefault(
                    name, pod._replace(template=template, startup_seconds=STARTUP_SECONDS)
                )
        self.schedule()
        return step

    def schedule(self):
        placed = {pod.epoch for pod in self.pods.values() if pod.node}
        for name, pod in self.pods.items():
            has_room = pod.epoch in placed or len(placed) < self.room
            if pod.trouble == FULL["trouble"] and pod.deadline is None and has_room:
                placed.add(pod.epoch)
                trouble = "ErrImagePull" if pod.template in self.broken else None
                self.change(name, node="node", unschedulable=False, trouble=trouble)
                self.change(name, trouble_reason="ImagePullFailed" if trouble else "PodBlocked")

    def change(self, name, **fields):
        self.pods[name] = self.pods[name]._replace(**fields)

    def tick(self, happens=lambda: True):
        self.now += 1
        for name, pod in list(self.pods.items()):
            if happens():
                if pod.deadline is not None:
                    del self.pods[name]
                elif not pod.trouble and pod.template in self.crashing:
                    self.change(name, ready=False, ending="crashed")
                elif not pod.trouble and not pod.ending:
                    self.change(name, ready=True)
        return self.reconcile()

    def settle(self, seconds=30):
        for _ in range(seconds):
            self.tick()

    def ready(self, role):
        return conditions.count(self.records, role, "Ready")

    def serving(self, role):
        """The role's ready instances that have a ready partner, or need none."""
        ready = [(r.role, self.template_of(r).pairing) for r in self.records if r.phase == "Ready"]
        partners = {None, *(pairing for found, pairing in ready if found != role)}
        return sum(found == role and pairing in partners for found, pairing in ready)

    def revisions(self, phase=None):
        """How many instances each revision has."""
        return Counter(r.revision for r in self.records if phase in (None, r.phase))

    def record(self, name):
        return next(record for record in self.records if record.name == name)

    def pod_of(self, instance):
        return next(pod.name for pod in self.pods.values() if pod.instance == instance)

    def progress(self):
        return conditions.progressing(self.records, self.goal, self.template_of).reason

    def readiness(self):
        routing = conditions.Routing([Pod("router", "router", "router", ready=True)])
        return conditions.ready(self.records, self.goal, self.template_of, routing, suspended=False)
