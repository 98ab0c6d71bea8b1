"""The launcher's stand-in for a KV pool's master, with Mooncake's own client and master."""

import json
import multiprocessing
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

from mooncake.store import MooncakeDistributedStore

from ascend_runtime.guard.pool_master import MasterWatch

MASTER = "127.0.0.1:50088"
stores = []


def join(master):
    stores.append(MooncakeDistributedStore())
    return stores[-1].setup(
        local_hostname="127.0.0.1",
        metadata_server="P2PHANDSHAKE",
        global_segment_size=64 << 20,
        local_buffer_size=16 << 20,
        protocol="tcp",
        rdma_devices="",
        master_server_addr=master,
    )


def passes(key):
    """Whether what the first client stores reaches the last."""
    stores[0].put(key, b"block")
    return stores[-1].get(key) == b"block"


def until(look):
    give_up = time.monotonic() + 120
    while not look():
        assert time.monotonic() < give_up
        time.sleep(0.25)


def test_a_client_starts_without_the_master_and_joins_it_later(tmp_path):
    given, copy = tmp_path / "given.json", tmp_path / "copy.json"
    given.write_text(json.dumps({"master_server_address": MASTER}))

    def named():
        return json.loads(copy.read_text())["master_server_address"]

    watch, joined = MasterWatch(given, copy), []
    master = None
    # The client holds Python's lock while it waits, which would stop the relay.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as clients:
        # This forks, before the watch has a thread.
        clients.submit(int).result()
        watch.start(lambda: bool(joined))
        try:
            assert named() != MASTER
            assert clients.submit(join, named()).result() == 0
            assert clients.submit(passes, "alone").result()
            joined.append(True)
            master = subprocess.Popen(["mooncake_master", "--rpc_port=50088"])
            until(lambda: named() == MASTER)
            assert clients.submit(join, MASTER).result() == 0
            until(lambda: clients.submit(passes, str(time.monotonic())).result())
        finally:
            watch.stop()
            if master:
                master.kill()
                master.wait()
