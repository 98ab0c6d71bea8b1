"""The HTTPRoute by which a Gateway of the Gateway API reaches a service or a gateway."""

from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.spec import ParentRef

API_VERSION: Final = "gateway.networking.k8s.io/v1"


def objects(
    service: str, port: int, parents: list[ParentRef], hostnames: list[str]
) -> list[Object]:
    """The route to a Service, which has that Service's name. There is none without parents."""
    if not parents:
        return []
    rule = {
        "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
        "backendRefs": [{"name": service, "port": port}],
        # Envoy would end a request after 15 s, and with it a stream.
        "timeouts": {"request": "0s"},
    }
    spec = {
        "parentRefs": [parent.dump() for parent in parents],
        **({"hostnames": hostnames} if hostnames else {}),
        "rules": [rule],
    }
    metadata = {"name": service}
    return [{"apiVersion": API_VERSION, "kind": "HTTPRoute", "metadata": metadata, "spec": spec}]
