"""The rules page, generated from the rules."""

from ascend_operator.admission import topics
from ascend_operator.admission.findings import Rule
from ascend_operator.admission.rules import gateways

_OPENING = """\
# Admission rules

`make generate` writes this page from the rules. `aisctl validate`, the webhook and the controller
run the same ones. They follow the service's [engine release](validation.md#engine-releases),
and were checked against its source and on the emulated NPU, not on hardware.

A finding gives the field, the reason, a fix and the rule's id. Where the layout is at fault, the
fix is the nearest layout that passes. A waivable rule rests on an estimate or on the engine's
version, and a manifest can turn its errors into warnings:

```yaml
spec:
  waive: [memory-weights]
```
"""


def _row(rule: Rule) -> str:
    outcome = "Warning" if rule.severity == "warning" else "Refused"
    return f"| `{rule.id}` | {rule.summary} | {outcome}{', waivable' if rule.waivable else ''} |\n"


def markdown() -> str:
    """The text of docs/rules.md."""
    sections = [_OPENING]
    for module, rules in (topics.RULES | {gateways: gateways.RULES}).items():
        heading = f"## {(module.__doc__ or '').strip()}\n\n"
        table = "| Rule | What must hold | Otherwise |\n|---|---|---|\n"
        sections.append(heading + table + "".join(map(_row, rules)))
    return "\n".join(sections)
