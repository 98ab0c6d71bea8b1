# Kimi-K2.5 W4A8 on four A3 nodes, speculating with an EAGLE-3 draft model.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: kimi-k25}
spec:
  accelerator: A3
  model:
    uri: pvc://models/Kimi-K2.5-W4A8
    draftUri: pvc://models/kimi-k2.5-eagle3
    servedName: kimi_k25
    maxLength: 32768
    quantization: ascend
    trustRemoteCode: true
  prefill:
    replicas: 2
    parallelism: {data: 2, tensor: 8, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=8, --mm-encoder-tp-mode=data,
           --max-num-batched-tokens=16384, --gpu-memory-utilization=0.8,
           --enable-auto-tool-choice, --tool-call-parser=kimi_k2, --reasoning-parser=kimi_k2,
           '--speculative-config={"method": "eagle3", "num_speculative_tokens": 1}',
           '--additional-config={"recompute_scheduler_enable": true}']
    env:
      - {name: HCCL_BUFFSIZE, value: "256"}
      - &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - &threads {name: OMP_NUM_THREADS, value: "1"}
      - &bind {name: OMP_PROC_BIND, value: "false"}
      - &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - &queue {name: TASK_QUEUE_ENABLE, value: "1"}
      - &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}
  decode:
    parallelism: {data: 32, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=48,
           --max-num-batched-tokens=256, --gpu-memory-utilization=0.95,
           --enable-auto-tool-choice, --tool-call-parser=kimi_k2, --reasoning-parser=kimi_k2,
           '--speculative-config={"method": "eagle3", "num_speculative_tokens": 3}',
           '--additional-config={"recompute_scheduler_enable": true, "enable_mlapo": true,
            "multistream_overlap_shared_expert": false}']
    env: [*expansion, *threads, *bind, *allocator, *queue, *step]
