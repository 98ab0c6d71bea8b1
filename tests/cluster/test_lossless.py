"""Changes and faults with real engines, under steady streaming load. The tests share one
service."""

import contextlib
import signal
import threading

import openai
import pytest

from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.supply import software
from tests.cluster.cluster import Cluster, label, manifest, uids, until
from tests.support import models
from tests.support.oracle import Oracle

KEY = "key-for-the-router"
STEPS = ["--max-num-batched-tokens=64", "--max-num-seqs=4"]
SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 1024},
    "prefill": {"replicas": 2, "args": STEPS},
    "decode": {"replicas": 2, "args": STEPS, "dbo": {"enabled": True, "decodeTokenThreshold": 2}},
    "ffn": {},
    "router": {"apiKeySecret": {"name": "keys", "key": "router"}},
    "timeouts": {"stallSeconds": 20},
}
PROMPT = list(range(40, 70))


class Stream(threading.Thread):
    def __init__(self, service, count):
        super().__init__(daemon=True)
        self._service, self._count = service, count
        self.tokens, self.error = [], None
        self.start()

    def run(self):
        options = {"ignore_eos": True, "return_token_ids": True}
        try:
            for chunk in self._service.client.completions.create(
                model="live",
                prompt=PROMPT,
                max_tokens=self._count,
                temperature=0,
                stream=True,
                extra_body=options,
            ):
                self.tokens += chunk.choices[0].token_ids
        except Exception as error:
            self.error = error

    def outcome(self):
        self.join()
        expected = self._service.expected[: len(self.tokens) if self.error else self._count]
        assert self.tokens == expected
        return repr(self.error) if self.error else "whole"


class Service:
    def __init__(self, cluster, client, expected):
        self.cluster, self.client, self.expected = cluster, client, expected

    def one_stream_on_each_decode(self):
        streams = []
        for _ in range(2):
            streams.append(Stream(self, len(self.expected)))
            until(lambda: streams[-1].tokens or streams[-1].error)
        return streams

    @contextlib.contextmanager
    def under_load(self):
        """Whatever is done within fails no request and changes no token."""
        stop, streams = threading.Event(), self.one_stream_on_each_decode()

        def keep_asking():
            while not stop.is_set():
                streams.append(Stream(self, 6))
                streams[-1].join()
                stop.wait(0.5)

        asker = threading.Thread(target=keep_asking, daemon=True)
        asker.start()
        try:
            yield
        finally:
            stop.set()
            asker.join()
        assert {stream.outcome() for stream in streams} == {"whole"}

    def heals(self, instance, restarts):
        until(lambda: self.cluster.instances("live")[instance]["restarts"] > restarts)
        self.cluster.settle("live", 500)
        record = self.cluster.instances("live")[instance]
        assert record["restarts"] == restarts + 1
        return record["lastFailure"]


@pytest.fixture(scope="module")
def service():
    with Cluster.running("lossless", Settings(nodes=("A2",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())
        cluster.kubectl("create", "secret", "generic", "keys", f"--from-literal=router={KEY}")
        cluster.apply(manifest("live", SERVICE))
        with contextlib.closing(Oracle(software.engine().python)) as oracle:
            expected = oracle.answer(models.folder() / "llama", PROMPT, 100).decided(1e-4).tokens
        assert len(expected) == 100
        cluster.settle("live", 500, may_fail=False)
        with cluster.url("live") as url:
            yield Service(
                cluster, openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0), expected
            )


def test_key_is_needed_and_shown_nowhere(service):
    with pytest.raises(openai.AuthenticationError):
        service.client.with_options(api_key="wrong").models.list()
    assert Stream(service, 3).outcome() == "whole"
    cluster = service.cluster
    shown = cluster.kubectl("get", "ais,pods,events,controllerrevisions", "-o", "yaml")
    assert KEY not in shown + cluster.kubectl(
        "logs", "-l", "ascend-inference.dev/service", "--tail=-1"
    ) + cluster.describe("live")


def test_operator_upgrade(service):
    before = uids(service.cluster.pods("live"))
    with service.under_load():
        service.cluster.install(
            operatorImage="ascend-operator:0.2.0", runtimeImages={"A2": "ascend-runtime:0.2.0-a2"}
        )
    assert uids(service.cluster.pods("live")) == before


def test_eviction_of_an_ffn_pod_with_the_operator_down(service):
    cluster = service.cluster
    cluster.scale_operator(0)
    victim = cluster.role("live", "ffn")[0]
    try:
        with service.under_load():
            assert cluster.evict(victim).returncode == 0
            until(
                lambda: not uids([victim]) & uids(cluster.pods("live")),
                200,
                lambda: cluster.kubectl("logs", "--tail=5", victim["metadata"]["name"]),
            )
    finally:
        cluster.scale_operator(1)
    service.heals("decode-0", 0)


@pytest.mark.parametrize(
    ("role", "process", "number", "failed_streams", "cause"),
    [
        ("prefill", "EngineCore", signal.SIGKILL, 0, "prefill rank 0 exited"),
        ("decode", "EngineCore", signal.SIGKILL, 1, "decode rank 0 exited"),
        ("ffn", "afd.ffn", signal.SIGKILL, 1, "ffn rank 0 was killed by SIGKILL"),
        (
            "decode",
            "EngineCore",
            signal.SIGSTOP,
            1,
            "holds requests but has made no token for 20 s",
        ),
    ],
)
def test_lost_process_fails_only_its_own_streams_and_heals(
    service, role, process, number, failed_streams, cause
):
    cluster = service.cluster
    # Each has a turn, so that no instance's back-off grows long.
    pod = cluster.role("live", role)[role == "decode"]
    instance = label(pod, "instance")
    restarts = cluster.instances("live")[instance]["restarts"]
    streams = service.one_stream_on_each_decode()
    cluster.processes(process, pod)[-1].send_signal(number)
    if number == signal.SIGKILL:
        assert Stream(service, 6).outcome() == "whole"
    assert sum(stream.outcome() != "whole" for stream in streams) == failed_streams
    assert cause in service.heals(instance, restarts)


def test_rollout_of_both_roles(service):
    cluster = service.cluster
    before = uids(cluster.pods("live"))
    with service.under_load():
        cluster.edit("live", model={"maxLength": 512})
        cluster.settle("live", 800, may_fail=False)
    assert not before & uids(cluster.pods("live"))


def test_scale_down_lets_pods_exit_cleanly(service):
    cluster = service.cluster
    leaving = [
        pod["metadata"]["name"]
        for pod in cluster.pods("live")
        if label(pod, "instance").endswith("-1")
    ]
    # Keeps the pods in view after they have stopped.
    cluster.kubectl(
        "patch", "pod", *leaving, "-p", '{"metadata": {"finalizers": ["example.com/test"]}}'
    )
    with service.under_load():
        cluster.edit("live", prefill={"replicas": 1}, decode={"replicas": 1})
        until(
            lambda: all(
                pod["status"]["phase"] != "Running" for pod in cluster.get("pods", *leaving)
            ),
            300,
        )
    ended = [
        pod["status"]["containerStatuses"][0]["state"]["terminated"]
        for pod in cluster.get("pods", *leaving)
    ]
    assert [(state["exitCode"], state.get("message")) for state in ended] == [(0, None)] * 3
