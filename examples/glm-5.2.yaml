# GLM-5.2 or GLM-5.3, W8A8C8, on one A3 node. That leaves room for 32K tokens of context.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: glm-52}
spec:
  accelerator: A3
  model:
    uri: pvc://models/GLM-5.2-W8A8C8
    servedName: glm
    maxLength: 32768
    quantization: ascend
    trustRemoteCode: true
  decode:
    parallelism: {tensor: 16, expert: true}
    args:
      - --enable-auto-tool-choice
      - --tool-call-parser=glm47
      - --reasoning-parser=glm47
      - --max-num-seqs=12
      - --max-num-batched-tokens=8192
      - --gpu-memory-utilization=0.92
      - --kv-cache-dtype=int8
      - --attention-config.indexer_kv_dtype=int8
      - '--speculative-config={"method": "deepseek_mtp", "num_speculative_tokens": 3,
        "enforce_eager": true}'
      - '--additional-config={"enable_balance_scheduling": true, "enable_flashcomm1": true,
        "multistream_overlap_shared_expert": true}'
    env:
      - {name: HCCL_BUFFSIZE, value: "200"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
