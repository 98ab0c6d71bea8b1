"""All the objects of an accepted spec, as the controller would create them."""

from ascend_operator.plan import meaning
from ascend_operator.render import objects, revision
from tests.unit.plan.services import SITE


def everything(parsed_spec, name="test", site=SITE):
    built = revision.build(name, parsed_spec, site, None)
    return objects.everything(objects.Owner(name, "default"), built, meaning.controls(parsed_spec))


def pods(parsed_spec, name="test"):
    return [item for item in everything(parsed_spec, name) if item["kind"] == "Pod"]
