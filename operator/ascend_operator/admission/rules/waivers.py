"""Waivers"""

from collections.abc import Mapping

from ascend_operator.admission.findings import Findings, Rule, correction, quote

WAIVER = Rule("waiver", "`waive` lists only rules that can be waived.")

# Rules that no longer exist, and that stored manifests may still list.
_RETIRED = (
    "ffn-window",
    "kv-pool-load-failure",
    "rollout-gap",
    "superpod",
)


def check_ids(waived: list[str], rules: Mapping[str, Rule]) -> Findings:
    """Check `spec.waive` against all rules, which only the caller knows."""
    for index, name in enumerate(waived):
        field, rule = f"spec.waive[{index}]", rules.get(name)
        if name in _RETIRED:
            continue
        if rule is None:
            fix = correction(name, rules, "Use the id that ends a finding.")
            yield WAIVER.at(field, f"There is no rule {quote(name)}.", fix)
        elif rule.severity == "error" and not rule.waivable:
            message = f"Rule {name} rests on no estimate and no engine version."
            yield WAIVER.at(field, message, "Remove it, and follow that rule's fix.")
