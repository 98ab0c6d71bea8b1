"""A real Traefik in a sandbox, as the controller of a Gateway that ends TLS."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ascend_runtime import pins
from ascend_sandbox.supply import cache, conda
from tests.cluster.cluster import until

LOCK = Path(__file__).with_name("traefik.conda.jsonl")
PORT, HOST = 8443, "localhost"
_GROUP = "gateway.networking.k8s.io"
# The kinds that Traefik watches.
_PLURALS = {
    "GatewayClass": "gatewayclasses",
    "BackendTLSPolicy": "backendtlspolicies",
    **{
        kind: f"{kind.lower()}s"
        for kind in ("Gateway", "HTTPRoute", "GRPCRoute", "TLSRoute", "ReferenceGrant")
    },
}


def _object(api_version, kind, name, **body):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def _definition(kind, plural):
    """It has no schema, so it checks nothing. Only the defaults that Traefik needs are there."""

    def free(**properties):
        found = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        return found | {"properties": properties}

    def references(group, to):
        defaults = {"group": group, "kind": to}
        fields = {name: {"type": "string", "default": text} for name, text in defaults.items()}
        return {"type": "array", "items": free(**fields)}

    rules = {"type": "array", "items": free(backendRefs=references("", "Service"))}
    schema = free(spec=free(parentRefs=references(_GROUP, "Gateway"), rules=rules))
    served = {"served": True, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema}}
    spec = {
        "group": _GROUP,
        "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [
            {"name": name, "storage": name == "v1", **served} for name in ("v1", "v1beta1")
        ],
    }
    found = _object("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{_GROUP}")
    found["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return found | {"spec": spec}


def install_definitions(cluster):
    cluster.apply(*(_definition(*names) for names in _PLURALS.items()))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def _certificate():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={HOST}"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {"tls.crt": certificate.public_bytes(pem).decode(), "tls.key": private.decode()}


def start(cluster):
    """Serve the Gateway `public` of the default namespace. Returns its address and certificate."""
    folder = cache.ensure(cache.entry("traefik", LOCK), lambda to: conda.install(LOCK, to))
    container = {
        "name": "traefik",
        # Any image will do, as the program needs no library.
        "image": f"ascend-operator:{pins.VERSION}",
        "command": ["/program/traefik", "--providers.kubernetesgateway"],
        "args": [f"--entrypoints.tls.address=:{PORT}", "--global.checknewversion=false"],
        "volumeMounts": [{"name": "program", "mountPath": "/program"}],
    }
    pod = {
        "serviceAccountName": "traefik",
        "containers": [container],
        "volumes": [{"name": "program", "hostPath": {"path": str(folder / "bin")}}],
    }
    listener = {
        "name": "tls",
        "protocol": "HTTPS",
        "port": PORT,
        "tls": {
            "mode": "Terminate",
            "certificateRefs": [{"group": "", "kind": "Secret", "name": "tls"}],
        },
        "allowedRoutes": {"namespaces": {"from": "All"}},
    }
    cluster.kubectl("create", "serviceaccount", "traefik")
    cluster.kubectl(
        *("create", "clusterrolebinding", "traefik"),
        *("--clusterrole=cluster-admin", "--serviceaccount=default:traefik"),
    )
    tls, api = _certificate(), f"{_GROUP}/v1"
    controller = {"controllerName": "traefik.io/gateway-controller"}
    cluster.apply(
        _object("v1", "Secret", "tls", type="kubernetes.io/tls", stringData=tls),
        _object(api, "GatewayClass", "traefik", spec=controller),
        _object(
            api, "Gateway", "public", spec={"gatewayClassName": "traefik", "listeners": [listener]}
        ),
        _object("v1", "Pod", "traefik", spec=pod),
    )
    return until(lambda: cluster.get("pod", "traefik")["status"].get("podIP")), tls["tls.crt"]
