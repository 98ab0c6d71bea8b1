"""A published reranker and Whisper, from the hub and through the router, against transformers.

The embedding model runs in CI, in `test_routes.py`.
"""

import contextlib
from pathlib import Path

import pytest

from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.supply import models as hub
from ascend_sandbox.supply import software
from tests.cluster.cluster import Cluster, manifest
from tests.support import models
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.router_clients import Clients

pytestmark = extended
# Made with `flite -voice slt -t "The train leaves the station at noon."`.
SPEECH = Path(__file__).with_name("speech.wav")


@pytest.fixture(scope="module")
def oracle():
    with contextlib.closing(Oracle(software.engine().python)) as running:
        yield running


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("real-models", Settings(nodes=("A2",))) as running:
        running.install(replicas=1)
        yield running


@contextlib.contextmanager
def serving(cluster, name, repository):
    """The graph mode is the default, as in a first manifest."""
    model = {"uri": f"hf://{repository}", "dtype": "float32"}
    decode = {"args": ["--max-num-seqs=4"]}
    cluster.apply(manifest(name, {"accelerator": "A2", "model": model, "decode": decode}))
    cluster.settle(name, 700, may_fail=False)
    with cluster.url(name) as url:
        yield Clients(url).openai


def test_a_cross_encoder_scores_and_ranks_as_transformers_does(cluster, oracle):
    query = "Where do bees live?"
    documents = [
        "The train leaves at noon.",
        "Bees live in hives and hollow trees.",
        "Wasps sting.",
    ]
    logits = oracle.relevance(hub.ensure(models.RERANKER), query, documents)
    with serving(cluster, "rerank", models.RERANKER) as client:
        body = {"query": query, "documents": documents}
        ranked = client.post("/rerank", cast_to=object, body=body)["results"]
        body = {"text_1": query, "text_2": documents}
        scored = client.post("/score", cast_to=object, body=body)["data"]
    assert [item["score"] for item in scored] == pytest.approx(logits, abs=1e-3)
    assert [item["index"] for item in ranked] == sorted(range(3), key=lambda at: -logits[at])
    assert ranked[0]["index"] == 1


def test_whisper_transcribes_as_transformers_does(cluster, oracle):
    expected = oracle.transcript(hub.ensure(models.TRANSCRIBER), SPEECH).strip()
    assert "station" in expected
    with serving(cluster, "whisper", models.TRANSCRIBER) as client:
        request = {"model": "whisper", "file": SPEECH, "language": "en", "temperature": 0}
        whole = client.audio.transcriptions.create(**request).text
        events = list(client.audio.transcriptions.create(**request, stream=True))
    assert whole.strip() == expected
    streamed = "".join(choice["delta"]["content"] for event in events for choice in event.choices)
    assert streamed.strip() == expected
