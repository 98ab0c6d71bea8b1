"""Which instances to add and which to drain, to reach the wanted count of the wanted template.

For each role, with R replicas and the `Pace` that `trial` sets:
- it never has more than R + surge instances, counting those still draining;
- a change never leaves it fewer than R - unavailable that serve. A new instance counts only
  once it has a ready partner;
- it has no more new instances, and no fewer old ones, than the pace allows. Old ones that are
  missing come from the revision that last served;
- where replicas allow, some ready prefill can always pair with some ready decode.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol

from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.spec import Rollout
from ascend_operator.api.status import Instance, Trial
from ascend_operator.lifecycle.scaling import staying

ROLES: Final = tuple(INSTANCE_ROLES)
_OTHER: Final = {"prefill": "decode", "decode": "prefill"}


class InstanceTemplate(Protocol):
    """What decisions need of the template that an instance's pods are made from."""

    @property
    def hash(self) -> str: ...

    @property
    def pairing(self) -> str | None: ...

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class DeletedTemplate:
    """What its pods tell of a template whose revision is gone. No more can be made from it."""

    hash: str
    pairing: str | None
    size: int


TemplateOf = Callable[[Instance], InstanceTemplate]


@dataclass(frozen=True)
class Served:
    """The last revision that was rolled out and served."""

    revision: str
    hashes: dict[str, str]
    pairing: str | None
    # How many prefill instances it needs, if the goal has no such role.
    prefill_replicas: int = 1


@dataclass(frozen=True)
class Goal:
    """What a service should run."""

    revision: str
    # Both lack a role that the service does not have.
    hashes: dict[str, str]
    replicas: dict[str, int]
    pairing: str | None
    rollout: Rollout
    # The hashes of templates that must not start, as their claim lacks their weights.
    uncached: frozenset[str] = frozenset()
    served: Served | None = None
    trial: Trial = field(default_factory=Trial)
    # By instance, the tokens that it holds or owes, where that is known.
    work: Mapping[str, int] = field(default_factory=dict)
    # Another party's waiting pod, which would take the devices that an old instance freed.
    rival: str | None = None

    def is_met_by(self, record: Instance, template_of: TemplateOf) -> bool:
        """Whether the instance runs the wanted template, whichever revision it came from."""
        return template_of(record).hash == self.hashes.get(record.role)


class Pace(NamedTuple):
    """How far one role may go toward the goal at present."""

    replicas: int
    surge: int
    unavailable: int
    most_new: int
    fewest_old: int
    # It replaces nothing, and follows only its replicas.
    is_held: bool


Paces = Mapping[str, Pace]


class _Capacity:
    """Counts instances by role and pairing, to tell what draining one more would cost."""

    def __init__(self, records: Iterable[Instance], template_of: TemplateOf) -> None:
        self._template_of = template_of
        self._counts: Counter[tuple[str, str | None]] = Counter(
            (record.role, template_of(record).pairing) for record in records
        )

    def remove(self, record: Instance) -> None:
        self._counts[record.role, self._template_of(record).pairing] -= 1

    def has_partner(self, role: str, pairing: str | None) -> bool:
        return pairing is None or self._counts[_OTHER[role], pairing] > 0

    def serving(self, role: str) -> int:
        """The role's instances that have a partner."""
        return sum(
            count
            for (found, pairing), count in self._counts.items()
            if found == role and self.has_partner(role, pairing)
        )

    def can_spare(self, record: Instance, goal: Goal, paces: Paces, *, keep_serving: bool) -> bool:
        """Whether the limits hold without this instance."""
        role, other, pairing = record.role, _OTHER[record.role], self._template_of(record).pairing
        fewest = dict.fromkeys(ROLES, -1) | {
            name: replicas - paces[name].unavailable for name, replicas in goal.replicas.items()
        }
        # An instance is as good as this one if it pairs alike, even while neither has a partner.
        as_good = sum(
            count
            for (found, theirs), count in self._counts.items()
            if found == role
            and (
                theirs == pairing or self.has_partner(role, theirs) or not goal.replicas.get(other)
            )
        )
        if as_good <= fewest[role]:
            return False
        if not keep_serving or self._counts[role, pairing] > 1:
            return True
        if not self.has_partner(role, pairing):
            # Its partners may be about to return.
            return as_good > 1
        # It is the last of its pairing, so its partners stop serving with it.
        stranded = self._counts[other, pairing]
        decodes_lost = 1 if role == "decode" else stranded
        partners_spared = not stranded or self.serving(other) - stranded >= fewest[other]
        return self.serving("decode") > decodes_lost and partners_spared


def serves(records: list[Instance], template_of: TemplateOf) -> bool:
    """Whether some ready decode instance can take a request, with the prefill that it needs."""
    return _Capacity((r for r in records if r.phase == "Ready"), template_of).serving("decode") > 0


def _least_useful_first(
    records: Iterable[Instance], ready: _Capacity, goal: Goal, template_of: TemplateOf
) -> list[Instance]:
    def use(record: Instance) -> tuple[int, ...]:
        template, is_ready = template_of(record), record.phase == "Ready"
        serves = is_ready and ready.has_partner(record.role, template.pairing)
        has_served = template.hash in _served_hashes(goal)
        return serves, is_ready, has_served, goal.work.get(record.name, 0), -record.index

    return sorted(records, key=use)


def _served_hashes(goal: Goal) -> set[str]:
    return set(goal.served.hashes.values()) if goal.served else set()


def _without(records: list[Instance], gone: Iterable[Instance]) -> list[Instance]:
    names = {record.name for record in gone}
    return [record for record in records if record.name not in names]


def _old_that_work(records: list[Instance], goal: Goal, template_of: TemplateOf) -> list[Instance]:
    """The instances of earlier templates that have served."""
    old = [record for record in records if not goal.is_met_by(record, template_of)]
    have_served = {template_of(r).hash for r in old if r.has_served or r.phase == "Ready"}
    have_served |= _served_hashes(goal)
    return [record for record in old if template_of(record).hash in have_served]


def _surplus(
    records: list[Instance], goal: Goal, paces: Paces, template_of: TemplateOf
) -> list[Instance]:
    if not any(goal.replicas.values()):
        return records
    ready = _Capacity((r for r in records if r.phase == "Ready"), template_of)
    found = []
    for role, replicas in goal.replicas.items():
        pace = paces[role]
        own = _least_useful_first(staying(records, role), ready, goal, template_of)
        new = [record for record in own if goal.is_met_by(record, template_of)]
        gone = new[: max(0, len(new) - pace.most_new)] if replicas else own
        if pace.is_held and (left := _without(own, gone)):
            # An instance that started beside the others stays while the rollout is held.
            of_one_template = max(Counter(template_of(record).hash for record in left).values())
            allowed = replicas + min(pace.surge, len(left) - of_one_template)
            gone += left[: max(0, len(left) - allowed)]
        found += gone
    return found


def _known_to_work(current: list[Instance], goal: Goal, ready: _Capacity, role: str) -> bool:
    """Whether every instance of the wanted template is ready, and can serve."""
    own = [record for record in current if record.role == role]
    needs_none = not goal.replicas.get(_OTHER[role])
    can_serve = needs_none or ready.has_partner(role, goal.pairing)
    return bool(own) and can_serve and all(record.phase == "Ready" for record in own)


def _to_replace(
    records: list[Instance], goal: Goal, paces: Paces, template_of: TemplateOf
) -> list[Instance]:
    old = [record for record in records if not goal.is_met_by(record, template_of)]
    if not old:
        return []
    current = _without(records, old)
    ready = _Capacity((r for r in records if r.phase == "Ready"), template_of)
    works = {role: _known_to_work(current, goal, ready, role) for role in ROLES}
    kept = _least_useful_first(_old_that_work(old, goal, template_of), ready, goal, template_of)
    present = _Capacity(current + kept, template_of)

    def is_stranded(record: Instance) -> bool:
        """An old instance whose last partner is gone serves nothing, whatever its pods say."""
        pairing = template_of(record).pairing
        return pairing != goal.pairing and not present.has_partner(record.role, pairing)

    # Only the revision that served can be given new partners.
    kept = [r for r in kept if not is_stranded(r) or template_of(r).hash in _served_hashes(goal)]
    spare: Counter[str] = Counter(record.role for record in kept)
    spare.subtract({role: pace.fewest_old for role, pace in paces.items()})
    useless = []
    for record in kept:
        comes_back = record.phase != "Failed" and not works[record.role]
        is_useful = (record.phase == "Ready" or comes_back) and not is_stranded(record)
        if not is_useful and spare[record.role] > 0:
            spare[record.role] -= 1
            useless.append(record)
    kept = _without(kept, useless)
    chosen = _without(old, kept)

    ready_now = [record for record in current + kept if record.phase == "Ready"]
    ready = _Capacity(ready_now, template_of)
    once_repaired = _Capacity(ready_now + _without(kept, ready_now), template_of)
    changing = {record.role for record in kept} & goal.replicas.keys()
    keep_serving = all(goal.replicas[role] + paces[role].surge > 1 for role in changing)
    for role in ROLES:
        # A role that the edit removes has no successor to wait for but the new decode.
        if role not in goal.replicas and not works["decode"]:
            continue
        for record in (record for record in kept if record.role == role):
            views = [once_repaired, ready] if record.phase == "Ready" else [once_repaired]
            if spare[role] > 0 and all(
                view.can_spare(record, goal, paces, keep_serving=keep_serving) for view in views
            ):
                spare[role] -= 1
                chosen.append(record)
                for view in views:
                    view.remove(record)
    return chosen


def to_drain(
    records: list[Instance], goal: Goal, paces: Paces, template_of: TemplateOf
) -> list[Instance]:
    """The instances to stop for good: those too many, and the old ones that can be spared."""
    alive = [record for record in records if record.phase != "Draining"]
    surplus = _surplus(alive, goal, paces, template_of)
    if paces["decode"].is_held:
        return surplus
    return surplus + _to_replace(_without(alive, surplus), goal, paces, template_of)


def to_add(
    records: list[Instance], goal: Goal, paces: Paces, template_of: TemplateOf
) -> list[tuple[str, int, str]]:
    """The role, index and revision of each further instance. Those known to work come first."""
    added = []
    for role, pace in paces.items():
        taken = {record.index for record in records if record.role == role}
        alive, revisions = staying(records, role), []
        if goal.served and goal.served.hashes.get(role) not in goal.uncached:
            missing = pace.fewest_old - len(_old_that_work(alive, goal, template_of))
            revisions += [goal.served.revision] * missing
        if role in goal.hashes and goal.hashes[role] not in goal.uncached:
            missing = pace.most_new - sum(goal.is_met_by(r, template_of) for r in alive)
            if pace.is_held:
                missing = min(missing, pace.replicas - len(alive) - len(revisions))
            revisions += [goal.revision] * missing
        room = max(0, pace.replicas + pace.surge - len(taken))
        free = (index for index in itertools.count() if index not in taken)
        added += [(role, next(free), revision) for revision in revisions[:room]]
    return added
