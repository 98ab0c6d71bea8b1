"""What the scaler says of itself, in status and in events."""

from collections.abc import Mapping

from ascend_operator.autoscaling.decision import Role, Sizing, State, hold_seconds


def load(sizing: Sizing) -> str:
    now = sizing.now
    return (
        f"{now.requests:.3g} requests, {now.prompt_tokens:,.0f} uncached prompt tokens and "
        f"{now.tokens:,.0f} output tokens a second"
    )


def capacity(sizing: Sizing, state: State, roles: Mapping[str, Role]) -> str | None:
    """What one instance has been seen to do."""
    learned = []
    if sizing.prompt_speed:
        name = "prefill" if "prefill" in roles else "decode"
        speed = sizing.prompt_speed * roles[name].ranks_per_instance
        learned.append(f"a {name} instance computes {speed:,.0f} prompt tokens a second")
    if pace := sizing.pace:
        learned.append(
            f"a decode step takes {pace.empty * 1e3:.0f} ms, and {pace.per_held * 1e8:.3g} ms more "
            "for each 100,000 tokens that its rank holds"
        )
    if state.cache_tokens:
        learned.append(f"a decode rank can hold {state.cache_tokens:,} tokens")
    return "; ".join(learned) or None


def next_step(sizing: Sizing, state: State, roles: Mapping[str, Role]) -> str:
    """What each role will do if the load stays as it is."""
    steps = []
    for name, count in state.replicas.items():
        role, needed = roles[name], sizing.needed.get(name)
        assert role.bounds is not None
        fewest = max(needed or 0, role.bounds.min, 1)
        if needed is None or not count:
            steps.append(f"{name} stays at {count} until requests show its capacity")
        elif needed > count:
            limit = "free devices" if role.lacks_devices else f"spec.{name}.autoscale.max"
            steps.append(f"{name} needs {needed}, and {limit} allows {count}")
        elif fewest < count:
            steps.append(f"{name} goes to {fewest} within {hold_seconds(role) / 60:.0f} minutes")
        else:
            steps.append(f"{name} stays at {count}")
    return f"For {sizing.expected.requests:.3g} requests a second, {'; '.join(steps)}"
