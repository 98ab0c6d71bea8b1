# Qwen3-235B W8A8 on three A3 nodes, with dynamic expert load balancing on decode.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen3-235b}
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3-235B-A22B-W8A8
    maxLength: 36864
    quantization: ascend
    trustRemoteCode: true
  kvTransfer: {extraConfig: {use_ascend_direct: true}}
  prefill:
    parallelism: {data: 2, tensor: 8, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --enable-chunked-prefill, --max-num-seqs=16,
           --max-num-batched-tokens=16384, --gpu-memory-utilization=0.9,
           '--additional-config={"enable_flashcomm1": true, "ascend_compilation_config":
            {"enable_npugraph_ex": true, "enable_static_kernel": true}}']
    env:
      - {name: HCCL_BUFFSIZE, value: "256"}
      - &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
      - &timeout {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}
  decode:
    parallelism: {data: 32, expert: true}
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-seqs=15,
           --max-num-batched-tokens=4096, --gpu-memory-utilization=0.9,
           '--additional-config={"ascend_compilation_config":
            {"enable_npugraph_ex": true, "enable_static_kernel": true},
            "finegrained_tp_config": {"lmhead_tensor_parallel_size": 8}}',
           --enable-eplb, '--eplb-config={"window_size": 4000, "step_interval": 4200,
            "num_redundant_experts": 0, "use_async": true}']
    env: [*expansion, *allocator, *timeout, {name: HCCL_BUFFSIZE, value: "1024"}]
