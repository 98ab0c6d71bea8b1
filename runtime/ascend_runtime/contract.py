"""What the operator writes on a pod and the runtime reads.

Running pods outlive operator upgrades, so these names are a stored format:
add to them, and raise `VERSION` if a meaning must change.
"""

from typing import Final, Literal

VERSION: Final = "1"
GROUP: Final = "ascend-inference.dev"

Role = Literal["prefill", "decode", "ffn"]

SERVICE_LABEL: Final = f"{GROUP}/service"
ROLE_LABEL: Final = f"{GROUP}/role"
# "prefill-0" or "decode-3". FFN pods belong to their decode instance.
INSTANCE_LABEL: Final = f"{GROUP}/instance"
# Counts an instance's starts. Pods of two epochs never work together.
EPOCH_LABEL: Final = f"{GROUP}/epoch"
# A pod's number within its role and instance.
MEMBER_LABEL: Final = f"{GROUP}/member"
# A hash of all that the instance's pods were made from.
TEMPLATE_LABEL: Final = f"{GROUP}/template"
# The ControllerRevision that the pod was made from. Pods that 0.1.0 started lack it.
REVISION_LABEL: Final = f"{GROUP}/revision"
# A prefill and a decode pod can exchange KV if this is equal. Absent without a prefill role.
PAIRING_LABEL: Final = f"{GROUP}/pairing"
# How many pods the instance has; it takes requests only when all are ready.
INSTANCE_SIZE_ANNOTATION: Final = f"{GROUP}/instance-size"
# The ports on which this pod takes requests, comma-separated.
HTTP_PORTS_ANNOTATION: Final = f"{GROUP}/http-ports"
# Present on an engine pod that asks for its service's key and keeps its secrets out of its log,
# and on a router that sends that key.
GUARDED_ANNOTATION: Final = f"{GROUP}/guarded"
# On a pod whose engines tell which weights they have loaded.
FINGERPRINTED_ANNOTATION: Final = f"{GROUP}/fingerprinted"
# On a router's own pod, so that a new value restarts none: how its sleeping service wakes.
WAKE_ANNOTATION: Final = f"{GROUP}/wake"

# The init container that holds an engine back until its weights are in the model cache, and the
# container of the pod that puts them there.
AWAIT_MODEL_CONTAINER: Final = "await-model"
MODEL_CACHE_CONTAINER: Final = "model-cache"

API_KEY: Final = "AIS_API_KEY"
# A file of keys that the router reads again as it changes. It overrides API_KEY.
API_KEY_FILE: Final = "AIS_API_KEY_FILE"
# The ConfigMap with the public keys of the gateways that a router with keys lets in.
TRUSTED_GATEWAYS: Final = "AIS_TRUSTED_GATEWAYS"

# Read by the launcher.
CONTRACT: Final = "AIS_CONTRACT"
ROLE: Final = "AIS_ROLE"
PROCESSES: Final = "AIS_PROCESSES"
FIRST_RANK: Final = "AIS_FIRST_RANK"
HTTP_PORT: Final = "AIS_HTTP_PORT"
HEALTH_PORT: Final = "AIS_HEALTH_PORT"
# "instance/epoch", and where the routers say whether they still use it.
INSTANCE: Final = "AIS_INSTANCE"
ROUTERS: Final = "AIS_ROUTERS"
DRAIN_SECONDS: Final = "AIS_DRAIN_SECONDS"
STALL_SECONDS: Final = "AIS_STALL_SECONDS"
ACCELERATOR: Final = "AIS_ACCELERATOR"
# The vllm-ascend release that the pod was rendered for. Absent, it is the pin.
RELEASE: Final = "AIS_RELEASE"
VISIBLE_DEVICES: Final = "ASCEND_RT_VISIBLE_DEVICES"
POD_ADDRESS: Final = "VLLM_HOST_IP"
INTERFACE_VARIABLES: Final = ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")

# Read by the attention and FFN workers.
ATTENTION_RANKS: Final = "AIS_ATTENTION_RANKS"
FFN_RANKS: Final = "AIS_FFN_RANKS"
FFN_HOSTS: Final = "AIS_FFN_HOSTS"
AFD_CONNECTOR: Final = "AIS_AFD_CONNECTOR"
AFD_PORT: Final = "AIS_AFD_PORT"
AFD_TIMEOUT: Final = "AIS_AFD_TIMEOUT_SECONDS"
AFD_METRICS_PORT: Final = "AIS_AFD_METRICS_PORT"
DBO_DECODE_THRESHOLD: Final = "AIS_DBO_DECODE_TOKEN_THRESHOLD"
DBO_PREFILL_THRESHOLD: Final = "AIS_DBO_PREFILL_TOKEN_THRESHOLD"
# An FFN rank listens on one port for control and on the next for the HCCL rendezvous.
AFD_PORTS_PER_RANK: Final = 2

SAMPLER: Final = "AIS_SAMPLER"
D2H_CONNECTOR_MODULE: Final = "ascend_runtime.compat.d2h_connector"
SAMPLER_WORKER: Final = "ascend_runtime.ops.sampler_worker.SamplerWorker"
ATTENTION_WORKER: Final = "ascend_runtime.afd.attention_worker.AttentionWorker"
FFN_COMMAND: Final = ("python3", "-m", "ascend_runtime.afd.ffn")

# A process starts a line of its output with this to name the cause of its failure.
FATAL_PREFIX: Final = "ascend-inference fatal: "
# In a cause, this means that another pod's termination message will say more.
PEER_VANISHED: Final = "closed the connection unexpectedly"
# The same, from pods that the first release started.
PEER_VANISHED_BEFORE: Final = "closed its connection without a word"
