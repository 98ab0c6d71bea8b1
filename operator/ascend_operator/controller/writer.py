"""The writers of one operator, which share its Lease and its cache."""

from collections.abc import Callable

from ascend_operator.controller.cache import Cache
from ascend_operator.controller.writes.api import FencedApi
from ascend_operator.controller.writes.children import ChildWriter
from ascend_operator.controller.writes.ownership import Ownership
from ascend_operator.controller.writes.service import ServiceWriter
from ascend_runtime.kube import Kube


class Writer:
    def __init__(self, kube: Kube, cache: Cache, before_writing: Callable[[], None]) -> None:
        self.api = FencedApi(kube, cache, before_writing)
        self.service = ServiceWriter(self.api)
        self.ownership = Ownership(self.api, self.service)
        self.children = ChildWriter(self.api, self.ownership)
