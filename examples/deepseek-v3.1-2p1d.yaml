# DeepSeek-V3.1 W8A8 on four A3 nodes: two prefill instances, and one decode instance over two nodes.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-v31}
spec:
  accelerator: A3
  model:
    uri: pvc://models/DeepSeek-V3.1-Terminus-W8A8
    maxLength: 40000
    quantization: ascend
    trustRemoteCode: true
  prefill:
    replicas: 2
    parallelism: {data: 2, tensor: 8, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=8,
           --max-num-batched-tokens=8192, --gpu-memory-utilization=0.9,
           &mtp '--speculative-config={"method": "deepseek_mtp", "num_speculative_tokens": 1}',
           '--additional-config={"enable_shared_expert_dp": true, "enable_mlapo": true,
            "recompute_scheduler_enable": true}']
    env:
      - {name: HCCL_BUFFSIZE, value: "256"}
      - &connect {name: HCCL_CONNECT_TIMEOUT, value: "400"}
      - &execute {name: HCCL_EXEC_TIMEOUT, value: "204"}
      - &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - &flush {name: ASCEND_LOG_DEVICE_FLUSH_TIMEOUT, value: "0"}
      - &threads {name: OMP_NUM_THREADS, value: "10"}
      - &bind {name: OMP_PROC_BIND, value: "false"}
      - &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - &queue {name: TASK_QUEUE_ENABLE, value: "1"}
      - &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}
  decode:
    parallelism: {data: 32, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=40,
           --max-num-batched-tokens=256, --gpu-memory-utilization=0.94, *mtp,
           '--additional-config={"recompute_scheduler_enable": true, "enable_mlapo": true,
            "multistream_overlap_shared_expert": true,
            "finegrained_tp_config": {"lmhead_tensor_parallel_size": 8}}']
    env: [{name: HCCL_BUFFSIZE, value: "1200"}, *connect, *execute, *expansion, *flush, *threads,
          *bind, *allocator, *queue, *step]
