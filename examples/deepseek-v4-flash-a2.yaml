# DeepSeek-V4-Flash W8A8 on one A2 node, with the checkpoint's own DSpark draft.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-v4-flash}
spec:
  accelerator: A2
  model:
    uri: pvc://models/DeepSeek-V4-Flash-0731-W8A8
    servedName: dsv4
    maxLength: 800000
    quantization: ascend
  decode:
    parallelism: {tensor: 8, expert: true}
    args:
      - --tokenizer-mode=deepseek_v4
      - --enable-auto-tool-choice
      - --tool-call-parser=deepseek_v4
      - --reasoning-parser=deepseek_v4
      - --max-num-seqs=32
      - --max-num-batched-tokens=8192
      - --gpu-memory-utilization=0.9
      - --block-size=128
      - --attention-config.indexer_kv_dtype=int8
      - '--model-loader-extra-config={"enable_multithread_load": true, "num_threads": 128}'
      - '--speculative-config={"method": "dspark", "num_speculative_tokens": 7,
        "enforce_eager": true}'
      - --no-disable-hybrid-kv-cache-manager
    env:
      - {name: HCCL_BUFFSIZE, value: "1024"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - {name: TASK_QUEUE_ENABLE, value: "1"}
      - {name: OMP_NUM_THREADS, value: "10"}
