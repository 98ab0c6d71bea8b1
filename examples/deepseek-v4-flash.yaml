# DeepSeek-V4-Flash W8A8 on one A3 node, with the checkpoint's own DSpark draft.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-v4-flash}
spec:
  accelerator: A3
  model:
    uri: pvc://models/DeepSeek-V4-Flash-0731-W8A8
    servedName: dsv4
    maxLength: 1048576
    quantization: ascend
  decode:
    parallelism: {data: 4, prefillContext: 4, expert: true}
    args:
      - --tokenizer-mode=deepseek_v4
      - --enable-auto-tool-choice
      - --tool-call-parser=deepseek_v4
      - --reasoning-parser=deepseek_v4
      - --max-num-seqs=64
      - --max-num-batched-tokens=10240
      - --gpu-memory-utilization=0.9
      - --block-size=32
      - --attention-config.indexer_kv_dtype=int8
      - '--model-loader-extra-config={"enable_multithread_load": true, "num_threads": 128}'
      - '--speculative-config={"method": "dspark", "num_speculative_tokens": 7,
        "enforce_eager": true}'
      - '--additional-config={"enable_cpu_binding": true, "multistream_overlap_shared_expert": true,
        "ascend_compilation_config": {"enable_npugraph_ex": true, "enable_static_kernel": false}}'
    env:
      - {name: HCCL_BUFFSIZE, value: "2400"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - {name: TASK_QUEUE_ENABLE, value: "1"}
      - {name: OMP_NUM_THREADS, value: "10"}
      - {name: OMP_PROC_BIND, value: "false"}
