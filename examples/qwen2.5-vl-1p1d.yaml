# Image chat through one prefill and one decode device of an A2 node.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen25-vl}
spec:
  accelerator: A2
  model:
    uri: pvc://models/Qwen2.5-VL-7B-Instruct
    servedName: qwen25vl
    maxLength: 40000
    trustRemoteCode: true
  prefill: &role
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-batched-tokens=40000,
           --gpu-memory-utilization=0.9]
    env: [{name: OMP_PROC_BIND, value: "false"}, {name: OMP_NUM_THREADS, value: "10"}]
  decode: *role
