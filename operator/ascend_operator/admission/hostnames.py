"""What the Gateway API asks of an HTTPRoute's host names."""

import ipaddress
from contextlib import suppress

from ascend_operator.admission import pod_shape
from ascend_operator.admission.findings import Findings, quote
from ascend_operator.admission.rules.schema import FIELD_VALUE
from ascend_operator.api.spec import ParentRef


def _is_address(text: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False


def check(parents: list[ParentRef], hostnames: list[str], path: str) -> Findings:
    """Check the fields under `path` from which an HTTPRoute is made."""
    if hostnames and not parents:
        message = "They are the HTTPRoute's, and without parentRefs there is none."
        yield FIELD_VALUE.at(
            f"{path}.hostnames", message, f"Add {path}.parentRefs, or remove them."
        )
    for index, name in enumerate(hostnames):
        field = f"{path}.hostnames[{index}]"
        if _is_address(name) or any(pod_shape.form_faults(name.removeprefix("*."), "name", field)):
            fix = "Write it like llm.example.com or *.example.com, with no scheme or port."
            yield FIELD_VALUE.at(field, f"{quote(name)} is not a host name.", fix)
