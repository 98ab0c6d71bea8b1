# DeepSeek-V4-Flash W8A8 on two A3 nodes: one reads prompts, and one generates.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-v4-flash}
spec:
  accelerator: A3
  model: {uri: "pvc://models/DeepSeek-V4-Flash-0731-W8A8", servedName: dsv4, maxLength: 512000,
          quantization: ascend, trustRemoteCode: true}
  kvTransfer: {connector: MooncakeHybridConnector}
  prefill:
    parallelism: {data: 2, prefillContext: 8, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=deepseek_v4, --reasoning-parser=deepseek_v4,
           --tokenizer-mode=deepseek_v4, --max-num-seqs=16, --max-num-batched-tokens=16384,
           --gpu-memory-utilization=0.94, --block-size=32, --no-disable-hybrid-kv-cache-manager,
           --attention-config.indexer_kv_dtype=int8,
           &load '--model-loader-extra-config={"enable_multithread_load": true, "num_threads": 128}',
           '--speculative-config={"method": "dspark", "num_speculative_tokens": 5,
            "enforce_eager": true}',
           '--additional-config={"enable_cpu_binding": true, "enable_fused_mc2": 1}']
    env: [{name: HCCL_BUFFSIZE, value: "1800"}, &connect {name: HCCL_CONNECT_TIMEOUT, value: "120"},
          &execute {name: HCCL_EXEC_TIMEOUT, value: "3600"},
          &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV},
          &threads {name: OMP_NUM_THREADS, value: "10"}, &bind {name: OMP_PROC_BIND, value: "false"},
          &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"},
          &queue {name: TASK_QUEUE_ENABLE, value: "1"},
          &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}]
  decode:
    parallelism: {data: 16, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=deepseek_v4, --reasoning-parser=deepseek_v4,
           --tokenizer-mode=deepseek_v4, --max-num-seqs=60, --max-num-batched-tokens=480,
           --gpu-memory-utilization=0.95, --block-size=32, --no-disable-hybrid-kv-cache-manager,
           --attention-config.indexer_kv_dtype=int8, --no-enable-prefix-caching, --async-scheduling,
           *load, '--speculative-config={"method": "dspark", "num_speculative_tokens": 5}',
           '--additional-config={"enable_cpu_binding": true, "multistream_overlap_shared_expert": true,
            "scheduler_config": {"recompute_scheduler_enable": true},
            "ascend_compilation_config": {"enable_npugraph_ex": true, "enable_static_kernel": false}}']
    env: [{name: HCCL_BUFFSIZE, value: "2400"}, *connect, *execute, *expansion, *threads, *bind,
          *allocator, *queue, *step]
