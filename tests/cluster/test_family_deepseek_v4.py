"""DeepSeek-V4-Flash's example in miniature, with DSpark, context parallelism and fused MC2."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_sandbox.cluster.layout import Settings
from tests.cluster import miniature
from tests.cluster.cluster import Cluster
from tests.cluster.served import DECODE, EXACT, serving, total
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

NAME, CHECKPOINT = "deepseek-v4-flash-1p1d", "deepseek-v4-dspark-w8a8"
# The indexer must choose from 52 tokens on. The second prompt leaves decode to complete an entry
# of 128 tokens from the states that it received, and the last takes prefill two steps.
LENGTHS = (6, 123, 75, 270)


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("deepseek-v4", Settings(nodes=("A3",))) as running:
        running.install(replicas=1)
        running.provide_models(models.folder())
        yield running


def test_prefill_and_decode_agree_with_transformers(cluster, oracle):
    pick = random.Random(1)
    prompts = [[pick.randrange(3, 512) for _ in range(length)] for length in LENGTHS]
    with serving(cluster, NAME, miniature.spec_of(NAME, CHECKPOINT)) as client:

        def ask(prompt):
            (choice,) = client.completions.create(
                model="dsv4",
                prompt=prompt,
                max_tokens=10,
                temperature=0,
                logprobs=0,
                extra_body=EXACT,
            ).choices
            return prompt, choice.token_ids, choice.logprobs.token_logprobs

        with ThreadPoolExecutor(len(prompts)) as pool:
            verdict = oracle.judge(models.folder() / CHECKPOINT, list(pool.map(ask, prompts)))
        assert len(verdict.errors) == 40 and verdict.agrees_beside_an_int8_indexer, verdict
        (pod,) = cluster.role(NAME, "decode")
        # Each rank has its own port, and labels every sample with its number.
        decode = cluster.metrics(pod, DECODE) | cluster.metrics(pod, DECODE + 1)
        # The connector has decode compute each prompt's last token again.
        received = total(decode, "vllm:prompt_tokens_by_source_total", "external_kv_transfer")
        assert received == sum(LENGTHS) - len(LENGTHS)
        assert total(decode, "vllm:spec_decode_num_accepted_tokens_total") > 0
        log = cluster.kubectl("logs", pod["metadata"]["name"], "-c", "engine")
        assert "ACL graph replay is active" in log
        assert [each["restarts"] for each in cluster.instances(NAME).values()] == [0, 0]
