"""Let a decoder attend to all of its encoder's output, as Whisper's must.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: Ascend knows cross-attention by a `CrossAttentionSpec`, which nothing makes any more. So it
takes the decoder's length for the encoder's, and silently transcribes the first few frames.
Remove when: `bridge_attention_layout` returns that class, or Ascend stops asking for it.
"""

from typing import Any


def install() -> None:
    """Keep the lengths that vLLM's cross-attention builder has put in place of the decoder's."""
    from vllm_ascend.attention import attention_v1

    select = attention_v1._select_seq_lens

    def select_seq_lens(metadata: Any, **options: Any) -> Any:
        is_cross_attention = metadata.seq_lens is metadata.encoder_seq_lens
        return metadata.seq_lens if is_cross_attention else select(metadata, **options)

    attention_v1._select_seq_lens = select_seq_lens  # type: ignore[assignment, unused-ignore]
