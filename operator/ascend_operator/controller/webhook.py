"""Shows at `kubectl apply` the findings that need no model. Every replica serves it."""

import logging
import ssl
from pathlib import Path

from aiohttp import web

from ascend_operator.admission.gateway_review import GatewayReview, review_gateway
from ascend_operator.admission.review import Review, review
from ascend_operator.api.base import GATEWAY_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.controller.kinds import KINDS, REVISION_KIND
from ascend_operator.plan.identity import Identity
from ascend_operator.render.revision import Revision, UnknownFormatError
from ascend_runtime.kube import TRANSIENT_ERRORS, Kube

_LARGEST_REVIEW = 7 << 20

log = logging.getLogger(__name__)


def tls(folder: Path) -> ssl.SSLContext:
    """The mounted Secret's `tls.crt` and `tls.key`, which are loaded again once renewed."""
    chain = folder / "tls.crt"

    def load() -> tuple[bytes, ssl.SSLContext]:
        loaded, context = chain.read_bytes(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(chain, folder / "tls.key")
        return loaded, context

    loaded, current = load()

    def on_handshake(connection: ssl.SSLSocket | ssl.SSLObject, *_name_and_context: object) -> None:
        nonlocal loaded, current
        try:
            if chain.read_bytes() != loaded:
                loaded, current = load()
                log.info("The webhook has loaded its renewed certificate")
        except OSError as error:
            log.warning("The webhook keeps its certificate, as the new one fails: %s", error)
        connection.context = current

    current.sni_callback = on_handshake
    return current


async def _in_force(kube: Kube, old: Object | None) -> Identity | None:
    """What the service runs, so that an edit is judged by the engine release that it keeps."""
    if not (old and (name := old.get("status", {}).get("revision"))):
        return None
    stored = await kube.find(KINDS[REVISION_KIND].path(old["metadata"]["namespace"], name))
    if stored is None:
        raise LookupError("it is gone")
    return Revision.from_data(name, stored["data"]).identity()


async def respond(request: Object, site: Site, kube: Kube) -> Object:
    """Answer the request of one AdmissionReview."""
    service, old = request["object"], request.get("oldObject")
    name, spec = service["metadata"].get("name", ""), service.get("spec")
    response: Object = {"uid": request["uid"], "allowed": True}
    if old and old.get("spec") == spec:
        return response
    found: Review | GatewayReview
    if service.get("kind") == GATEWAY_KIND:
        found = review_gateway(name, spec)
    else:
        try:
            running = await _in_force(kube, old)
        except (LookupError, UnknownFormatError, *TRANSIENT_ERRORS) as error:
            unjudged = f"The revision in force cannot be read, so status will judge this: {error}"
            return response | {"warnings": [unjudged]}
        found = review(name, spec, site, None, running)
    response["warnings"] = [str(warning) for warning in found.warnings]
    if message := "".join(f"\n{error}" for error in found.errors):
        response |= {"allowed": False, "status": {"code": 400, "message": message}}
    return response


def application(site: Site, kube: Kube) -> web.Application:
    async def validate(request: web.Request) -> web.Response:
        asked = await request.json()
        answer = {key: asked[key] for key in ("apiVersion", "kind")}
        return web.json_response(answer | {"response": await respond(asked["request"], site, kube)})

    found = web.Application(client_max_size=_LARGEST_REVIEW)
    found.router.add_post("/validate", validate)
    return found
