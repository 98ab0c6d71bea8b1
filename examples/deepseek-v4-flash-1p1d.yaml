# DeepSeek-V4-Flash W8A8 on two A3 nodes, with the connector for its compressed cache.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: deepseek-v4-flash}
spec:
  accelerator: A3
  runtime: {release: 0.30.0rc2}
  model: {uri: "pvc://models/DeepSeek-V4-Flash-W8A8", servedName: dsv4, maxLength: 1048576,
          quantization: ascend, trustRemoteCode: true}
  kvTransfer: {connector: MooncakeHybridConnector}
  prefill:
    parallelism: {data: 4, tensor: 4, expert: true}
    args: [--seed=1024, --max-num-seqs=16, --max-num-batched-tokens=8192, --block-size=32,
           --gpu-memory-utilization=0.9, --no-disable-hybrid-kv-cache-manager,
           --attention-config.indexer_kv_dtype=int8, --tokenizer-mode=deepseek_v4,
           --enable-auto-tool-choice, --tool-call-parser=deepseek_v4, --reasoning-parser=deepseek_v4,
           &load '--model-loader-extra-config={"enable_multithread_load": true, "num_threads": 128}',
           &mtp '--speculative-config={"method": "mtp", "num_speculative_tokens": 1,
            "enforce_eager": true}',
           '--additional-config={"enable_cpu_binding": true, "enable_shared_expert_dp": true,
            "enable_dsa_cp": true}']
    env: [{name: HCCL_BUFFSIZE, value: "2560"}, {name: HCCL_CONNECT_TIMEOUT, value: "120"},
          &execute {name: HCCL_EXEC_TIMEOUT, value: "204"},
          &expansion {name: HCCL_OP_EXPANSION_MODE, value: AIV},
          &threads {name: OMP_NUM_THREADS, value: "10"}, &bind {name: OMP_PROC_BIND, value: "false"},
          &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"},
          &queue {name: TASK_QUEUE_ENABLE, value: "1"},
          &step {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: "30000"}]
  decode:
    parallelism: {data: 16, expert: true}
    args: [--seed=1024, --max-num-seqs=60, --max-num-batched-tokens=120, --block-size=32, *load, *mtp,
           --gpu-memory-utilization=0.9, --no-disable-hybrid-kv-cache-manager,
           --attention-config.indexer_kv_dtype=int8, --tokenizer-mode=deepseek_v4,
           --enable-auto-tool-choice, --tool-call-parser=deepseek_v4, --reasoning-parser=deepseek_v4,
           --no-enable-prefix-caching, '--additional-config={"enable_cpu_binding": true,
            "multistream_overlap_shared_expert": true, "recompute_scheduler_enable": true,
            "ascend_compilation_config": {"enable_npugraph_ex": true, "enable_static_kernel": false}}']
    env: [{name: HCCL_BUFFSIZE, value: "1024"}, {name: HCCL_CONNECT_TIMEOUT, value: "1200"},
          *execute, *expansion, *threads, *bind, *allocator, *queue, *step]
