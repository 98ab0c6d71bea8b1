# Qwen3.5-27B or Qwen3.6-27B, W8A8, on two devices of an A3 node.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen35-27b}
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3.5-27B-W8A8
    servedName: qwen3.5
    maxLength: 133120
    dtype: bfloat16
    quantization: ascend
    trustRemoteCode: true
  decode:
    parallelism: {tensor: 2}
    args:
      - --enable-auto-tool-choice
      - --tool-call-parser=qwen3_coder
      - --reasoning-parser=qwen3
      - --max-num-seqs=32
      - --max-num-batched-tokens=16384
      - --gpu-memory-utilization=0.85
      - --mm-encoder-tp-mode=data
      - --mm-processor-cache-gb=0
      - --mm-processor-cache-type=shm
      - '--speculative-config={"method": "qwen3_5_mtp", "num_speculative_tokens": 3}'
      - '--compilation-config={"cudagraph_capture_sizes": [1, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40,
        44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92, 96, 100, 104, 108, 112, 116, 120, 124,
        128]}'
      - '--additional-config={"enable_cpu_binding": true}'
    env:
      - {name: HCCL_BUFFSIZE, value: "512"}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
