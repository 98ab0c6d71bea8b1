"""A valid spec to start from, so that each test shows only what it changes."""

import yaml

from tests.unit.plan import services


def spec(changes="", model="Qwen3-8B"):
    """`changes` is the inside of a YAML flow mapping."""
    changed = yaml.safe_load(f"{{{changes}}}") if isinstance(changes, str) else dict(changes)
    source = {"uri": f"pvc://models/{model}", "maxLength": 4096, **changed.pop("model", {})}
    return {"accelerator": "A2", "model": source, "decode": {}, **changed}


def judge(changes="", model="Qwen3-8B", shape=None, **facts):
    known = services.facts_for(spec(model=model), **facts)
    known = known.model_copy(update={"shape": known.shape.model_copy(update=shape or {})})
    return services.review("test", spec(changes, model), services.SITE, known)


def rules(findings):
    return {finding.rule for finding in findings}
