"""Limits in memory and in a real Valkey, on a simulated clock."""

import asyncio
import random
import signal

import pytest

from ascend_runtime.gateway.limits.counts import Limits
from ascend_runtime.gateway.limits.limiter import Limiter, Reservation
from ascend_runtime.gateway.limits.valkey import SharedCounts

pytestmark = pytest.mark.asyncio


class Clock:
    now = 1_000_000

    def __call__(self):
        return self.now


def replica(valkey, clock, replicas=2):
    limiter = Limiter(SharedCounts(valkey.address, "secret", "ns/llm"), clock)
    limiter.replicas = replicas
    return limiter


async def admitted(limiter, limits, count, tokens=1):
    attempts = [Reservation(limiter, "a", limits).take(tokens) for _ in range(count)]
    return sum(not standing.exceeded for standing in await asyncio.gather(*attempts))


async def test_two_replicas_with_valkey_decide_as_one_does_and_no_minute_is_over(valkey):
    chance, clock, limits = random.Random(1), Clock(), Limits(30, 2000, 6)
    alone, pair = Limiter(None, clock), [replica(valkey, clock) for _ in range(2)]
    running, history, refusals = [], [], set()
    for _ in range(900):
        if chance.random() < 0.6:
            clock.now += chance.choice((0, 1, 2))
            for limiter in pair:
                await limiter.shared.renew(clock.now)
        if running and chance.random() < 0.35:
            both, second, reserved = running.pop(chance.randrange(len(running)))
            used = chance.randint(0, reserved)
            both[0].settle(used)
            await both[1].settle(used)
            history.append((second, used))
            continue
        tokens = chance.choice((5, 50, 600))
        both = [Reservation(limiter, "a", limits) for limiter in (alone, chance.choice(pair))]
        standing, shared = [await reservation.take(tokens) for reservation in both]
        assert standing == shared
        refusals.add(standing.exceeded)
        if not standing.exceeded:
            running.append((both, clock.now, tokens))
            assert len(running) <= limits.concurrency
    assert refusals == {None, "requests", "tokens", "concurrency"}
    for start, _ in history:
        minute = [used for second, used in history if start <= second < start + 60]
        assert len(minute) <= limits.requests and sum(minute) <= limits.tokens
    for limiter in pair:
        await limiter.close()


async def test_a_refusal_names_the_first_second_at_which_there_is_room():
    clock, limits = Clock(), Limits(tokens=100)
    limiter = Limiter(None, clock)
    for _ in range(4):
        assert await admitted(limiter, limits, 1, tokens=25)
        clock.now += 10
    assert (await Reservation(limiter, "a", limits).take(30)).retry_seconds == 30
    clock.now += 29
    assert not await admitted(limiter, limits, 1, tokens=30)
    clock.now += 1
    assert await admitted(limiter, limits, 1, tokens=30)


async def test_usage_above_the_reservation_is_charged(valkey):
    clock, limits = Clock(), Limits(tokens=100)
    one, other = replica(valkey, clock), replica(valkey, clock)
    reservation = Reservation(one, "a", limits)
    await reservation.take(10)
    await reservation.settle(95)
    assert await admitted(other, limits, 10) == 5


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_without_valkey_a_replica_admits_its_share_until_it_is_back(valkey, fault):
    clock, limits = Clock(), Limits(requests=40)
    limiter = replica(valkey, clock)
    assert await admitted(limiter, limits, 5) == 5
    valkey.process.send_signal(fault)
    assert await admitted(limiter, limits, 100) == 15
    valkey.stop()
    valkey.start()
    for _ in range(10):
        # Each of the pool's dead connections may fail once.
        await limiter.shared.renew(clock.now)
    assert await admitted(limiter, limits, 100) == 40


async def test_the_requests_of_a_dead_replica_stop_counting(valkey):
    clock, limits = Clock(), Limits(concurrency=5)
    dead, alive = replica(valkey, clock), replica(valkey, clock)
    assert (await admitted(dead, limits, 3), await admitted(alive, limits, 3)) == (3, 2)
    for _ in range(2):
        clock.now += 10
        await alive.shared.renew(clock.now)
    assert await admitted(alive, limits, 5) == 3


async def test_a_client_that_leaves_while_it_is_admitted_holds_nothing(valkey):
    limiter, limits = replica(valkey, Clock()), Limits(tokens=10, concurrency=1)
    reservation = Reservation(limiter, "a", limits)
    taking = asyncio.create_task(reservation.take(10))
    await asyncio.sleep(0)
    taking.cancel()
    await reservation.settle(0)
    assert await admitted(limiter, limits, 1, tokens=10)
