"""The pod fields that a sandbox node honours. Any other fails the pod by name."""

from ascend_runtime.kube import Object
from ascend_sandbox.cluster.node.machine import CannotHonourError

_CONTROL_PLANE_FIELDS = (
    "affinity automountServiceAccountToken enableServiceLinks imagePullSecrets nodeName "
    "nodeSelector preemptionPolicy priority priorityClassName schedulerName serviceAccount "
    "serviceAccountName tolerations topologySpreadConstraints"
)
_POD = frozenset(
    f"{_CONTROL_PLANE_FIELDS} activeDeadlineSeconds containers dnsPolicy hostNetwork hostname "
    "initContainers restartPolicy securityContext subdomain terminationGracePeriodSeconds "
    "volumes".split()
)
_CONTAINER = frozenset(
    "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports "
    "readinessProbe resources securityContext startupProbe terminationMessagePath "
    "terminationMessagePolicy volumeMounts workingDir".split()
)
_SECURITY = frozenset(
    "allowPrivilegeEscalation capabilities fsGroup readOnlyRootFilesystem runAsGroup "
    "runAsNonRoot runAsUser seccompProfile".split()
)
_MOUNT = frozenset({"mountPath", "name", "readOnly", "subPath"})
_VOLUME = frozenset(
    "configMap downwardAPI emptyDir hostPath name persistentVolumeClaim projected secret".split()
)


def _only(fields: Object, honoured: frozenset[str], where: str) -> None:
    for field, value in fields.items():
        if field not in honoured and value is not False:
            raise CannotHonourError(f"Sandbox nodes cannot honour {where}.{field}.")


def check(spec: Object) -> None:
    _only(spec, _POD, "spec")
    _only(spec.get("securityContext", {}), _SECURITY, "spec.securityContext")
    for volume in spec.get("volumes", ()):
        _only(volume, _VOLUME, f"volumes[{volume['name']}]")
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        where = f"containers[{container['name']}]"
        _only(container, _CONTAINER, where)
        security = container.get("securityContext", {})
        _only(security, _SECURITY, f"{where}.securityContext")
        _only(security.get("capabilities", {}), frozenset({"drop"}), f"{where}.capabilities")
        for mount in container.get("volumeMounts", ()):
            _only(mount, _MOUNT, f"{where}.volumeMounts[{mount['name']}]")
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            if "grpc" in container.get(probe, {}):
                raise CannotHonourError(f"Sandbox nodes cannot honour {where}.{probe}.grpc.")
        if not container.get("command"):
            raise CannotHonourError(f"Sandbox images have no entrypoint: give {where}.command.")
