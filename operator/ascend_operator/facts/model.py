"""What inspection keeps of a model's files. Revisions store it, and it must stay under 4 KB."""

from pydantic import ConfigDict, Field

from ascend_operator.api.base import Model, Object


class _Stored(Model):
    # Another release of the operator may have written it.
    model_config = ConfigDict(extra="ignore")


class ModelFacts(_Stored):
    config: Object = Field(default_factory=dict)
    """The keys of config.json that admission reads, with the language model's at the top."""
    commit: str | None = None
    """The hub commit that was read."""
    draft_commit: str | None = None
    """The draft model's."""
