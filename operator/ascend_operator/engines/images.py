"""Which vllm-ascend release an image holds, and which image a service gets."""

import re
from dataclasses import dataclass
from typing import Final, Self

from ascend_operator.api.spec import RELEASE_PATTERN, Runtime
from ascend_runtime import pins

# What every image without a release in its name held, until a revision could say otherwise.
FIRST_RELEASE: Final = "0.30.0rc2"
# The release in each version of our runtime image, oldest first. A version's row never changes.
RUNTIME_RELEASES: Final = {"0.1.0": FIRST_RELEASE, pins.VERSION: pins.VLLM_ASCEND}
_RUNTIME_REPOSITORY: Final = "ascend-runtime"
_UPSTREAM_REPOSITORY: Final = "quay.io/ascend/vllm-ascend"
# The chip of upstream's images whose tag has no suffix.
UNSUFFIXED_CHIP: Final = "A2"


def _repository_and_tag(image: str) -> tuple[str, str]:
    repository, _, tag = image.partition("@")[0].rpartition("/")[2].partition(":")
    return repository, tag


def is_our_image(image: str) -> bool:
    """Whether this is the project's runtime image, which holds a launcher and a plugin."""
    return _repository_and_tag(image)[0] == _RUNTIME_REPOSITORY


def version_in_tag(image: str) -> str | None:
    """The version of this project that the tag of its operator or runtime image gives."""
    version = _repository_and_tag(image)[1].partition("-")[0]
    return version if version in RUNTIME_RELEASES else None


def version_of(image: str) -> str | None:
    """The version of this project that an engine image's name gives."""
    return version_in_tag(image) if is_our_image(image) else None


def release_of(image: str) -> str | None:
    """The release that an image's name gives. Another repository's tags count its own versions."""
    if version := version_of(image):
        return RUNTIME_RELEASES[version]
    repository, tag = _repository_and_tag(image)
    found = re.match(f"v?({RELEASE_PATTERN})", tag.lower())
    return found[1] if found and "vllm-ascend" in repository else None


@dataclass(frozen=True)
class Image:
    """An engine image, with the release that it holds."""

    reference: str
    release: str

    @classmethod
    def named(cls, reference: str, assumed: str | None = None) -> Self:
        """A name that gives no release is taken for the `assumed` one, or else for the pin."""
        return cls(reference, release_of(reference) or assumed or pins.VLLM_ASCEND)


def _image_of(release: str, accelerator: str, chart_image: str) -> str:
    """Our newest image of a release, from the chart's registry, or else upstream's."""
    if release_of(chart_image) in (release, None):
        return chart_image
    versions = [version for version, held in RUNTIME_RELEASES.items() if held == release]
    if versions and is_our_image(chart_image):
        registry = chart_image.rpartition(_RUNTIME_REPOSITORY)[0]
        return f"{registry}{_RUNTIME_REPOSITORY}:{versions[-1]}-{accelerator.lower()}"
    suffix = "" if accelerator == UNSUFFIXED_CHIP else f"-{accelerator.lower()}"
    return f"{_UPSTREAM_REPOSITORY}:v{release}{suffix}"


def choose(
    runtime: Runtime, accelerator: str, *, default: Image, chart_image: str, kept: Image | None
) -> Image:
    """The image that `spec.runtime` asks for.

    `kept` is what the service runs, if the edit asks for its image in the same way as before.
    """
    if runtime.image:
        assumed = kept.release if kept else pins.VLLM_ASCEND
        return Image(runtime.image, runtime.release or release_of(runtime.image) or assumed)
    if runtime.release in (None, default.release):
        return default
    assert runtime.release is not None
    return kept or Image(_image_of(runtime.release, accelerator, chart_image), runtime.release)
