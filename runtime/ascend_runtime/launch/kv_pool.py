"""What the launcher does for engines that hold a KV pool."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ascend_runtime import contract
from ascend_runtime.launch import pool_keys
from ascend_runtime.launch.pool_master import MasterWatch

# Every engine pod can write here, even with a read-only root.
_SCRATCH = "/dev/shm"


@contextlib.contextmanager
def joining(
    variables: Mapping[str, str], have_joined: Callable[[], bool]
) -> Iterator[dict[str, str]]:
    """Yield the variables that the engines get in place of the pod's."""
    if contract.KV_POOL_WEIGHTS not in variables:
        yield {}
        return
    seed = variables[contract.KV_POOL_SEED]
    if folders := json.loads(variables[contract.KV_POOL_WEIGHTS]):
        seed = pool_keys.seed(seed, folders)
    copy = Path(tempfile.mkdtemp(prefix="kv-pool-", dir=_SCRATCH), "mooncake.json")
    watch = MasterWatch(Path(variables[contract.KV_POOL_CONFIG]), copy)
    watch.start(have_joined)
    try:
        yield {contract.KV_POOL_SEED: seed, contract.KV_POOL_CONFIG: str(copy)}
    finally:
        watch.stop()
