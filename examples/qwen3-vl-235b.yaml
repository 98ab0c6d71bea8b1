# Qwen3-VL-235B in bfloat16 on two A3 nodes, one for each role.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen3-vl-235b}
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3-VL-235B-A22B-Instruct
    maxLength: 8192
    trustRemoteCode: true
  prefill:
    parallelism: {data: 2, tensor: 8, expert: true}
    args: &args [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=32,
                 --max-num-batched-tokens=8192, --gpu-memory-utilization=0.9]
    env: &env
      - {name: HCCL_BUFFSIZE, value: "1024"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - {name: OMP_NUM_THREADS, value: "1"}
      - {name: OMP_PROC_BIND, value: "false"}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - {name: TASK_QUEUE_ENABLE, value: "1"}
  decode:
    parallelism: {data: 4, tensor: 4, expert: true}
    args: *args
    env: *env
