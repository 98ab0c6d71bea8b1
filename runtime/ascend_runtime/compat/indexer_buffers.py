"""Have the indexer keep one set of metadata buffers for each micro-batch.

Holds for: vllm-ascend 0.35.0rc1.
Why: it allocates a lasting set for each address at which a slot mapping starts. The second
micro-batch's starts wherever the step was cut, so device memory would go with each new size.
Remove when: the indexer's metadata builder keys its buffers by the micro-batch.
"""

from typing import Any

from vllm_ascend.attention.indexer import AscendSFAIndexerMetadataBuilder


def _key(common_metadata: Any) -> int:
    # The whole batch and each of its halves keep their queries' bounds at one address.
    address: int = common_metadata.query_start_loc.data_ptr()
    return address


def bound(attn_groups: list[list[Any]]) -> None:
    """Change the key in the indexers' builders among these groups."""
    for group in (group for groups in attn_groups for group in groups):
        for builder in group.metadata_builders:
            if isinstance(builder, AscendSFAIndexerMetadataBuilder):
                vars(builder)["_metadata_buffer_key"] = _key
