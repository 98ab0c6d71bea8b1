"""A service that was exposed without keys before that was refused."""

from ascend_operator.admission.review import review
from tests.unit.admission.builders import judge, rules, spec
from tests.unit.plan import services

EXPOSED = "router: {service: {type: LoadBalancer}%s}"


def test_it_is_kept_and_scaled_and_its_next_edit_must_choose():
    running = judge(EXPOSED % "").service.identity

    def verdict(edit):
        return review("test", spec(edit), services.SITE, None, running)

    scaled = verdict(EXPOSED % "" + ", decode: {replicas: 3}")
    assert (scaled.accepted, rules(scaled.warnings)) == (True, {"router-open"})
    assert rules(verdict(EXPOSED % ", limits: {attempts: 1}").errors) == {"router-open"}
    chosen = verdict(EXPOSED % ", allowAnonymous: true")
    assert (chosen.findings, chosen.service.identity.roles) == ((), running.roles)


def test_media_hosts_replace_no_engine():
    before, after = (judge(each).service.identity for each in ("", "model: {mediaHosts: [a.svc]}"))
    assert before.roles == after.roles
    assert before.router != after.router
