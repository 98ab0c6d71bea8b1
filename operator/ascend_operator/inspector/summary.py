"""A model's files, cut down to facts."""

import json

from ascend_operator.facts.model import ModelFacts
from ascend_operator.inspector.sources import config_of


def inspect(model: str, draft: str | None = None) -> ModelFacts:
    content, commit = config_of(model)
    config = {key: value for key, value in json.loads(content).items() if isinstance(value, int)}
    return ModelFacts(config=config, commit=commit, draft_commit=draft and config_of(draft)[1])
