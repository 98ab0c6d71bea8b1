"""The models of a gateway, as its latest configuration has them."""

import math
import time

from ascend_runtime.gateway.config import Config
from ascend_runtime.gateway.services import Service, Side
from ascend_runtime.gateway.tenants import Tenant
from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.front.gateway_keys import authorization

_LONGEST_NAME = 256


class Catalog:
    """A service keeps its queue and connections from one configuration to the next."""

    def __init__(self, private_key: str) -> None:
        self.services: dict[str, Service] = {}
        self.models: dict[str, tuple[Side, ...]] = {}
        self._private_key = private_key
        self._started = time.time()

    def configure(self, config: Config) -> None:
        known, self.services = self.services, {}
        for name, found in config.services.items():
            service = self.services[name] = known.get(name) or Service(
                name, found, b"Authorization: %b\r\n" % authorization(self._private_key, name)
            )
            # With nobody to overtake, requests may as well wait in the engines.
            is_shared = len(config.tenants) > 1
            capacity = math.ceil(found.capacity / config.replicas) if is_shared else math.inf
            service.configure(found, capacity)
        self.models = {
            model: tuple(Side(self.services[s.service], s.served_name, s.weight) for s in sides)
            for model, sides in config.models.items()
        }

    def find(self, tenant: Tenant, model: object) -> tuple[str, tuple[Side, ...]]:
        """A model that the tenant may not use is as unknown as one that does not exist."""
        if model in (None, "") and len(usable := self._usable(tenant)) == 1:
            model = usable[0]
        if not model or not isinstance(model, str):
            message = "Give `model` as one of the names in GET /v1/models."
            raise RequestError(400, "invalid_model", message, "model")
        if model not in self.models or not tenant.may_use(model):
            message = f"The model `{model[:_LONGEST_NAME]}` does not exist. See GET /v1/models."
            raise RequestError(404, "model_not_found", message, "model")
        return model, self.models[model]

    def listing(self, tenant: Tenant) -> Object:
        """The answer to GET /v1/models, with the fields of both vendors."""
        names = self._usable(tenant)
        shared = {
            "object": "model",
            "created": int(self._started),
            "owned_by": "ascend-inference",
            "type": "model",
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
        }
        models = [{"id": name, "display_name": name, **shared} for name in names]
        return {"object": "list", "data": models, "has_more": False}

    def _usable(self, tenant: Tenant) -> list[str]:
        return [name for name, sides in self.models.items() if sides and tenant.may_use(name)]
