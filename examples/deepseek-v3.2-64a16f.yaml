# 64 attention and 16 FFN devices on five A3 nodes, with dual-batch overlap. The published layout
# for DeepSeek-V3.2, eager, and without the settings that only made it a benchmark.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-64a16f}
spec:
  accelerator: A3
  model:
    uri: pvc://models/DeepSeek-V3.2-W8A8
    maxLength: 18432
    quantization: ascend
    trustRemoteCode: true
  decode:
    parallelism: {data: 64, expert: true}
    dbo: {enabled: true, decodeTokenThreshold: 2, prefillTokenThreshold: 12}
    args: [--seed=1024, --no-enable-prefix-caching, --async-scheduling, --max-num-seqs=28,
           --max-num-batched-tokens=28, --gpu-memory-utilization=0.93,
           --tokenizer-mode=deepseek_v32, --reasoning-parser=deepseek_v3]
    env:
      - {name: HCCL_BUFFSIZE, value: "512"}
      - &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
  ffn:
    connector: CAMP2P
    parallelism: {data: 16, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --gpu-memory-utilization=0.93]
    env: [{name: HCCL_BUFFSIZE, value: "2048"}, *expansion, *allocator]
