"""Finds the services in a file, the site in a Helm values file, and a model's facts."""

from collections.abc import Iterator

from pydantic import ValidationError

from ascend_operator.api.base import GATEWAY_KIND, ROLE_KIND, SERVICE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import documents, files
from ascend_operator.cli.manifests.documents import Document
from ascend_operator.facts.model import ModelFacts
from ascend_runtime.contract import GROUP

_SITE_VALUES = [field.alias or name for name, field in Site.model_fields.items()]


def _objects(document: Document) -> Iterator[Document]:
    """`kubectl get` wraps several objects in a List."""
    content, field = document.content, ""
    if isinstance(content, dict) and str(content.get("kind")).endswith("List"):
        content, field = content.get("items"), "items"
    if isinstance(content, list):
        for index, item in enumerate(content):
            yield from _objects(document.part(f"{field}[{index}]", item))
    elif isinstance(content, dict):
        yield document


def manifests(path: str) -> list[Document]:
    """Read the services and gateways of a file that may hold other objects too."""
    objects = [found for document in documents.read(path) for found in _objects(document)]
    for found in objects:
        kind, version = found.content.get("kind"), str(found.content.get("apiVersion"))
        # Skipping a misspelt service would pass it unchecked.
        if version.startswith(GROUP) and kind not in (SERVICE_KIND, ROLE_KIND, GATEWAY_KIND):
            cause = f"{GROUP} has no kind {str(kind)[:80]!r}." if kind else "It has no kind."
            fix = f"Write kind: {GATEWAY_KIND if 'gateway' in str(kind).lower() else SERVICE_KIND}."
            raise UnreadableError(found.source, cause, fix, found.line_of("kind"))
    kinds = SERVICE_KIND, GATEWAY_KIND
    if ours := [found for found in objects if found.content.get("kind") in kinds]:
        return ours
    source = files.name_of(path)
    raise UnreadableError(source, f"It holds no {SERVICE_KIND}.", "Name a service's manifest.")


def load(path: str) -> list[Object]:
    """Read the services and gateways of a file, without their lines."""
    return [found.content for found in manifests(path)]


def _site(values: Object) -> Site:
    """As the chart's ais.site template builds it."""
    defaults, registry = Site(), str(values.get("imageRegistry") or "").rstrip("/")

    def placed(image: object) -> object:
        return f"{registry}/{image}" if registry else image

    images = values.get("runtimeImages") or {}
    if isinstance(images, dict):
        images = {chip: placed(image) for chip, image in (defaults.runtime_images | images).items()}
    given = {key: values[key] for key in _SITE_VALUES if values.get(key) is not None}
    operator = placed(values.get("operatorImage") or defaults.operator_image)
    return Site.model_validate({**given, "runtimeImages": images, "operatorImage": operator})


def site(path: str) -> Site:
    """Read the pools and images of a Helm values file."""
    found = [document for document in documents.read(path) if document.content is not None]
    if not found:
        return Site()
    if len(found) > 1 or not isinstance(found[0].content, dict) or "kind" in found[0].content:
        raise UnreadableError(found[0].source, "It is not a values file.", "Name the chart's.")
    try:
        return _site(found[0].content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        field = ".".join(map(str, error["loc"]))
        cause, line = f"{field}: {error['msg']}.", found[0].line_of(field)
        raise UnreadableError(
            found[0].source, cause, "See the chart's values.yaml.", line
        ) from None


def model_facts(place: str) -> ModelFacts:
    """Inspect a config.json, a model's folder, or a repository on a hub."""
    from ascend_operator.inspector import sources, summary

    try:
        return summary.inspect(place)
    except sources.InspectionError as failure:
        raise UnreadableError("--model-config", str(failure), "") from None
