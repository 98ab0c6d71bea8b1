# Where `make images` pushed the images, such as my-registry.example/ascend.
imageRegistry: ""
# Secrets with these names must exist in this namespace and in each service's.
imagePullSecrets: []

# Runs the operator, the routers and the model inspection.
operatorImage: ascend-operator:0.2.0
# The default engine images. A service keeps the one that it was accepted with.
runtimeImages:
  A2: ascend-runtime:0.2.0-a2
  A3: ascend-runtime:0.2.0-a3
  A5: ascend-runtime:0.2.0-a5
  310P: ascend-runtime:0.2.0-310p

# Who places engine pods: default or volcano. MindCluster's default install needs volcano, since
# its device plugin (-volcanoType=true) gives part of a node only to pods that Volcano placed.
# `aisctl doctor` prints this value and the pools that fit a cluster.
scheduler: default

# Kinds of node, by name; docs/fields.md lists the fields. A pool named a2, a3, a5 or
# 310p is that accelerator's default. For example:
#   superpod: {accelerator: A3, scheduler: volcano, policy: chip2-node16-sp, queue: inference}
pools: {}

# Mirrors for hf:// (a URL) and modelscope:// (a domain).
huggingFaceEndpoint: ""
modelScopeEndpoint: ""
# The authorities to trust for a hub, a mirror or a proxy, in place of the image's own.
# A ConfigMap with this name must exist in each service's namespace.
hubCaBundle:
  configMap: ""
  key: ca.crt

# The namespaces to serve. Empty means all of them.
watchNamespaces: []
# Lets status say when no node could ever hold a pod. Needs to list nodes cluster-wide.
readNodes: true
# The namespace of the device plugin's fault reports. Empty turns acting on them off.
deviceReportsNamespace: kube-system

# Keeps engine ports and the routers' admin port within a service. KV transfer has no other guard.
networkPolicy: true
# NetworkPolicy peers that may reach them as well, such as Prometheus.
enginePeers: []

# One replica acts at a time; all serve the webhook.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 256Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

webhook:
  enabled: true
  # The controller checks every spec again, so nothing bad runs while the webhook is down.
  failurePolicy: Ignore
  # A kubernetes.io/tls Secret in this namespace, in place of the one that the chart makes.
  existingSecret: ""
  # Its authority, as PEM. Default: the Secret's ca.crt, which only a Helm with a cluster can read.
  caBundle: ""
  # For the webhook configuration, such as cert-manager.io/inject-ca-from, which replaces caBundle.
  annotations: {}

monitoring:
  # These two need the Prometheus operator's CRDs.
  podMonitors: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  labels: {}
