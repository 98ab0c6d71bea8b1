"""The ConfigMap from which a service's routers learn which gateways to let in."""

from collections.abc import Mapping

from ascend_operator.api.base import Object
from ascend_operator.plan import names
from ascend_operator.plan.gateway import Key, may_use, named_gateways
from ascend_operator.render.objects import Owner
from ascend_operator.render.proxy import named
from ascend_operator.render.revision import Revision


def objects(owner: Owner, revision: Revision, public_keys: Mapping[Key, list[str]]) -> list[Object]:
    """A service without keys gets it too, for the routers of an edit that adds or removes them."""
    if not public_keys:
        return []
    allowed = named_gateways(revision.router_settings())
    data = {
        ".".join(gateway): "\n".join(keys)
        for gateway, keys in public_keys.items()
        if may_use(gateway, owner.namespace, allowed)
    }
    item = named("v1", "ConfigMap", names.trusted_gateways(owner.name), data=data)
    return [owner.adopt(item)] if data else []
