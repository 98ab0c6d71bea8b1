"""A service in operation with real engines: its monitoring, changes and faults, under load.

Engine starts are costly, so the tests share one service, and run in this order.
"""

import contextlib
import functools
import itertools
import json
import math
import re
import signal
import threading

import openai
import pytest

from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import bundled
from ascend_sandbox.supply import software
from tests.cluster.cluster import Cluster, label, manifest, uids, until
from tests.support import models, prometheus, scraping
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.router_clients import DIALECTS, Clients, Reply

# The example of KEDA's queries has this name.
NAME = "chat"
KEY, MOVES = "key-for-the-router", "moves_total"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}w69"
ROLE = {
    "replicas": 2,
    "graphMode": "Eager",
    "args": ["--max-num-batched-tokens=64", "--max-num-seqs=8", f"--chat-template={TEMPLATE}"],
}
SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 1024},
    "prefill": ROLE,
    "decode": ROLE | {"dbo": {"enabled": True, "decodeTokenThreshold": 2}},
    "ffn": {},
    "router": {"apiKeySecret": {"name": "keys", "key": "router"}},
    "timeouts": {"stallSeconds": 60},
}
PROMPT = list(range(40, 70))


class Stream(threading.Thread):
    """One greedy chat, in the next of the three dialects."""

    _dialects = itertools.cycle(DIALECTS)

    def __init__(self, service, count):
        super().__init__(daemon=True)
        self._service, self._count, self._dialect = service, count, next(self._dialects)
        self.reply, self.error = Reply(), None
        self.start()

    def run(self):
        ask = functools.partial(self._service.clients.ask, stream=True, skip_special_tokens=False)
        try:
            ask(self._dialect, NAME, " ".join(words(PROMPT[:-1])), self._count, reply=self.reply)
        except Exception as error:
            self.error = error

    def check_whole(self):
        self.join()
        assert self.error is None, self._dialect
        assert self.reply.text.split() == words(self._service.expected[: self._count])
        assert self.reply.usage == (len(PROMPT), 0, self._count)


def words(token_ids):
    """The test tokenizer spells token 7 as `w7`, so equal text means equal tokens."""
    return [f"w{token}" for token in token_ids]


class Service:
    def __init__(self, cluster, url, expected):
        self.cluster, self.url, self.expected = cluster, url, expected
        self.clients = Clients(url, KEY)

    def long_streams(self, count=2):
        """The router deals them to the decode instances in turn."""
        streams = [Stream(self, len(self.expected)) for _ in range(count)]
        until(lambda: all(stream.reply.text or stream.error for stream in streams))
        return streams

    def router_metric(self, name):
        (router,) = self.cluster.role(NAME, "router")
        return self.cluster.metrics(router, 9000)[f"ais_router_{name}"]

    @contextlib.contextmanager
    def under_load(self):
        """Whatever is done within fails no request and changes no token."""
        stop, streams = threading.Event(), self.long_streams()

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
        for stream in streams:
            stream.check_whole()

    def heals(self, instance, restarts):
        until(lambda: self.cluster.instances(NAME)[instance]["restarts"] > restarts)
        self.cluster.settle(NAME, 500)
        record = self.cluster.instances(NAME)[instance]
        assert record["restarts"] == restarts + 1
        return record["lastFailure"]


@pytest.fixture(scope="module")
def service():
    with Cluster.running("lossless", Settings(nodes=("A2",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())
        cluster.kubectl("create", "secret", "generic", "keys", f"--from-literal=router={KEY}")
        cluster.apply(manifest(NAME, SERVICE))
        with contextlib.closing(Oracle(software.engine().python)) as oracle:
            expected = oracle.answer(models.folder() / "llama", PROMPT, 100).decided(1e-4).tokens
        assert len(expected) == 100
        cluster.settle(NAME, 500, may_fail=False)
        with cluster.url(NAME) as url:
            yield Service(cluster, url, expected)


@pytest.fixture(scope="module")
def api(service):
    cluster = service.cluster
    with cluster.sandbox.forward(scraping.start_prometheus(cluster), scraping.PORT) as port:
        found = prometheus.Prometheus(port)
        until(found.is_ready)
        yield found


def test_keys_are_needed_change_with_no_restart_and_are_shown_nowhere(service):
    cluster, second = service.cluster, "second-key"

    def is_valid(key):
        try:
            return bool(Clients(service.url, key).openai.models.list())
        except openai.AuthenticationError:
            return False

    routers = uids(cluster.role(NAME, "router"))
    assert not is_valid(second)
    both = {"stringData": {"router": f"{KEY}\n{second}\n"}}
    cluster.kubectl("patch", "secret", "keys", "-p", json.dumps(both))
    until(lambda: is_valid(second))
    Stream(service, 3).check_whole()
    assert uids(cluster.role(NAME, "router")) == routers
    shown = cluster.kubectl("get", "ais,pods,events,controllerrevisions", "-o", "yaml")
    logs = cluster.kubectl("logs", "-l", "ascend-inference.dev/service", "--tail=-1")
    assert '"route":"/v1/models"' in logs
    assert KEY not in shown + logs + cluster.describe(NAME)


def test_a_conversations_later_turn_hits_the_cache_of_one_of_two_prefills(service):
    cluster = service.cluster

    def of_prefills(name):
        every = [cluster.metrics(pod, 8100) for pod in cluster.role(NAME, "prefill")]
        return [next(item for item in each.items() if item[0].startswith(name)) for each in every]

    def hits():
        return [value for _, value in of_prefills("vllm:prefix_cache_hits_total")]

    before = hits()
    # Dealt in turn, each of three conversations would come back to the other instance.
    for turn in ("", " w41 w42"):
        for first, dialect in enumerate(DIALECTS, start=50):
            service.clients.ask(dialect, NAME, f"w{first} " * 140 + "w40" + turn, 1, stream=False)
    # Each finds its one whole block.
    until(
        lambda: sorted(b - a for a, b in zip(before, hits(), strict=True)) == [128, 256], 20, hits
    )
    infos = [labels for labels, _ in of_prefills("vllm:cache_config_info")]
    tokens = sum(int(re.search(r'kv_cache_size_tokens="(\d+)"', info)[1]) for info in infos)
    assert service.router_metric('cache_size_tokens{role="prefill"}') == tokens


def test_monitors_find_every_metrics_port_and_no_other(api):
    def targets():
        found = api.get("targets", state="active")["activeTargets"]
        return sorted((t["labels"].get("ais_role", "operator"), t["health"]) for t in found)

    # Decode has the engine's port and its attention rank's.
    roles = sorted([*["decode", "decode", "ffn", "prefill"] * 2, "operator", "router"])
    until(lambda: targets() == [(role, "up") for role in roles], explain=targets)


def test_every_panel_and_keda_query_has_data(service, api):
    dashboard = json.loads(bundled("charts/ascend-operator/files/dashboard.json").read_text())
    queries = [
        target["expr"].replace("$service", NAME)
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    queries += prometheus.keda_queries().values()
    assert len(queries) >= 10

    def without_data():
        for stream in [Stream(service, 12) for _ in range(6)]:
            stream.check_whole()
        return [q for q in queries if all(map(math.isnan, api.values(q)))]

    until(lambda: not without_data(), explain=without_data)


def test_alerts_are_silent_until_a_service_is_in_trouble(service, api):
    cluster = service.cluster

    def summaries():
        return {alert["annotations"]["summary"] for alert in api.get("alerts")["alerts"]}

    until(lambda: api.values("ais_operator_leader") and not summaries(), explain=summaries)
    small = {"accelerator": "A2", "model": SERVICE["model"], "decode": {}}
    cluster.apply(manifest("bad", small | {"runtime": {"image": "no-such-image:1"}}))
    cluster.edit(NAME, model={"uri": "pvc://models/absent"})
    expected = {
        f"The spec of default/{NAME} is not in force: InspectionFailed.",
        "default/bad serves nothing: ImagePullFailed.",
        "An instance of default/bad cannot become ready.",
    }
    try:
        until(lambda: summaries() == expected, explain=summaries)
        rules = [rule for group in api.get("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
    finally:
        cluster.kubectl("delete", "--wait=false", "ais/bad", "pod/prometheus")
        cluster.edit(NAME, model={"uri": SERVICE["model"]["uri"]})
        cluster.wait(NAME, "Progressing", "Complete")


def test_operator_upgrade(service):
    before = uids(service.cluster.pods(NAME))
    with service.under_load():
        service.cluster.install(
            operatorImage="ascend-operator:0.2.0", runtimeImages={"A2": "ascend-runtime:0.2.0-a2"}
        )
    assert uids(service.cluster.pods(NAME)) == before


def test_eviction_of_an_ffn_pod_with_the_operator_down(service):
    cluster = service.cluster
    cluster.scale_operator(0)
    victim = cluster.role(NAME, "ffn")[0]
    try:
        with service.under_load():
            assert cluster.evict(victim).returncode == 0
            until(
                lambda: not uids([victim]) & uids(cluster.pods(NAME)),
                200,
                lambda: cluster.kubectl("logs", "--tail=5", victim["metadata"]["name"]),
            )
    finally:
        cluster.scale_operator(1)
    service.heals("decode-0", 0)


@pytest.mark.parametrize(
    ("role", "process", "number", "cause"),
    [
        pytest.param(
            "prefill", "EngineCore", signal.SIGKILL, "prefill rank 0 exited", marks=extended
        ),
        ("decode", "EngineCore", signal.SIGKILL, "decode rank 0 exited"),
        pytest.param(
            "ffn", "afd.ffn", signal.SIGKILL, "ffn rank 0 was killed by SIGKILL", marks=extended
        ),
        pytest.param(
            "decode",
            "EngineCore",
            signal.SIGSTOP,
            "holds requests but has made no token for 60 s",
            marks=extended,
        ),
    ],
)
def test_a_lost_process_fails_no_request_and_heals(service, role, process, number, cause):
    cluster = service.cluster
    # Each has a turn, so that no instance's back-off grows long.
    pod = cluster.role(NAME, role)[role == "decode"]
    instance = label(pod, "instance")
    restarts, moves = cluster.instances(NAME)[instance]["restarts"], service.router_metric(MOVES)
    victim = cluster.processes(process, pod)[-1]
    streams = service.long_streams(6)
    victim.send_signal(number)
    for stream in [*streams, Stream(service, 6)]:
        stream.check_whole()
    assert (service.router_metric(MOVES) > moves) == (role != "prefill")
    assert cause in service.heals(instance, restarts)


def test_scale_down_lets_pods_exit_cleanly(service):
    cluster = service.cluster
    leaving = [
        pod["metadata"]["name"]
        for pod in cluster.pods(NAME)
        if label(pod, "instance").endswith("-1")
    ]
    # Keeps the pods in view after they have stopped.
    cluster.kubectl(
        "patch", "pod", *leaving, "-p", '{"metadata": {"finalizers": ["example.com/test"]}}'
    )
    with service.under_load():
        cluster.edit(NAME, prefill={"replicas": 1}, decode={"replicas": 1})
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
    cluster.kubectl("patch", "pod", *leaving, "-p", '{"metadata": {"finalizers": null}}')


def test_rollout_of_both_roles(service):
    cluster = service.cluster
    before = uids(cluster.pods(NAME))
    with service.under_load():
        cluster.edit(NAME, model={"maxLength": 512}, rollout={"maxSurge": 1, "maxUnavailable": 0})
        cluster.settle(NAME, 800, may_fail=False)
    assert not before & uids(cluster.pods(NAME))
