# DeepSeek-R1 W8A8 on four A3 nodes, with the pull connector in place of the layerwise one.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-r1}
spec:
  accelerator: A3
  model:
    uri: pvc://models/DeepSeek-R1-W8A8
    servedName: ds_r1
    maxLength: 40000
    quantization: ascend
    trustRemoteCode: true
  prefill:
    replicas: 2
    parallelism: {data: 2, tensor: 8, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=8,
           --max-num-batched-tokens=16384, --gpu-memory-utilization=0.9,
           &mtp '--speculative-config={"method": "deepseek_mtp", "num_speculative_tokens": 1}',
           '--additional-config={"enable_shared_expert_dp": true}']
    env:
      - {name: HCCL_BUFFSIZE, value: "256"}
      - &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - &threads {name: OMP_NUM_THREADS, value: "10"}
      - &bind {name: OMP_PROC_BIND, value: "false"}
      - &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - &queue {name: TASK_QUEUE_ENABLE, value: "1"}
  decode:
    parallelism: {data: 32, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=40,
           --max-num-batched-tokens=256, --gpu-memory-utilization=0.94, *mtp,
           '--additional-config={"recompute_scheduler_enable": true,
            "multistream_overlap_shared_expert": true,
            "finegrained_tp_config": {"lmhead_tensor_parallel_size": 16}}']
    env: [{name: HCCL_BUFFSIZE, value: "600"}, *expansion, *threads, *bind, *allocator, *queue]
