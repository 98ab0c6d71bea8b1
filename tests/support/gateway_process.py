"""A gateway process that reads its configuration from a file, and needs no cluster.

python -m tests.support.gateway_process --config=FILE --gateway=ns/llm ...
"""

import asyncio
import sys
from pathlib import Path

import msgspec
import uvloop

from ascend_runtime.gateway.__main__ import parse_arguments, serve
from ascend_runtime.gateway.config import Config
from ascend_runtime.http.program import prepare_process
from ascend_runtime.router.front.gateway_keys import new_pair


def write_keys(folder, tenants):
    """The gateway's own key, and `key-of-NAME` for each tenant. Returns the public key."""
    private, public = new_pair()
    (folder / "private").write_text(private)
    for name, tenant in tenants.items():
        (folder / tenant.key_file).write_text(f"key-of-{name}\n")
    return public


def gateway_command(folder, config, port, admin_port, *flags):
    """Run it from the root of the checkout, after `write_keys`."""
    (folder / "config.json").write_bytes(msgspec.json.encode(config))
    return [
        *(sys.executable, "-m", "tests.support.gateway_process", "--gateway=ns/llm"),
        *(f"--config={folder}/config.json", f"--private-key-file={folder}/private"),
        *(f"--tenant-keys={folder}", "--host=127.0.0.1", f"--port={port}"),
        *(f"--admin-port={admin_port}", *flags),
    ]


def main():
    path, settings = parse_arguments(sys.argv[1:])

    async def follow(configure):
        configure(msgspec.json.decode(Path(path).read_bytes(), type=Config))
        await asyncio.Event().wait()

    prepare_process()
    uvloop.run(serve(settings, follow))


if __name__ == "__main__":
    main()
