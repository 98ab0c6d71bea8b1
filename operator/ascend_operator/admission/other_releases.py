"""The fix for a flag, option or variable that the service's engine release does not have."""

from ascend_operator.admission.findings import one_of
from ascend_operator.engines import profile as profiles
from ascend_operator.engines.profile import EngineProfile

FIELD = "spec.runtime.release"
_NESTED = "--additional-config.scheduler_config"


def way_out(releases: list[str]) -> str:
    """How to run one of these releases, as part of a sentence."""
    return f"set {FIELD} to {one_of(releases[::-1])}, with no runtime.image or one of that release"


def fix(profile: EngineProfile, setting: str) -> str | None:
    """None unless the setting has another name here, or another release has it."""
    releases = profiles.releases_with(setting)
    if other := profile.other_name(setting):
        otherwise = f" Or {way_out(releases)}." if releases else ""
        return f"In vllm-ascend {profile.release}, use {other}.{otherwise}"
    if setting.startswith(f"{_NESTED}="):
        return "Move its keys to the top of --additional-config."
    return f"Remove it, or {way_out(releases)}." if releases else None
