"""Keeps a KV pool from giving engines other weights' entries, and from holding up their start."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from . import pool_keys
from .pool_master import MasterWatch

# The store's configuration, in a pod that holds a KV pool.
CONFIG_VARIABLE: Final = "MOONCAKE_CONFIG_PATH"
# vLLM starts each chain of block hashes from this, and the store's keys end in those hashes.
SEED_VARIABLE: Final = "PYTHONHASHSEED"
# A JSON list of the folders whose weights could change under that seed. Only the operator
# sets it, so a store that a manifest configures by hand is left alone.
WEIGHTS_VARIABLE: Final = "AIS_KV_POOL_WEIGHTS"
# Every engine pod can write here, even with a read-only root.
_SCRATCH = "/dev/shm"


@contextlib.contextmanager
def joining(
    variables: Mapping[str, str],
    digests: pool_keys.Digests,
    have_joined: Callable[[], bool],
    with_cann: Sequence[str] = (),
) -> Iterator[dict[str, str]]:
    """Yield the variables that the engines get in place of the pod's.

    `with_cann` goes before a command that needs CANN's environment, if this process lacks it.
    """
    if WEIGHTS_VARIABLE not in variables:
        yield {}
        return
    seed = variables[SEED_VARIABLE]
    if folders := json.loads(variables[WEIGHTS_VARIABLE]):
        seed = pool_keys.seed(seed, folders, digests)
    copy = Path(tempfile.mkdtemp(prefix="kv-pool-", dir=_SCRATCH), "mooncake.json")
    watch = MasterWatch(Path(variables[CONFIG_VARIABLE]), copy, with_cann)
    watch.start(have_joined)
    try:
        yield {SEED_VARIABLE: seed, CONFIG_VARIABLE: str(copy)}
    finally:
        watch.stop()
