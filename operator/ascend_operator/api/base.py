"""What all API types share."""

from typing import Any, Final

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from ascend_runtime.contract import GROUP, SERVICE_LABEL

API_VERSION: Final = f"{GROUP}/v1alpha1"
SERVICE_KIND: Final = "AscendInferenceService"
ROLE_KIND: Final = "AscendInferenceRole"
GATEWAY_KIND: Final = "AscendInferenceGateway"
GATEWAY_LABEL: Final = f"{GROUP}/gateway"
# For each kind that owns objects, the label by which those name their owner.
OWNER_LABELS: Final = {SERVICE_KIND: SERVICE_LABEL, GATEWAY_KIND: GATEWAY_LABEL}
DNS_LABEL: Final = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"

Object = dict[str, Any]


class Model(BaseModel):
    """camelCase outside, snake_case inside. A field's docstring is its description."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def dump(self) -> Object:
        return self.model_dump(mode="json", exclude_none=True)
