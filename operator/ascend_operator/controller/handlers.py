"""The kopf edge, which `kopf run -m ascend_operator.controller.handlers` loads.

The handlers start the operator and note what changed. The queue does the rest.
"""

import gc
from typing import Any

import kopf

from ascend_operator.api.base import API_VERSION, SERVICE_KIND
from ascend_operator.controller import options
from ascend_operator.controller.replica import Replica


class _NoDiffs(kopf.StatusDiffBaseStorage):
    """Only change handlers need kopf's diffs, and computing one for every event is costly."""

    def build(self, **_arguments: Any) -> Any:
        return {}


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_arguments: Any) -> None:
    """kopf writes nothing to the cluster, and needs no rights beyond the services."""
    settings.peering.standalone = True
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 20
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 260
    # Parsed JSON holds no cycles, so a collection only rescans the cache, and can be rare.
    gc.freeze()
    gc.set_threshold(20000)


@kopf.on.startup(errors=kopf.ErrorsMode.PERMANENT)
async def start(memo: Any, **_arguments: Any) -> None:
    """kopf watches nothing until this returns, so a standby waits here for the Lease."""
    try:
        flags = memo.get("flags") or options.of_kopf_run()
    except SystemExit:
        raise kopf.PermanentError(f"{options.FLAGS_VARIABLE} cannot be used.") from None
    memo.replica = await Replica.leading(flags)


@kopf.on.cleanup(errors=kopf.ErrorsMode.PERMANENT)
async def stop(memo: Any, **_arguments: Any) -> None:
    await memo.replica.stop()


@kopf.on.login()
def login(**arguments: Any) -> Any:
    """kopf's default would prefer pykube, and go on without credentials if it found none."""
    return kopf.login_via_client(**arguments)


@kopf.on.event(API_VERSION, f"{SERVICE_KIND.lower()}s")
async def note_service(event: Any, memo: Any, **_arguments: Any) -> None:
    # kopf goes on using the object, and the cache trims its metadata.
    service = {**event["object"], "metadata": dict(event["object"]["metadata"])}
    memo.replica.cache.see_service(service, deleted=event["type"] == "DELETED")
