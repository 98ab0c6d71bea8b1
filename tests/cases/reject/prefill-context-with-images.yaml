# field: spec.decode.parallelism spec.model
# In 0.30 a worker with prefillContext raises for a model that takes images. 0.35 allows it, and so
# does --language-model-only. Upstream: vllm_ascend/worker/v2/pcp_manager.py
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata:
  name: prefill-context-with-images
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3-VL-30B-A3B-Instruct
    maxLength: 32768
  runtime:
    release: 0.30.0rc2
    modelRunner: V2
  decode:
    parallelism: {tensor: 2, prefillContext: 2, expert: true}
