# Qwen3.5-397B-A17B W8A8 on one A3 node.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen35-397b}
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3.5-397B-A17B-W8A8
    servedName: qwen3.5
    maxLength: 133000
    quantization: ascend
    trustRemoteCode: true
  decode:
    parallelism: {tensor: 16, expert: true}
    args:
      - --enable-auto-tool-choice
      - --tool-call-parser=qwen3_coder
      - --reasoning-parser=qwen3
      - --max-num-seqs=128
      - --max-num-batched-tokens=16384
      - --gpu-memory-utilization=0.9
      - --enable-prefix-caching
      - '--speculative-config={"method": "qwen3_5_mtp", "num_speculative_tokens": 3,
        "enforce_eager": true}'
      - '--additional-config={"enable_cpu_binding": true, "enable_fused_mc2": 1,
        "enable_flashcomm1": true}'
    env:
      - {name: HCCL_BUFFSIZE, value: "1024"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
