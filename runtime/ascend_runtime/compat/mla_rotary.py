"""Give each micro-batch its own MLA rotary angles.

Holds for: vllm-ascend 0.35.0rc1.
Why: the metadata of decode and of sparse attention holds views of one global pair of buffers, so
building the second micro-batch silently overwrites the first one's positions.
Remove when: `get_cos_and_sin_mla` keeps a pair of buffers for each micro-batch.
"""

from typing import Any

import torch
from vllm_ascend.attention.indexer import AscendSFAIndexerMetadata
from vllm_ascend.attention.mla_v1 import AscendMLAMetadata
from vllm_ascend.attention.sfa_v1 import AscendSFAMetadata
from vllm_ascend.ops import rotary_embedding

_SPARSE = (AscendSFAMetadata, AscendSFAIndexerMetadata)


class Buffers:
    """One lasting pair for each micro-batch, since a graph keeps their addresses."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def unshare(self, metadata_by_layer: dict[str, Any], half: int) -> None:
        """Move the angles of the metadata just built into this half's pair."""
        for metadata in {id(shared): shared for shared in metadata_by_layer.values()}.values():
            holder: Any = metadata if isinstance(metadata, _SPARSE) else None
            if isinstance(metadata, AscendMLAMetadata):
                holder = metadata.decode
            if holder is not None:
                if half not in self._pairs:
                    whole: Any = rotary_embedding._cos_mla
                    self._pairs[half] = torch.zeros_like(whole), torch.zeros_like(whole)
                # A padded replay has only its real rows here.
                (cos, sin), rows = self._pairs[half], holder.cos.shape[0]
                holder.cos, holder.sin = cos[:rows].copy_(holder.cos), sin[:rows].copy_(holder.sin)
