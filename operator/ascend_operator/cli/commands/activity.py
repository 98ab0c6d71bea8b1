"""What a starting instance is doing, by its log, so that a download is not taken for a hang."""

import asyncio

from ascend_operator.api.status import Status
from ascend_operator.lifecycle import observed
from ascend_operator.render import engine_pod
from ascend_runtime.kube import ApiError, Kube, path_of
from ascend_runtime.launch import phases

_MOST_INSTANCES = 16
_LOG_SECONDS = 5


async def _step(kube: Kube, namespace: str, pod: observed.Pod) -> str | None:
    path = f"{path_of('v1', 'Pod', namespace, pod.name)}/log"
    try:
        log = await kube.text(
            path, None, _LOG_SECONDS, container=engine_pod.CONTAINER, tailLines="200"
        )
    except (ApiError, TimeoutError):
        # The container has not started, or the user may not read logs.
        return None
    return phases.latest(log)


async def of(
    kube: Kube, namespace: str, status: Status, pods: list[observed.Pod]
) -> dict[tuple[str, int], str]:
    """The step of each starting instance's first unready pod, by the instance's name and epoch."""
    starting = [(r.name, r.epoch) for r in status.instances if r.phase == "Starting"]
    unready = {
        (pod.instance, pod.epoch): pod for pod in reversed(pods) if pod.node and not pod.ready
    }
    asked = [start for start in starting if start in unready][:_MOST_INSTANCES]
    steps = await asyncio.gather(*(_step(kube, namespace, unready[start]) for start in asked))
    return {start: step for start, step in zip(asked, steps, strict=True) if step}
