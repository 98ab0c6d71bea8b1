"""MiniMax-M3's example in miniature: a pipeline of tensor ranks hands over to tensor ranks."""

import random

from ascend_sandbox.cluster.layout import Settings
from tests.cluster import miniature, served
from tests.cluster.cluster import Cluster
from tests.support import models
from tests.support.marks import extended

NAME, CHECKPOINT = "minimax-m3", "minimax-m3-w8a8"


def spec():
    shrunk = miniature.spec_of("minimax-m3-1p1d", CHECKPOINT)
    shrunk["model"] |= {"draftUri": "pvc://models/minimax-m3-dspark", "maxLength": 2048}
    shrunk["kvTransfer"]["extraConfig"]["prefill"]["pp_layer_partition"] = "2,1"
    for role in ("prefill", "decode"):
        # The tiny checkpoint has no image processor.
        shrunk[role]["args"].append("--language-model-only")
    # Each chunk of a prompt is then one block, as CANN's indexer needs to agree with transformers.
    shrunk["prefill"]["args"].append("--long-prefill-token-threshold=128")
    return shrunk


@extended
def test_decode_gets_the_keys_and_the_index_of_a_sparse_prompt(oracle):
    folder, pick = models.folder() / CHECKPOINT, random.Random(1)
    long = [pick.randrange(3, 512) for _ in range(1300)]
    with Cluster.running("minimax", Settings(nodes=("A3",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())
        with served.serving(cluster, NAME, spec()) as client:
            short = served.assert_tokens_agree_with_quantised_transformers(
                client, NAME, oracle, folder
            )
            (choice,) = client.completions.create(
                model=NAME,
                prompt=long,
                max_tokens=16,
                temperature=0,
                logprobs=0,
                extra_body=served.EXACT,
            ).choices
            verdict = oracle.judge(
                folder, [(long, choice.token_ids, choice.logprobs.token_logprobs)]
            )
            print(verdict)
            assert verdict.agrees_within_w8a8_rounding
            prompts = len(long) + sum(len(prompt) for prompt, _, _ in short)
            assert served.prompt_tokens(cluster, NAME) == (prompts, 0)
            metrics = cluster.metrics(cluster.role(NAME, "decode")[0], served.DECODE)
            assert served.total(metrics, "vllm:spec_decode_num_accepted_tokens_total") > 0
