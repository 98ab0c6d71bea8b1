# GLM-5.2 W4A8C8 with a million tokens of context on one A3 node, by decode context parallelism.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: glm-52}
spec:
  accelerator: A3
  runtime: {release: 0.30.0rc2}
  model:
    uri: pvc://models/GLM-5.2-W4A8C8
    servedName: glm-52
    maxLength: 1024000
    quantization: ascend
  decode:
    parallelism: {tensor: 16, decodeContext: 16, expert: true}
    args:
      - --seed=1024
      - --max-num-seqs=32
      - --max-num-batched-tokens=16384
      - --gpu-memory-utilization=0.8
      - --cp-kv-cache-interleave-size=128
      - --kv-cache-dtype=int8
      - --attention-config.indexer_kv_dtype=int8
      - --safetensors-load-strategy=prefetch
      - '--compilation-config={"cudagraph_capture_sizes": [4, 16, 128]}'
      - '--speculative-config={"method": "deepseek_mtp", "num_speculative_tokens": 3,
        "enforce_eager": true}'
      - '--additional-config={"enable_flashcomm1": true, "enable_dsa_cp": true,
        "multistream_overlap_shared_expert": true, "enable_mc2_hierarchy_comm": false,
        "enable_cpu_binding": true, "recompute_scheduler_enable": false, "weight_nz_mode": 1,
        "ascend_compilation_config": {"enable_npugraph_ex": true, "enable_static_kernel": false,
        "fuse_muls_add": true}}'
    env:
      - {name: HCCL_BUFFSIZE, value: "768"}
      - {name: HCCL_OP_EXPANSION_MODE, value: AIV}
      - {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}
