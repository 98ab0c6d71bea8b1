# GLM-5.2 or GLM-5.3, W8A8C8, on four A3 nodes: two read prompts, and two generate.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: glm-52}
spec:
  accelerator: A3
  model: {uri: "pvc://models/GLM-5.2-W8A8C8", servedName: glm5, maxLength: 135000,
          quantization: ascend, trustRemoteCode: true}
  kvTransfer: {extraConfig: {use_ascend_direct: true}}
  prefill:
    parallelism: {pipeline: 2, prefillContext: 16, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=glm47, --reasoning-parser=glm47,
           --max-num-seqs=64, --max-num-batched-tokens=16384, --gpu-memory-utilization=0.92,
           --enable-chunked-prefill, --enable-prefix-caching, --async-scheduling,
           --kv-cache-dtype=int8, --attention-config.indexer_kv_dtype=int8,
           --safetensors-load-strategy=prefetch, '--speculative-config={"method": "mtp",
            "num_speculative_tokens": 1, "enforce_eager": true}',
           '--additional-config={"enable_fused_mc2": 2, "enable_flashcomm1": true,
            "enable_shared_expert_dp": true}']
    env: [{name: HCCL_BUFFSIZE, value: "512"}, {name: VLLM_PP_LAYER_PARTITION, value: "41,37"},
          &layout {name: VLLM_KV_CACHE_LAYOUT, value: HND}, &hash {name: PYTHONHASHSEED, value: "0"},
          &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV},
          &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"},
          &init {name: ACL_OP_INIT_MODE, value: "1"}, &mc {name: MC_TRANSFER_TIMEOUT, value: "120"},
          &transfer {name: ASCEND_TRANSFER_TIMEOUT, value: "10000"},
          &connect {name: HCCL_CONNECT_TIMEOUT, value: "1800"},
          &execute {name: HCCL_EXEC_TIMEOUT, value: "3600"},
          &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}]
  decode:
    parallelism: {data: 16, tensor: 2, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=glm47, --reasoning-parser=glm47,
           --max-num-seqs=48, --max-num-batched-tokens=288, --gpu-memory-utilization=0.92,
           --enable-chunked-prefill, --enable-prefix-caching, --async-scheduling,
           --kv-cache-dtype=int8, --attention-config.indexer_kv_dtype=int8,
           --safetensors-load-strategy=prefetch, '--speculative-config={"method": "mtp",
            "num_speculative_tokens": 5, "enforce_eager": true}',
           '--additional-config={"enable_fused_mc2": 2, "enable_shared_expert_dp": true,
            "scheduler_config": {"recompute_scheduler_enable": true}}']
    env: [{name: HCCL_BUFFSIZE, value: "1024"}, *layout, *hash, *expansion, *allocator, *init, *mc,
          *transfer, *connect, *execute, *step]
