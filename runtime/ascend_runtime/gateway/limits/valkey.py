"""The counts of all replicas, in Valkey or Redis. Each script is one atomic step there."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from ascend_runtime.gateway.limits.counts import WINDOW_SECONDS, Charge, Demand, Limits, Standing

_ANSWER_SECONDS = 1
_CONNECTIONS = 8
# The running requests of a replica that dies stop counting when their leases end.
_RENEW_SECONDS, _LEASE_SECONDS = 2, 15

# The keys of both scripts: requests by second, tokens by second, running requests by lease.
_TAKE = f"""
local id, now, tokens, is_new = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1'
local exceeded, longest = '', 0

local function check(name, key, amount, limit)
  local flat, seconds, counts, total = redis.call('HGETALL', key), {{}}, {{}}, 0
  for i = 1, #flat, 2 do
    local second = tonumber(flat[i])
    if second <= now - {WINDOW_SECONDS} then
      redis.call('HDEL', key, flat[i])
    else
      seconds[#seconds + 1], counts[second] = second, tonumber(flat[i + 1])
      total = total + counts[second]
    end
  end
  local excess, wait = total + amount - limit, 0
  if limit > 0 and excess > 0 then
    table.sort(seconds)
    for _, second in ipairs(seconds) do
      excess, wait = excess - counts[second], second + {WINDOW_SECONDS} - now
      if excess <= 0 then break end
    end
  end
  if wait > longest then exceeded, longest = name, wait end
  return total
end

local used = check('tokens', KEYS[2], tokens, tonumber(ARGV[6]))
local requests = check('requests', KEYS[1], 1, is_new and tonumber(ARGV[5]) or 0)
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', now)
local at_once = tonumber(ARGV[7])
if is_new and longest == 0 and at_once > 0 and redis.call('ZCARD', KEYS[3]) >= at_once then
  exceeded, longest = 'concurrency', 1
end
if longest > 0 then return {{requests, used, exceeded, longest}} end

if tokens > 0 then redis.call('HINCRBY', KEYS[2], ARGV[2], ARGV[3]) end
if is_new then
  requests = requests + 1
  redis.call('HINCRBY', KEYS[1], ARGV[2], 1)
  redis.call('ZADD', KEYS[3], now + {_LEASE_SECONDS}, id)
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, {WINDOW_SECONDS + 1}) end
return {{requests, used + tokens, '', 0}}
"""
_SETTLE = f"""
redis.call('ZREM', KEYS[3], ARGV[1])
for i = 2, #ARGV, 2 do
  if redis.call('HINCRBY', KEYS[2], ARGV[i], ARGV[i + 1]) < 0 then
    redis.call('HDEL', KEYS[2], ARGV[i])
  end
end
redis.call('EXPIRE', KEYS[2], {WINDOW_SECONDS + 1})
"""

log = logging.getLogger(__name__)


class SharedCounts:
    """While the server fails, no request asks it. `keep_leases` finds out when it is back."""

    def __init__(self, address: str, password: str | None, gateway: str) -> None:
        host, _, port = address.rpartition(":")
        pool = BlockingConnectionPool(
            host=host.strip("[]"),
            port=int(port),
            password=password,
            max_connections=_CONNECTIONS,
            socket_timeout=_ANSWER_SECONDS,
            socket_connect_timeout=_ANSWER_SECONDS,
            # A script that is sent twice would count twice.
            retry=Retry(NoBackoff(), 0),
            decode_responses=True,
        )
        self.is_up = True
        self._address, self._gateway = address, gateway
        self._server = Redis.from_pool(pool)
        self._turns = asyncio.Semaphore(_CONNECTIONS - 1)
        self._take = self._server.register_script(_TAKE)
        self._settle = self._server.register_script(_SETTLE)
        # The tenant of each request that holds a lease.
        self._running: dict[str, str] = {}

    async def take(self, tenant: str, demand: Demand, limits: Limits) -> Standing | None:
        """Count the demand if every limit has room for it. None if the server cannot say."""
        arguments = demand.request_id, demand.second, demand.tokens, int(demand.is_new), *limits
        async with self._turns:
            if not self.is_up:
                return None
            answer = await self._answer(self._take(self._keys(tenant), arguments))
        if answer is None:
            return None
        requests, tokens, exceeded, retry_seconds = answer
        if not exceeded:
            self._running[demand.request_id] = tenant
        return Standing(limits, requests, tokens, exceeded or None, retry_seconds)

    async def settle(self, tenant: str, request_id: str, corrections: list[Charge]) -> None:
        """End a request. If the server cannot be told, its reservation expires by itself."""
        self._running.pop(request_id, None)
        async with self._turns:
            if self.is_up:
                arguments: list[str | int] = [request_id, *chain.from_iterable(corrections)]
                await self._answer(self._settle(self._keys(tenant), arguments))

    async def keep_leases(self) -> NoReturn:
        """Renew the leases of this replica's running requests, for as long as it lives."""
        while True:
            await self.renew(int(time.time()))
            await asyncio.sleep(_RENEW_SECONDS)

    async def renew(self, now: int) -> None:
        leases: dict[str, dict[str, int]] = {}
        for request_id, tenant in self._running.items():
            leases.setdefault(self._keys(tenant)[2], {})[request_id] = now + _LEASE_SECONDS
        batch = self._server.pipeline(transaction=False)
        # A server that is read-only, or out of memory, would still answer a PING.
        batch.set(f"ais:{self._gateway}:probe", now, ex=_LEASE_SECONDS)
        for key, ends in leases.items():
            batch.zadd(key, ends, xx=True)
            batch.expire(key, WINDOW_SECONDS + 1)
        if await self._answer(batch.execute()) and not self.is_up:
            log.info("The counters at %s answer again", self._address)
            self.is_up = True

    async def close(self) -> None:
        with suppress(RedisError):
            await self._server.aclose()

    def _keys(self, tenant: str) -> list[str]:
        return [f"ais:{self._gateway}:{tenant}:{of}" for of in ("requests", "tokens", "running")]

    async def _answer(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except RedisError as error:
            if self.is_up:
                message = "The counters at %s fail, so this replica admits its share alone: %s"
                log.error(message, self._address, error)
            self.is_up = False
            return None
