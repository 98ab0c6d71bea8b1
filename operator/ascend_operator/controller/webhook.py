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


class _Certificate:
    """The mounted Secret's certificate, which is loaded again once it has been renewed."""

    def __init__(self, folder: Path) -> None:
        self._chain, self._key = folder / "tls.crt", folder / "tls.key"
        self._loaded = self._chain.read_bytes()
        self._current = self.load()

    def load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._chain, self._key)
        return context

    def on_handshake(
        self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _listener: object
    ) -> None:
        try:
            if (chain := self._chain.read_bytes()) != self._loaded:
                self._current, self._loaded = self.load(), chain
                log.info("The webhook has loaded its renewed certificate")
        except OSError as error:
            log.warning("The webhook keeps its certificate, as the new one fails: %s", error)
        connection.context = self._current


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
    errors = found.errors
    response["warnings"] = [str(warning) for warning in found.warnings]
    if errors:
        message = "".join(f"\n{error}" for error in errors)
        response |= {"allowed": False, "status": {"code": 400, "message": message}}
    return response


async def serve(site: Site, kube: Kube, port: int, certificates: Path) -> web.AppRunner:
    """Listen with the `tls.crt` and `tls.key` of a folder, until the result is cleaned up."""

    async def validate(request: web.Request) -> web.Response:
        asked = await request.json()
        answer = {key: asked[key] for key in ("apiVersion", "kind")}
        return web.json_response(answer | {"response": await respond(asked["request"], site, kube)})

    application = web.Application(client_max_size=_LARGEST_REVIEW)
    application.router.add_post("/validate", validate)
    certificate = _Certificate(certificates)
    tls = certificate.load()
    tls.sni_callback = certificate.on_handshake
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    await web.TCPSite(runner, port=port, ssl_context=tls).start()
    return runner
