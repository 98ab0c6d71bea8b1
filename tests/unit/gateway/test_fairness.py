"""The queue before a full service."""

import random
from collections import Counter

import pytest

from ascend_runtime.gateway.fairness import FairQueue, Seat


def arrive(queue, tenant, count, weight=1, size=1):
    seats = [Seat(tenant, weight, size) for _ in range(count)]
    for seat in seats:
        queue.enter(seat)
    return seats


def held(seats):
    return [seat for seat in seats if seat.is_held]


@pytest.mark.parametrize("capacity", [1, 9, 64])
def test_tenants_that_wait_are_served_by_weight(capacity):
    queue, chance, served = FairQueue(capacity), random.Random(1), Counter()
    seats = arrive(queue, "light", 1000) + arrive(queue, "heavy", 1000, weight=3)
    for step in range(1000):
        assert 0.85 * capacity <= len(held(seats)) <= capacity
        seats.remove(ended := chance.choice(held(seats)))
        queue.leave(ended)
        if step >= 200:
            served[ended.tenant] += 1
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize("size", [1, 3])
def test_a_tenant_that_arrives_during_a_flood_starts_at_once(size):
    queue = FairQueue(40)
    flood = arrive(queue, "batch", 500, size=size)
    for _ in range(20):
        (chat,) = arrive(queue, "chat", 1)
        assert chat.is_held
        flood.remove(ended := held(flood)[0])
        queue.leave(ended)
        queue.leave(chat)
    assert len(held(flood)) * size == 36


def test_those_that_give_up_leave_no_trace_and_new_instances_take_those_that_wait():
    queue = FairQueue(10)
    seats = arrive(queue, "a", 30)
    for seat in seats[20:]:
        queue.leave(seat)
    queue.resize(100)
    assert held(seats) == seats[:20]
    assert (queue.held, queue.waiting) == (20, 0)
