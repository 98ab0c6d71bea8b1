# Qwen3.5-397B-A17B W4A8 on one A3 node: eight devices read prompts, and eight generate.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen35-397b}
spec:
  accelerator: A3
  model: {uri: "pvc://models/Qwen3.5-397B-A17B-W4A8", servedName: qwen3.5, maxLength: 133120,
          quantization: ascend, trustRemoteCode: true}
  prefill:
    parallelism: {tensor: 8, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=qwen3_coder, --reasoning-parser=qwen3,
           --max-num-seqs=64, --max-num-batched-tokens=20480, --gpu-memory-utilization=0.9,
           --enable-prefix-caching, --async-scheduling, --no-disable-hybrid-kv-cache-manager,
           --mm-encoder-tp-mode=data, --mm-processor-cache-gb=0,
           &mtp '--speculative-config={"method": "qwen3_5_mtp", "num_speculative_tokens": 3}',
           '--additional-config={"enable_flashcomm1": true, "enable_fused_mc2": 2, "weight_nz_mode": 1,
            "enable_shared_expert_dp": true, "multistream_overlap_shared_expert": false,
            "enable_cpu_binding": true, "scheduler_config": {"recompute_scheduler_enable": false},
            "ascend_compilation_config": {"enable_npugraph_ex": false, "enable_static_kernel": false}}']
    env: [&buffer {name: HCCL_BUFFSIZE, value: "1024"},
          &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV},
          &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}]
  decode:
    parallelism: {data: 2, tensor: 4, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=qwen3_coder, --reasoning-parser=qwen3,
           --max-num-seqs=100, --max-num-batched-tokens=300, --gpu-memory-utilization=0.9,
           --enable-prefix-caching, --async-scheduling, --no-disable-hybrid-kv-cache-manager,
           --mm-encoder-tp-mode=data, --mm-processor-cache-gb=0, *mtp,
           '--additional-config={"enable_flashcomm1": true, "enable_fused_mc2": 2, "weight_nz_mode": 1,
            "enable_shared_expert_dp": true, "multistream_overlap_shared_expert": false,
            "enable_cpu_binding": true, "scheduler_config": {"recompute_scheduler_enable": true},
            "ascend_compilation_config": {"enable_npugraph_ex": true, "enable_static_kernel": false}}']
    env: [*buffer, *expansion, *step, {name: VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS, value: "0"}]
