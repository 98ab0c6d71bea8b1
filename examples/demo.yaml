# A small chat model through prefill, decode and FFN pods, with dual-batch overlap and graphs.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata:
  name: demo
spec:
  accelerator: A2
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 2048
    dtype: float32  # quickest on the emulated NPU; leave it out on hardware
  prefill:
    args: [--max-num-batched-tokens=256, --max-num-seqs=8]
  decode:
    args: [--max-num-batched-tokens=64, --max-num-seqs=2]
    graphMode: FullDecodeOnly
    dbo: {enabled: true, decodeTokenThreshold: 2, prefillTokenThreshold: 2}
  ffn: {connector: P2P}
