"""The rules page, generated from the rules."""

from ascend_operator.admission.review import RULES


def markdown() -> str:
    rows = "".join(f"| `{rule.id}` | {rule.summary} |\n" for rule in RULES)
    return f"# Admission rules\n\n| Rule | Holds when |\n|---|---|\n{rows}"
