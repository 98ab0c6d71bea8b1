"""Real engines that share prefixes through a KV pool, and weights through a model cache."""

import json
import shutil

import openai
import pytest

from ascend_runtime import contract
from ascend_sandbox.cluster.layout import HUB_URL, Settings
from tests.cluster import served
from tests.cluster.cluster import Cluster, label, manifest, until
from tests.cluster.served import DECODE, EXACT, PREFILL, serving, total
from tests.support import mock_hub, models
from tests.support.marks import extended

ARGUMENTS = ["--max-num-batched-tokens=512", "--max-num-seqs=2", "--no-enable-prefix-caching"]
POOL = {"memoryGiPerDevice": 1}
WEIGHTS = "model.safetensors"
# Of a prompt's 300 tokens, two whole blocks can be shared.
SHARED = 256


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("kv-pool", Settings(nodes=("A2", "A2"))) as running:
        cached = {"accelerator": "A2", "modelCache": {"hostPath": "/var/cache/test-models"}}
        running.install(replicas=1, pools={"cached": cached})
        running.provide_models(models.folder())
        yield running


def model(uri, **more):
    return {"uri": uri, "servedName": "m", "dtype": "float32", "maxLength": 1024, **more}


def answer_to(oracle, folder, seed, tolerance=1e-4, after=()):
    fresh = ([(n * 37 + 11 * i) % 500 + 3 for i in range(300)] for n in range(seed, seed + 9))
    prompts = ([*after, *tokens] for tokens in fresh)
    answers = (oracle.answer(folder, prompt, 6).decided(tolerance) for prompt in prompts)
    return next(answer for answer in answers if len(answer.tokens) >= 4)


def hits_for(cluster, pod, answer, port=DECODE, tolerance=1e-4, salt=None):
    """Ask one engine, check its answer, and return the prompt tokens that the pool gave it."""

    def hits():
        metrics = cluster.metrics(pod, port)
        return total(metrics, "vllm:prompt_tokens_by_source_total", "external_kv_transfer")

    before = hits()
    with served.engine_client(cluster, pod, port) as client:
        (choice,) = client.completions.create(
            model="m",
            prompt=answer.prompt,
            max_tokens=len(answer.tokens),
            temperature=0,
            logprobs=0,
            extra_body=EXACT | {"cache_salt": salt},
        ).choices
    assert choice.token_ids == answer.tokens
    assert choice.logprobs.token_logprobs == pytest.approx(answer.logprobs, abs=tolerance)
    return hits() - before


def keep_the_master_away(cluster, name):
    """The operator mends its Deployment, so the cluster refuses the master's pods instead."""
    pods = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    masters = {"matchLabels": {contract.ROLE_LABEL: "kv-pool"}}
    policy = {
        "matchConstraints": {"resourceRules": [pods], "objectSelector": masters},
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": "no-master", "validationActions": ["Deny"]}
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "no-master"}}
    cluster.apply(
        head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )

    def is_gone():
        cluster.kubectl("delete", "pod", "-l", f"{contract.ROLE_LABEL}=kv-pool", "--grace-period=1")
        return "denied" in json.dumps(cluster.get("deployment", f"{name}-kv-pool")["status"])

    until(is_gone)


def start_from_a_download_that_is_killed(cluster, hub, name, spec):
    hub.hold(WEIGHTS)
    cluster.apply(manifest(name, spec))
    until(lambda: hub.fetched["org/llama", WEIGHTS], explain=lambda: cluster.describe(name))
    cluster.wait(name, "Ready", "Downloading")
    assert cluster.pods(name) == []
    keep_the_master_away(cluster, name)
    cluster.kill("ascend_operator.model_cache")
    cluster.wait(name, "Ready", "DownloadFailed")
    hub.release.set()
    until(
        lambda: cluster.get("ais", name)["status"]["decode"] == "1/1",
        500,
        explain=lambda: cluster.describe(name),
    )


def serve_without_the_master(cluster, name, oracle, folder):
    (first,) = cluster.role(name, "decode")
    assert hits_for(cluster, first, answer_to(oracle, folder, 400)) == 0
    assert "Starting without the pool" in cluster.kubectl("logs", first["metadata"]["name"])
    cluster.kubectl("delete", "validatingadmissionpolicybinding", "no-master")
    # The ReplicaSet would wait ever longer between its attempts.
    cluster.kubectl("delete", "replicaset", "-l", f"{contract.ROLE_LABEL}=kv-pool")


def lose_the_master(cluster, name, oracle, folder):
    first, second = cluster.role(name, "decode")
    cluster.kill("mooncake_master")
    assert hits_for(cluster, first, answer_to(oracle, folder, 10)) == 0
    seeds = iter(range(20, 400, 10))

    def shares_again():
        answer = answer_to(oracle, folder, next(seeds))
        return hits_for(cluster, first, answer) == 0 < hits_for(cluster, second, answer)

    cluster.wait(name, "KvPoolReady", "MasterReady")
    until(shares_again, 240)
    assert [each["restarts"] for each in cluster.instances(name).values()] == [0, 0]


def test_instances_share_weights_and_prefixes_and_revisions_share_no_prefix(
    cluster, oracle, tmp_path
):
    name, old, new = "shared", models.folder() / "llama", models.folder() / "llama-retrained"
    cluster.provide_claim("weights", tmp_path, "ReadWriteMany")
    # By default nothing is compiled, and there would be no compile cache to share.
    decode = {"args": [*ARGUMENTS, "--compilation-config.mode=3"]}
    spec = {"accelerator": "A2", "decode": decode, "kvPool": POOL}
    spec["model"] = model("hf://org/llama", cache={"claimName": "weights"})
    with mock_hub.in_sandbox(cluster.sandbox) as hub:
        hub.publish("org/llama", old)
        hub.publish("other/llama", new)
        start_from_a_download_that_is_killed(cluster, hub, name, spec)
        serve_without_the_master(cluster, name, oracle, old)
        compiled = sorted(tmp_path.glob("compiled/*/vllm/torch_compile_cache/*/*"))

        hub.is_down = True
        cluster.edit(name, decode={"replicas": 2})
        cluster.settle(name, 500, may_fail=False)
        assert compiled == sorted(tmp_path.glob("compiled/*/vllm/torch_compile_cache/*/*")) != []
        lose_the_master(cluster, name, oracle, old)
        first, second = cluster.role(name, "decode")
        answer = answer_to(oracle, old, 0)
        assert [hits_for(cluster, pod, answer) for pod in (first, second)] == [0, SHARED]
        # A gateway gives each tenant a salt, and the pool keeps those apart.
        salted = (first, "a"), (second, "a"), (second, "b")
        assert [hits_for(cluster, pod, answer, salt=s) for pod, s in salted] == [0, SHARED, 0]
        # What an instance computes after a hit is shared too.
        longer = answer_to(oracle, old, 1, after=answer.prompt)
        assert [hits_for(cluster, pod, longer) for pod in (second, first)] == [SHARED, 2 * SHARED]

        # One old instance stays, and with it the old weights' entries.
        hub.is_down = False
        cluster.edit(name, model={"uri": "hf://other/llama"}, rollout={"canary": {"instances": 1}})
        cluster.wait(name, "RolledOut", "Canary", 500)
    (newcomer,) = (
        p for p in cluster.pods(name) if label(p, "template") != label(first, "template")
    )
    retrained = oracle.answer(new, answer.prompt, 6).decided(1e-4)
    assert retrained.tokens != answer.tokens[: len(retrained.tokens)]
    assert hits_for(cluster, newcomer, retrained) == 0
    assert hits_for(cluster, first, answer) == SHARED
    cluster.delete(name)


@extended
def test_weights_that_are_overwritten_in_place_meet_no_old_kv(cluster, oracle, tmp_path):
    old, new = models.folder() / "llama", models.folder() / "llama-retrained"
    shutil.copytree(old, tmp_path / "model")
    cluster.provide_claim("mine", tmp_path, "ReadWriteMany")
    role = {"args": ["--max-num-batched-tokens=2048", *ARGUMENTS[1:]], "graphMode": "Eager"}
    spec = {"accelerator": "A2", "model": model("pvc://mine/model"), "kvPool": POOL}
    with serving(cluster, "mine", spec | {"prefill": role, "decode": role}) as client:
        (first,) = cluster.role("mine", "prefill")
        answer = answer_to(oracle, old, 0)
        assert [hits_for(cluster, first, answer, PREFILL) for _ in range(2)] == [0, SHARED]
        (tmp_path / "model" / WEIGHTS).unlink()
        shutil.copy(new / WEIGHTS, tmp_path / "model")
        cluster.kubectl("delete", "pod", first["metadata"]["name"])
        until(lambda: cluster.instances("mine")["prefill-0"]["restarts"])
        cluster.settle("mine", 500)
        (second,) = cluster.role("mine", "prefill")
        retrained = oracle.answer(new, answer.prompt, 6).decided(1e-4)
        assert hits_for(cluster, second, retrained, PREFILL) == 0
        # Decode still has the old weights, so it must take no KV from this prefill.
        served.assert_tokens_equal_transformers(client, "m", oracle, old, 1e-4)
        assert served.prompt_tokens(cluster, "mine")[0] == 0


@extended
def test_an_engine_without_a_cache_reads_what_its_pod_fetched_from_model_scope(cluster, oracle):
    folder = models.folder() / "llama"
    mirror = {"name": "MODELSCOPE_DOMAIN", "value": HUB_URL}
    decode = {"args": ARGUMENTS, "graphMode": "Eager", "env": [mirror]}
    spec = {"accelerator": "A2", "model": model("modelscope://org/llama"), "decode": decode}
    with mock_hub.in_sandbox(cluster.sandbox) as hub:
        hub.publish("org/llama", folder)
        with serving(cluster, "scope", spec) as client:
            served.assert_tokens_equal_transformers(client, "m", oracle, folder, 1e-4)


@extended
def test_smollm2_on_a_pools_host_path_survives_a_wiped_cache(cluster, oracle):
    decode = {"args": ARGUMENTS, "graphMode": "Eager"}
    spec = {"accelerator": "A2", "pool": "cached", "model": model(f"hf://{models.SMOL}")}
    cluster.apply(manifest("smol", spec | {"decode": decode}))
    cluster.wait("smol", "ModelCached", "Complete", 300)
    (pod,) = until(lambda: [p for p in cluster.pods("smol") if p["status"]["phase"] == "Running"])
    # Only this node can take the next pod, and its copy is gone when that pod starts.
    node = pod["spec"]["nodeName"]
    (other,) = {"a2-0", "a2-1"} - {node}
    cluster.kubectl("cordon", other)
    (copy,) = cluster.sandbox.files.data.glob(f"{node}/**/test-models/models/hf")
    shutil.rmtree(copy)
    cluster.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=1")
    cluster.settle("smol", 500)
    cluster.kubectl("uncordon", other)
    with cluster.url("smol") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        served.assert_openai_client_works(client, "m", oracle, models.folder() / "smol")
    (download,) = cluster.get("ais", "smol")["status"]["downloads"]
    assert (download["node"], download["attempt"]) == (node, 1)
    cluster.delete("smol")


@extended
@pytest.mark.parametrize(
    ("checkpoint", "tolerance", "tensor"), [("deepseek-v2", 2e-2, 1), ("llama", 1e-4, 2)]
)
def test_mla_and_tensor_parallelism(cluster, oracle, checkpoint, tolerance, tensor):
    decode = {"replicas": 2, "parallelism": {"tensor": tensor}, "graphMode": "Eager"}
    spec = {"accelerator": "A2", "model": model(f"pvc://models/{checkpoint}"), "kvPool": POOL}
    with serving(cluster, checkpoint, spec | {"decode": decode | {"args": ARGUMENTS}}):
        answer = answer_to(oracle, models.folder() / checkpoint, 0, tolerance)
        pods = cluster.role(checkpoint, "decode")
        assert [hits_for(cluster, pod, answer, DECODE, tolerance) for pod in pods] == [0, SHARED]


@extended
def test_prefill_holds_the_pool_and_still_hands_over_to_decode(cluster, oracle):
    role, folder = {"args": ARGUMENTS, "graphMode": "Eager"}, models.folder() / "llama"
    spec = {"accelerator": "A2", "model": model("pvc://models/llama"), "kvPool": POOL}
    with serving(
        cluster, "pd", spec | {"prefill": role | {"replicas": 2}, "decode": role}
    ) as client:
        # The second time, the longest prompt's prefix is in the pool.
        for _ in range(2):
            served.assert_tokens_equal_transformers(client, "m", oracle, folder, 1e-4)
        prefills = [cluster.metrics(pod, PREFILL) for pod in cluster.role("pd", "prefill")]
        sources = "vllm:prompt_tokens_by_source_total"
        assert sum(total(each, sources, "external_kv_transfer") for each in prefills) == SHARED
        assert served.prompt_tokens(cluster, "pd")[1] == 0
