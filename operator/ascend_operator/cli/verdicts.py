"""What validate, render and explain do."""

import argparse
import sys

import yaml

from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from ascend_operator.cli import manifests
from ascend_operator.plan import meaning
from ascend_operator.render import objects, revision


def run(arguments: argparse.Namespace) -> int:
    try:
        services = [service for path in arguments.files for service in manifests.load(path)]
    except manifests.UnreadableError as failure:
        print(failure, file=sys.stderr)
        return 2
    status = 0
    for service in services:
        name = service["metadata"]["name"]
        verdict = review(name, service.get("spec"), Site(), None)
        for finding in verdict.findings:
            print(finding, file=sys.stderr)
        if not verdict.accepted:
            status = 1
        elif verdict.spec and arguments.offline_command == "render":
            built = revision.build(name, verdict.spec, Site(), None)
            owner = objects.Owner(name, service["metadata"].get("namespace", "default"))
            print(
                yaml.safe_dump_all(objects.everything(owner, built, meaning.controls(verdict.spec)))
            )
    return status
