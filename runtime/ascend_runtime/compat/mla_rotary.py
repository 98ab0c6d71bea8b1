"""Give each micro-batch its own MLA rotary angles.

Holds for: vllm-ascend 0.30.0rc2.
Why: decode metadata holds views of one global pair of buffers, so building the second
micro-batch silently overwrites the first one's positions.
Remove when: `get_cos_and_sin_mla` keeps a pair of buffers for each micro-batch.
"""

from typing import Any

from vllm_ascend.attention.mla_v1 import AscendMLAMetadata


def unshare(metadata_by_layer: dict[str, Any]) -> None:
    for metadata in {id(shared): shared for shared in metadata_by_layer.values()}.values():
        if isinstance(metadata, AscendMLAMetadata) and (decode := metadata.decode) is not None:
            decode.cos, decode.sin = decode.cos.clone(), decode.sin.clone()
