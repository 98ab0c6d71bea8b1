"""Run one gateway, as its ConfigMap describes it."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
import uvloop

from ascend_runtime.gateway.config import CONFIG_KEY, Config
from ascend_runtime.gateway.server import FollowConfig, Settings, serve_until
from ascend_runtime.http.program import prepare_process, stop_signal
from ascend_runtime.kube import Kube, NoClusterError, Object, path_of


def parse_arguments(arguments: list[str]) -> tuple[str, Settings]:
    """The name of the ConfigMap, and the settings."""
    parser = argparse.ArgumentParser(
        "python3 -m ascend_runtime.gateway", allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--gateway", required=True, metavar="NAMESPACE/NAME")
    add("--config", required=True, help="the ConfigMap to follow, in the pod's namespace")
    add("--private-key-file", required=True, type=Path, help="its key for the services")
    add("--tenant-keys", required=True, type=Path, help="has a folder for each Secret")
    add("--counters", metavar="HOST:PORT", help="Valkey or Redis")
    add("--host", help="address to listen on; default: all")
    add("--port", type=int, help="port for clients")
    add("--admin-port", type=int, help="port for metrics and readiness")
    add("--linger-seconds", type=float, help="time to keep accepting after SIGTERM")
    add("--drain-seconds", type=float, help="further time for running requests to end")
    flags = vars(parser.parse_args(arguments))
    return flags.pop("config"), Settings(**flags)


async def serve(settings: Settings, follow: FollowConfig) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    await serve_until(stop_signal(), settings, follow)


async def serve_in_cluster(config_map: str, settings: Settings) -> None:
    """Serve what the ConfigMap says, which is in the pod's own namespace."""

    async def follow(configure: Callable[[Config], None]) -> None:
        # The kubelet would take a minute to update a mounted ConfigMap.
        def on_change(found: dict[str, Object]) -> None:
            for item in found.values():
                # If someone removes it, the last one holds until the operator has put it back.
                if text := item.get("data", {}).get(CONFIG_KEY):
                    configure(msgspec.json.decode(text, type=Config))

        path = path_of("v1", "ConfigMap", kube.namespace)
        await kube.follow(path, on_change, fieldSelector=f"metadata.name={config_map}")

    async with await Kube.connect() as kube:
        await serve(settings, follow)


def main() -> None:
    """Run the gateway from the command line."""
    config_map, settings = parse_arguments(sys.argv[1:])
    prepare_process()
    try:
        uvloop.run(serve_in_cluster(config_map, settings))
    except NoClusterError as error:
        sys.exit(f"The gateway found no cluster ({error}). Run it in a pod, or set KUBECONFIG.")
    except OSError as error:
        sys.exit(f"The gateway cannot run: {error}")


if __name__ == "__main__":
    main()
