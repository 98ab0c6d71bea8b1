"""Real engines go from zero to one on a request, to two under load, and back to zero."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ascend_sandbox.cluster.layout import Settings
from tests.cluster.cluster import Cluster, condition, until
from tests.cluster.served import EXACT, serving
from tests.support import models
from tests.support.marks import extended

CLIENTS = 6
SPEC = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 256},
    "decode": {
        "autoscale": {"min": 0, "max": 2},
        "graphMode": "Eager",
        "args": ["--max-num-batched-tokens=64", "--max-num-seqs=2"],
    },
    "scaling": {"idleSeconds": 10},
}


@extended  # CI runs the scaler against a real router, with scripted engines.
def test_a_service_wakes_grows_and_sleeps_and_no_request_fails(oracle):
    expected = oracle.answer(models.folder() / "llama", [5, 16, 27], 8).decided(1e-4)
    enough = threading.Event()

    def ask(client):
        asked = {"prompt": expected.prompt, "max_tokens": len(expected.tokens), "temperature": 0}
        chunks = client.completions.create(model="chat", **asked, stream=True, extra_body=EXACT)
        assert [token for c in chunks for token in c.choices[0].token_ids] == expected.tokens

    def keep_asking(client):
        while not enough.is_set():
            ask(client)

    with Cluster.running("autoscaling", Settings(nodes=("A2",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())

        def sleeps():
            cluster.wait("chat", "Ready", "Asleep", 300)
            until(lambda: not cluster.pods("chat"))
            until(lambda: condition(cluster.get("ais", "chat"), "RolledOut")["status"] == "True")

        with serving(cluster, "chat", SPEC) as client:
            sleeps()
            assert [model.id for model in client.models.list()] == ["chat"]
            assert cluster.get("ais", "chat")["status"]["decode"] == "0/0"
            ask(client)
            with ThreadPoolExecutor(CLIENTS) as pool:
                asking = [pool.submit(keep_asking, client) for _ in range(CLIENTS)]
                try:
                    until(lambda: cluster.get("ais", "chat")["status"]["decode"] == "2/2", 600)
                finally:
                    enough.set()
            for done in asking:
                done.result()
            assert "a decode step takes" in cluster.aisctl("status", "chat").stdout
            sleeps()
            assert "NotReady" not in cluster.events("chat")
