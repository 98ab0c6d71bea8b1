"""GLM-5.2's example in miniature, with each kind of parallelism that it has."""

from ascend_sandbox.cluster.layout import Settings
from tests.cluster import miniature, served
from tests.cluster.cluster import Cluster
from tests.support import models
from tests.support.marks import extended


@extended  # test_serving.py serves it in CI, with fewer workers.
def test_a_pipeline_of_context_ranks_hands_over_to_tensor_ranks(oracle):
    """The second stage's only layer has no indexer, so its indices come from the first stage."""
    name, checkpoint = "glm", "glm-5.2-w8a8"
    with Cluster.running("glm", Settings(nodes=("A3",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())
        with served.serving(cluster, name, miniature.spec_of("glm-5.2-1p1d", checkpoint)) as client:
            completions = served.assert_tokens_agree_with_quantised_transformers(
                client, "glm5", oracle, models.folder() / checkpoint
            )
            prompts = sum(len(prompt) for prompt, _, _ in completions)
            assert served.prompt_tokens(cluster, name) == (prompts, 0)
            metrics = cluster.metrics(cluster.role(name, "decode")[0], served.DECODE)
            assert served.total(metrics, "vllm:spec_decode_num_accepted_tokens_total") > 0
