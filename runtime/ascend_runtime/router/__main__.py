"""Route to the pods of one service, as the Kubernetes API reports them."""

import asyncio
import os
import sys
from collections.abc import Callable

import uvloop

from ascend_runtime import contract
from ascend_runtime.http.program import prepare_process
from ascend_runtime.kube import Kube, NoClusterError, Object, path_of
from ascend_runtime.router.front.gateway_keys import TrustedGateways
from ascend_runtime.router.server import serve
from ascend_runtime.router.settings import Settings, parse_settings


async def _follow_gateways(
    kube: Kube, config_map: str, gateways: TrustedGateways, listed: asyncio.Event
) -> None:
    def on_change(found: dict[str, Object]) -> None:
        entries = (text for item in found.values() for text in item.get("data", {}).values())
        gateways.update(key for text in entries for key in text.split())
        listed.set()

    path = path_of("v1", "ConfigMap", kube.namespace)
    await kube.follow(path, on_change, fieldSelector=f"metadata.name={config_map}")


async def route_service(settings: Settings) -> None:
    """Serve the pods that carry the service's label, in the router's own namespace."""
    async with await Kube.connect() as kube:
        pods = path_of("v1", "Pod", kube.namespace)
        selector = f"{contract.SERVICE_LABEL}={settings.service}"
        gateways = TrustedGateways(f"{kube.namespace}/{settings.service}")

        async def follow(on_change: Callable[[dict[str, Object]], None]) -> None:
            async with asyncio.TaskGroup() as tasks:
                if config_map := os.environ.get(contract.TRUSTED_GATEWAYS):
                    listed = asyncio.Event()
                    tasks.create_task(_follow_gateways(kube, config_map, gateways, listed))
                    # A router is ready once it has its pods, and must then refuse no gateway.
                    await listed.wait()
                await kube.follow(pods, on_change, labelSelector=selector)

        await serve(settings, follow, gateways)


def main() -> None:
    """Run the router from the command line."""
    settings = parse_settings(sys.argv[1:])
    prepare_process()
    try:
        uvloop.run(route_service(settings))
    except NoClusterError as error:
        sys.exit(f"The router found no cluster ({error}). Run it in a pod, or set KUBECONFIG.")
    except OSError as error:
        sys.exit(f"The router cannot run: {error}")


if __name__ == "__main__":
    main()
