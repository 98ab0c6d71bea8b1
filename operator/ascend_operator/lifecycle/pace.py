"""How far a rollout may go, given what is known of the new revision.

Until a role's new template has served, it gets a few places and the revision that last served
keeps the others. Those places are beside the old instances wherever the role may surge.
"""

from ascend_operator.api.status import Instance
from ascend_operator.lifecycle.rollout import Goal, Pace, TemplateOf, serves
from ascend_operator.lifecycle.room import lacks_room
from ascend_operator.lifecycle.scaling import staying


def untried_roles(records: list[Instance], goal: Goal, template_of: TemplateOf) -> set[str]:
    """The roles whose wanted template is not known to work."""
    served = goal.served.hashes if goal.served else {}
    untried = {role for role, wanted in goal.hashes.items() if served.get(role) != wanted} - {
        record.role
        for record in records
        if record.has_served and record.phase != "Draining" and goal.is_met_by(record, template_of)
    }
    if goal.served and goal.served.pairing == goal.pairing:
        return untried
    # With a new pairing, neither role serves without the other.
    running = {role for role, replicas in goal.replicas.items() if replicas}
    return set(goal.hashes) if untried & running or not running else set()


def can_go_back(goal: Goal, role: str) -> bool:
    """Whether the revision that served differs from the goal in this role."""
    return goal.served is not None and goal.served.hashes.get(role) != goal.hashes[role]


def is_new(record: Instance, goal: Goal, template_of: TemplateOf) -> bool:
    """Whether an instance runs a wanted template that the revision that served does not have."""
    return goal.is_met_by(record, template_of) and can_go_back(goal, record.role)


def canary_size(goal: Goal, role: str) -> int | None:
    """How many new instances the role stops at. Nothing holds up a return to what served."""
    canary = goal.rollout.canary
    return canary.instances if canary and can_go_back(goal, role) else None


def _is_lone(goal: Goal, role: str) -> bool:
    """Whether the first new instances would take all of the role's places."""
    return goal.replicas[role] <= (canary_size(goal, role) or 1)


def may_go_in_place(goal: Goal, role: str) -> bool:
    """Whether an old instance may stop first, should a new one find no room beside it."""
    must_keep_serving = goal.rollout.max_surge or canary_size(goal, role)
    is_allowed = goal.rollout.max_unavailable > 0 and not (goal.trial.failures or goal.rival)
    return is_allowed and not (_is_lone(goal, role) and must_keep_serving)


def _surge(records: list[Instance], goal: Goal, role: str, template_of: TemplateOf) -> int:
    asked = goal.rollout.max_surge
    if role in goal.trial.in_place and goal.rollout.max_unavailable:
        return 0
    if goal.rollout.paused or goal.rollout.canary:
        # A held rollout frees no devices, so what it keeps beside must not keep the service down.
        is_short = any(lacks_room(r) and not is_new(r, goal, template_of) for r in records)
        if is_short and not serves(records, template_of):
            return 0
    # Services that 0.1.0 stored all have a maxSurge of 0, which was the default then.
    if asked is None or (asked == 0 and _is_lone(goal, role)):
        has_old = any(r.role == role and not goal.is_met_by(r, template_of) for r in records)
        return 1 if has_old or can_go_back(goal, role) else 0
    return asked


def _of_role(goal: Goal, role: str, surge: int, new: int, *, is_untried: bool) -> Pace:
    replicas, is_reverted = goal.replicas[role], goal.trial.reverted_at is not None
    is_held = goal.rollout.paused or is_reverted
    unavailable = 0 if is_untried and surge else goal.rollout.max_unavailable
    most_new, fewest_old = replicas, 0
    if not can_go_back(goal, role):
        return Pace(replicas, surge, unavailable, most_new, fewest_old, is_held)
    if is_untried and surge:
        most_new, fewest_old = min(replicas, surge), replicas
    elif is_untried:
        most_new = min(replicas, unavailable, max(1, replicas - 1))
        fewest_old = replicas - most_new
    if canary := canary_size(goal, role):
        most_new = min(most_new, canary if is_untried else max(canary, new))
        fewest_old = max(fewest_old, replicas - most_new, min(1, replicas))
        most_new = min(most_new, replicas + surge - fewest_old)
    if is_held or goal.hashes[role] in goal.uncached:
        most_new = 0 if is_untried and is_reverted else min(most_new, new)
        fewest_old = replicas if is_untried else replicas - most_new
    return Pace(replicas, surge, unavailable, most_new, fewest_old, is_held)


def of(records: list[Instance], goal: Goal, template_of: TemplateOf) -> dict[str, Pace]:
    """The pace of each role that the goal, or the revision that served, has."""
    untried, paces = untried_roles(records, goal, template_of), {}
    for role in goal.replicas:
        new = sum(goal.is_met_by(record, template_of) for record in staying(records, role))
        surge = _surge(records, goal, role, template_of)
        paces[role] = _of_role(goal, role, surge, new, is_untried=role in untried)
    if (served := goal.served) is None:
        return paces
    stops = (r for r in untried if goal.replicas[r] and not paces[r].fewest_old)
    if served.pairing != goal.pairing and any(stops) and not goal.rollout.canary:
        # One role's last old instance must go, so the other role's serve nothing either.
        paces = {r: p._replace(most_new=p.replicas, fewest_old=0) for r, p in paces.items()}
    if "prefill" not in served.hashes and "prefill" in paces:
        paces["prefill"] = paces["prefill"]._replace(fewest_old=0)
    elif "prefill" in served.hashes and "prefill" not in paces:
        count = served.prefill_replicas if paces["decode"].fewest_old else 0
        paces["prefill"] = Pace(count, 0, 0, 0, count, paces["decode"].is_held)
    return paces
