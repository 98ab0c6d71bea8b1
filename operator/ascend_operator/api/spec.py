"""The spec of an AscendInferenceService. Descriptions are written for `kubectl explain`."""

from typing import Annotated, Final, Literal

from pydantic import Field

from ascend_operator.api.base import DNS_LABEL, Model, Object
from ascend_operator.api.roles import INSTANCE_ROLES, ROLES

Accelerator = Literal["A2", "A3", "A5", "310P"]
GraphMode = Literal["Eager", "FullDecodeOnly"]

MAX_REPLICAS: Final = 256
MAX_DEVICES_PER_ROLE: Final = 512
MAX_ADAPTERS: Final = 64
# A release may have a later default, which `plan.identity.with_connector` writes into the spec.
FIRST_KV_CONNECTOR: Final = "MooncakeConnectorV1"
RELEASE_PATTERN: Final = r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}(?:rc[0-9]+)?(?:\.post[0-9]+)?"

Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]
Degree = Annotated[int, Field(ge=1, le=MAX_DEVICES_PER_ROLE)]
Seconds = Annotated[int, Field(ge=0, le=86400)]
Count = Annotated[int, Field(ge=1, le=10**6)]
Length = Annotated[int, Field(ge=1, le=2**26)]
Name = Annotated[str, Field(min_length=1, max_length=253)]
Label = Annotated[str, Field(pattern=DNS_LABEL, max_length=63)]
Uri = Annotated[str, Field(min_length=1, max_length=1024)]


class SecretKey(Model):
    name: Name
    """A Secret in the service's namespace."""
    key: Name
    """The key in that Secret."""


class Adapter(Model):
    name: Name
    """The model name by which clients ask for this adapter."""
    uri: Uri
    """Where its files are, in the forms of model.uri."""


class ModelCache(Model):
    claim_name: Name | None = None
    """A ReadWriteMany claim in the service's namespace. Give this or hostPath."""
    host_path: Uri | None = None
    """A folder on each node, which is made if it is missing."""


class ModelSource(Model):
    uri: Uri
    """Where the weights are: hf://org/name[@revision], modelscope://org/name[@revision],
    pvc://claim/path or hostpath:///path."""
    served_name: Name | None = None
    """The model name that clients ask for. Default: the resource's name."""
    max_length: Length | None = None
    """The longest request in tokens, prompt and answer together. Default: the model's limit."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """The type of weights and activations. Default: the model's."""
    quantization: Name | None = None
    """The quantisation method, such as "ascend" for ModelSlim checkpoints. Default: the model's."""
    trust_remote_code: bool = False
    """Let the engine run Python code that ships with the model."""
    draft_uri: Uri | None = None
    """A draft model for speculative decoding, in the forms of uri. It becomes the "model" of
    each role's --speculative-config."""
    adapters: Annotated[list[Adapter], Field(max_length=MAX_ADAPTERS)] = Field(default_factory=list)
    """LoRA adapters. Every role loads them, and a request picks one by its name."""
    token_secret: SecretKey | None = None
    """The hub token for a gated or private model."""
    cache: ModelCache | None = None
    """Where hub weights and compiled graphs are kept between starts. Default: the pool's
    modelCache. Without either, every pod downloads and compiles at each start."""
    media_hosts: Annotated[list[Name], Field(max_length=64)] = Field(default_factory=list)
    """Hosts inside the cluster or on a private network from which requests may name images, audio
    and video, as name or name:port. Public hosts need no entry. A change restarts no engine."""


class Parallelism(Model):
    data: Degree = 1
    """Data-parallel ranks in one instance. For mixture-of-experts models; scale a dense model
    with replicas."""
    tensor: Degree = 1
    """Devices that share each layer."""
    pipeline: Degree = 1
    """Stages that share the layers."""
    expert: bool = False
    """Spread whole experts over the data and tensor ranks."""
    prefill_context: Degree = 1
    """Devices that share a long prompt. Multiplies the device count."""
    decode_context: Degree = 1
    """Tensor ranks that share a request's KV cache. Takes no further devices."""

    @property
    def devices_per_rank(self) -> int:
        return self.tensor * self.pipeline * self.prefill_context

    @property
    def devices(self) -> int:
        return self.data * self.devices_per_rank


class Variable(Model):
    name: Name
    """The variable's name."""
    value: Annotated[str, Field(max_length=32768)] | None = None
    """Its value, taken literally: $(NAME) is not expanded."""
    value_from: Object | None = None
    """A source for the value, as in a container's env."""


class Engine(Model):
    parallelism: Parallelism = Field(default_factory=Parallelism)
    """How one instance is spread over devices. Pods, ranks and ports all follow from it."""
    args: Annotated[list[Annotated[str, Field(max_length=32768)]], Field(max_length=256)] = Field(
        default_factory=list
    )
    """Further vLLM flags, one word to an item, in any spelling that vLLM takes."""
    env: Annotated[list[Variable], Field(max_length=256)] = Field(default_factory=list)
    """Further environment variables."""
    pod_template: Object = Field(default_factory=dict)
    """Pod metadata and spec, merged over the rendered pod. Its container is named "engine"."""


class Autoscale(Model):
    min: Replicas = 1
    """The fewest instances. With 0, the role sleeps while the service is idle."""
    max: Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
    """The most instances."""


class Role(Engine):
    replicas: Replicas | None = None
    """How many instances run. Leave it out to start with 1 and scale the AscendInferenceRole."""
    autoscale: Autoscale | None = None
    """Let the operator choose the count from the traffic, in place of replicas."""
    graph_mode: GraphMode | None = None
    """Default: FullDecodeOnly on a decode role without ffn, and Eager elsewhere. FFN ranks follow
    decode's mode."""
    max_length: Length | None = None
    """The longest request that this role takes, in tokens. Default: model.maxLength."""


class Dbo(Model):
    enabled: bool = False
    """Split each step in two, so that attention and FFN devices work at once. Needs ffn."""
    decode_token_threshold: Annotated[int, Field(ge=2, le=2**20)] = 32
    """The fewest tokens at which a step of decodes alone is split."""
    prefill_token_threshold: Annotated[int, Field(ge=2, le=2**20)] = 512
    """The fewest tokens at which any other step is split."""


class Decode(Role):
    dbo: Dbo = Field(default_factory=Dbo)
    """Dual-batch overlap."""


class Ffn(Engine):
    connector: Literal["P2P", "CAMP2P"] = "P2P"
    """How rows travel: P2P by HCCL send and receive, CAMP2P by AscendC kernels on A3."""
    timeout_seconds: Annotated[int, Field(ge=5, le=86400)] = 120
    """How long a peer may be silent, or a step stall, before the instance fails."""


class KvTransfer(Model):
    mode: Literal["D2D", "D2H"] = "D2D"
    """D2D pulls KV from device to device. D2H pulls it through decode's host memory."""
    connector: Name | None = None
    """One of vllm-ascend's pull connectors. Default: MooncakeConnectorV2 from 0.35, else V1."""
    extra_config: Object = Field(default_factory=dict)
    """Further keys for the connector's kv_connector_extra_config."""


class KvPool(Model):
    memory_gi_per_device: Annotated[int, Field(ge=1, le=1024)] = 8
    """The host memory, in GiB, that each device's worker gives to the pool."""


class RouterService(Model):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The Service's port, which is named "http"."""
    annotations: Annotated[dict[str, str], Field(max_length=64)] = Field(default_factory=dict)
    """Annotations for the Service."""


class RouterLimits(Model):
    max_requests: Count = 2048
    """Requests that one router serves at once. Further ones wait for queueSeconds, then get 429."""
    max_body_bytes: Annotated[int, Field(ge=1, le=2**30)] = 32 * 2**20
    """The size of one request body. A larger one gets 413."""
    max_buffered_bytes: Annotated[int, Field(ge=1, le=2**36)] = 256 * 2**20
    """The size of all request bodies that one router holds at once. At least maxBodyBytes. The
    router can take twice as much memory."""
    queue_seconds: Annotated[int, Field(ge=0, le=3600)] = 0
    """How long a request may wait, in order of arrival, for room in the router or for a ready
    instance. 0 refuses it at once."""
    max_queued: Count = 4096
    """Requests that may wait in one router. Further ones get 429."""
    max_choices: Count = 16384
    """Answers that one request may ask for: its prompts times n. More get 400."""
    client_timeout_seconds: Annotated[int, Field(ge=1, le=86400)] = 60
    """How long a client may take to send its request, or go without reading its answer."""
    engine_silence_seconds: Seconds = 900
    """How long a connected engine may be silent before its request goes to another. 0 sets no
    limit. Keep it above timeouts.stallSeconds, so that a stalled instance is restarted first."""
    attempts: Annotated[int, Field(ge=1, le=100)] = 3
    """Engine failures without output after which a request gets 502."""
    max_moves: Annotated[int, Field(ge=0, le=100)] = 2
    """How often a stream may move to another instance after its engine failed in mid-answer."""
    max_recomputes: Annotated[int, Field(ge=0, le=10000)] = 32
    """How often a request is resubmitted after decode ran out of KV cache for it."""
    max_media_bytes: Annotated[int, Field(ge=1, le=2**30)] = 64 * 2**20
    """The size of all media that one request names by URL. More gets 413. Four thirds of it count
    toward maxBufferedBytes."""
    media_seconds: Annotated[int, Field(ge=1, le=3600)] = 30
    """How long the router may take to fetch all of one request's media."""


class ParentRef(Model):
    name: Name
    """A Gateway of the Gateway API."""
    namespace: Label | None = None
    """Default: this resource's. Its listener must allow routes from there."""
    section_name: Name | None = None
    """One of its listeners. Default: all."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Only its listeners on this port."""
    group: Annotated[str, Field(max_length=253)] | None = None
    """Default: gateway.networking.k8s.io."""
    kind: Annotated[str, Field(min_length=1, max_length=63)] | None = None
    """Default: Gateway."""


ParentRefs = Annotated[list[ParentRef], Field(max_length=32)]
Hostnames = Annotated[list[Name], Field(max_length=16)]


class GatewayRef(Model):
    namespace: Label
    """The gateway's namespace."""
    name: Label
    """An AscendInferenceGateway."""


class Router(Model):
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    """How many router pods run."""
    pod_template: Object = Field(default_factory=dict)
    """Pod metadata and spec, merged over the rendered pod. Its container is named "router"."""
    service: RouterService = Field(default_factory=RouterService)
    """The Service that clients use. It has the resource's name."""
    api_key_secret: SecretKey | None = None
    """The keys that clients may send, one on each line, as a bearer token or in x-api-key. A
    change takes effect with no restart."""
    allow_anonymous: bool = False
    """Let a router without apiKeySecret be reached from outside the cluster."""
    parent_refs: ParentRefs = Field(default_factory=list)
    """Gateways of the Gateway API. With any, an HTTPRoute attaches the Service to them."""
    hostnames: Hostnames = Field(default_factory=list)
    """The HTTPRoute's host names. Default: all of its listeners'."""
    gateways: Annotated[list[GatewayRef], Field(max_length=64)] = Field(default_factory=list)
    """AscendInferenceGateways of other namespaces that may use this service, with a key of their
    own. Those of its own namespace always may."""
    limits: RouterLimits = Field(default_factory=RouterLimits)
    """What one router accepts, and how long it waits."""


class Canary(Model):
    instances: Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
    """The new instances of each role. At least one old instance stays beside them."""


class Rollout(Model):
    max_surge: Replicas | None = None
    """Instances that a role may run above its replicas during a change. Default: one if devices
    are free, and otherwise none. A role's only instance has that default at 0 too, and at 1 or
    more waits for free devices."""
    max_unavailable: Replicas = 1
    """Instances that a role may lack during a change or an eviction."""
    paused: bool = False
    """Replace no instance for a change. Repair and scaling go on."""
    canary: Canary | None = None
    """Stop each rollout at a few new instances, until this is removed."""


class Runtime(Model):
    image: Uri | None = None
    """The engine image. Default: the chart's for this accelerator, when the model is accepted."""
    release: Annotated[str, Field(pattern=f"^{RELEASE_PATTERN}$", max_length=32)] | None = None
    """The vllm-ascend release in the image, such as 0.35.0rc1. Rules and flags follow it.
    Without an image, it chooses that release's. Default: the one in the image's tag, or else the
    project's pin when the image is first accepted, with a warning."""
    model_runner: Literal["V1", "V2"] | None = None
    """For releases before 0.35, which has only V2. Default: V2 on every role with an ffn or the
    AscendC sampler, else vllm-ascend's own."""
    sampler: Literal["Native", "AscendC"] = "Native"
    """AscendC filters top-k and top-p with this project's kernel."""


class Timeouts(Model):
    startup_seconds: Annotated[int, Field(ge=10, le=86400)] = 7200
    """How long an instance may take to fetch and load its weights."""
    drain_seconds: Seconds = 300
    """How long a stopping instance may go on with the requests that it has."""
    stall_seconds: Seconds = 600
    """How long an engine may hold requests without making a token. 0 turns this check off."""


class Repair(Model):
    max_restarts: Annotated[int, Field(ge=0, le=10000)] | None = None
    """After this many restarts in a row, keep a failed instance's pods for inspection."""
    placement_seconds: Annotated[int, Field(ge=1, le=86400)] = 120
    """How long an instance may hold devices while its other pods find no node."""
    unready_seconds: Annotated[int, Field(ge=1, le=86400)] = 60
    """How long a serving instance may be unready, as when its node is lost, before it restarts."""


class Targets(Model):
    first_token_seconds: Annotated[float, Field(gt=0, le=3600)] | None = None
    """The time within which 99% of requests should get their first token."""
    token_seconds: Annotated[float, Field(gt=0, le=3600)] | None = None
    """The longest mean time between an answer's tokens."""


class Scaling(Model):
    min_prefill_per_decode: Annotated[float, Field(gt=0, le=MAX_REPLICAS)] | None = None
    """The fewest prefill instances for each decode instance."""
    max_prefill_per_decode: Annotated[float, Field(gt=0, le=MAX_REPLICAS)] | None = None
    """The most prefill instances for each decode instance."""
    targets: Targets | None = None
    """Latencies for autoscale to keep. Without them it keeps instances from filling up."""
    idle_seconds: Annotated[int, Field(ge=1, le=604800)] | None = None
    """After this long without a request, autoscaled roles go to their min. Default: 900."""

    @property
    def idle_after(self) -> int:
        return self.idle_seconds or 900


class Spec(Model):
    accelerator: Accelerator
    """The Ascend chip that every role runs on."""
    pool: Annotated[str, Field(pattern=DNS_LABEL, max_length=63)] | None = None
    """A node pool named in the Helm values. Default: the accelerator's own."""
    model: ModelSource
    """The model to serve."""
    prefill: Role | None = None
    """Instances that read prompts and hand the KV cache to decode. Without it decode does both."""
    decode: Decode
    """Instances that generate tokens."""
    ffn: Ffn | None = None
    """Runs the FFN layers on devices of their own: one such group for each decode instance."""
    kv_transfer: KvTransfer | None = None
    """How the KV cache moves from prefill to decode. Needs prefill."""
    kv_pool: KvPool | None = None
    """Shares computed prefixes between instances, through a Mooncake store in their host memory.
    Prefill holds it, or decode if there is no prefill."""
    router: Router = Field(default_factory=Router)
    """The OpenAI-compatible front of the service."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How a change replaces instances."""
    suspend: bool = False
    """Drain and stop every instance, freeing the devices."""
    runtime: Runtime = Field(default_factory=Runtime)
    """The engine's image and variants."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """The engine pods' deadlines. Changing one replaces the instances."""
    repair: Repair = Field(default_factory=Repair)
    """When an instance is restarted."""
    scaling: Scaling = Field(default_factory=Scaling)
    """Bounds that hold whatever an autoscaler asks for."""
    topology_key: Name | None = None
    """A node label. All engine pods run on nodes that have one value of it."""
    waive: Annotated[list[Name], Field(max_length=64)] = Field(default_factory=list)
    """Ids of rules to report as warnings. Only rules that rest on an estimate or on the engine's
    version can be waived."""

    def engines(self) -> dict[str, Engine]:
        """The roles that this service has, by name."""
        return {name: role for name in ROLES if (role := getattr(self, name)) is not None}

    def scaled_roles(self) -> dict[str, Role]:
        """Those of them that have instances and a count."""
        return {name: role for name in INSTANCE_ROLES if (role := getattr(self, name)) is not None}

    def uses_ffn_connector(self, role: str) -> bool:
        return self.ffn is not None and ROLES[role].uses_ffn_connector

    def graph_mode(self, role: str) -> GraphMode:
        """A role's graph mode. The defaults are hashed, so they cannot change."""
        if role == "prefill":
            return (self.prefill and self.prefill.graph_mode) or "Eager"
        return self.decode.graph_mode or ("Eager" if self.ffn else "FullDecodeOnly")

    def max_length(self, role: str) -> int | None:
        """The longest request that the manifest allows a role. FFN ranks follow decode."""
        own: Role | None = getattr(self, ROLES[role].leader)
        return (own and own.max_length) or self.model.max_length

    @property
    def prompt_role(self) -> str:
        """The role that computes prompts, and so holds the KV pool."""
        return "prefill" if self.prefill else "decode"

    @property
    def model_runner(self) -> str | None:
        needs_v2 = self.ffn is not None or self.runtime.sampler == "AscendC"
        return self.runtime.model_runner or ("V2" if needs_v2 else None)

    @property
    def kv_connector(self) -> str | None:
        if self.prefill is None:
            return None
        transfer = self.kv_transfer or KvTransfer()
        by_mode = {"D2D": FIRST_KV_CONNECTOR, "D2H": "MooncakeD2RHConnectorV1"}
        return transfer.connector or by_mode[transfer.mode]
