"""Engine release, image, model runner and sampler"""

import re

from ascend_operator.admission.findings import Findings, Rule, one_of, quote
from ascend_operator.api.spec import Spec
from ascend_operator.engines import images, profile
from ascend_operator.engines.connectors import FFN_CONNECTORS
from ascend_operator.facts import chips
from ascend_operator.plan.resolved import ResolvedService
from ascend_runtime import pins

_LARGEST_VOCABULARY = 262144

IMAGE_NAME = Rule("image-name", "`runtime.image` is an image reference.")
IMAGE_CHIP = Rule("image-chip", "The image's tag names this chip, if any.", waivable=True)
PLUGIN_VERSION = Rule(
    "plugin-engine-version",
    f"With an FFN role or the AscendC sampler, the release is {pins.VLLM_ASCEND}, or the image is "
    "this project's for that release.",
)
ENGINE_VERSION = Rule(
    "engine-version",
    "`runtime.release` or the image's tag names the release, they agree, and it is "
    f"{one_of(profile.RELEASES)}.",
    "warning",
)
MODEL_RUNNER = Rule(
    "model-runner",
    "The release has the model runner, and it is the one that an FFN role, the AscendC sampler or "
    "`prefillContext` needs.",
)
SAMPLER = Rule(
    "sampler-support",
    f"The AscendC sampler is on A2 or A3, with a vocabulary of at most {_LARGEST_VOCABULARY:,}.",
)
UNPROVEN = Rule(
    "never-run-on-hardware", "Neither CAMP2P nor the AscendC sampler is chosen.", "warning"
)

_IMAGE = re.compile(
    r"(?:[\w.-]+(?::\d+)?/)*([a-z0-9][a-z0-9._-]*)(?::(\w[\w.-]*))?(?:@\w+:\w+)?", re.A
)
_UNPROVEN = "Its kernels were checked on a CPU model, and have never run on an NPU."


def _image(spec: Spec, image: str) -> Findings:
    field, parts = "spec.runtime.image", _IMAGE.fullmatch(image)
    if parts is None:
        message = f"{quote(image)} is not a valid image reference."
        yield IMAGE_NAME.at(field, message, "Write registry/name:tag.")
        return
    tag = (parts[2] or "").lower()
    words = set(re.split(r"[-_]", tag))
    named: list[str] = [name for name, chip in chips.CHIPS.items() if words & {*chip.image_words}]
    release = images.release_of(image) if parts[1] == "vllm-ascend" else None
    if release and tag.removeprefix("v") in (release, f"{release}-openeuler"):
        named = [images.UNSUFFIXED_CHIP]
    if named and spec.accelerator not in named:
        message = f"The tag {tag} is for {named[0]}, and the accelerator is {spec.accelerator}."
        yield IMAGE_CHIP.at(field, message, f"Use the image for {spec.accelerator}.")


def _release(service: ResolvedService) -> Findings:
    runtime, release, judged = service.spec.runtime, service.release, service.profile.release
    stated, tagged = "spec.runtime.release", images.release_of(service.image)
    field = "spec.runtime.image" if runtime.image and not runtime.release else stated
    if service.image and not (runtime.release or tagged):
        message = f"The image's tag names no vllm-ascend release, so {release} is assumed."
        yield ENGINE_VERSION.at(field, message, f"Set {stated} to the one that it holds.")
    # Another image gets its plugin from this operator, which has the pin's alone.
    is_ours = images.is_our_image(service.image) and tagged in (release, None)
    has_plugin = release in (images.RUNTIME_RELEASES.values() if is_ours else [pins.VLLM_ASCEND])
    if not has_plugin and (service.spec.ffn or runtime.sampler == "AscendC"):
        message = f"The FFN role and the sampler need {pins.VLLM_ASCEND}, and this is {release}."
        fix = f"Remove spec.runtime.image and {stated}, to use the chart's image."
        yield PLUGIN_VERSION.at(field, message, fix)
    elif release != judged:
        message = f"No profile describes vllm-ascend {release}, so it is judged as {judged}."
        yield ENGINE_VERSION.at(field, message, "If a rule is wrong for it, list it in spec.waive.")
    if tagged and tagged != release:
        message = f"It is {release}, and by its name the image holds {tagged}."
        yield ENGINE_VERSION.at(stated, message, f"Remove it, or name an image of {release}.")


def _runner(service: ResolvedService) -> Findings:
    spec, known, field = service.spec, service.profile, "spec.runtime.modelRunner"
    if (asked := spec.runtime.model_runner) and asked not in known.runners:
        message = f"vllm-ascend {known.release} has no model runner {asked}."
        yield MODEL_RUNNER.at(field, message, f"Remove it, to use {known.runners[0]}.")
        return
    splits_prompts = any(role.layout.prefill_context > 1 for role in service.roles.values())
    for feature, used, needed in (
        ("An FFN role", spec.ffn is not None, "V2"),
        ("The AscendC sampler", spec.runtime.sampler == "AscendC", "V2"),
        ("prefillContext", splits_prompts, known.behaviour.prefill_context_runner),
    ):
        if used and needed in known.runners and known.runner(spec.model_runner) != needed:
            message = f"{feature} needs model runner {needed}."
            yield MODEL_RUNNER.at(field, message, f"Set it to {needed}.")


def _sampler(service: ResolvedService) -> Findings:
    field, vocabulary = "spec.runtime.sampler", service.shape.vocabulary or 0
    having = chips.those_with(lambda can: can.sampler_kernel)
    if service.spec.accelerator not in having:
        message = f"It is built for {' and '.join(having)}, not for {service.spec.accelerator}."
        yield SAMPLER.at(field, message, "Use Native.")
    if vocabulary > _LARGEST_VOCABULARY:
        message = f"It filters up to {_LARGEST_VOCABULARY} tokens, and the model has {vocabulary}."
        yield SAMPLER.at(field, message, "Use Native.")
    yield UNPROVEN.at(field, _UNPROVEN, "Run aisctl qualify first, or use Native.")


def check(service: ResolvedService) -> Findings:
    """Check `spec.runtime`, and the features that depend on it."""
    spec = service.spec
    if spec.runtime.image:
        yield from _image(spec, spec.runtime.image)
    yield from _release(service)
    yield from _runner(service)
    if spec.runtime.sampler == "AscendC":
        yield from _sampler(service)
    if spec.ffn and FFN_CONNECTORS[spec.ffn.connector].shares_windows:
        yield UNPROVEN.at("spec.ffn.connector", _UNPROVEN, "Run aisctl qualify first, or use P2P.")
