"""`aisctl doctor`: checks a cluster, and prints the Helm values that fit it."""

import argparse
import asyncio
import dataclasses
from collections.abc import Iterator

import aiohttp
import yaml

from ascend_operator.cli import terminal
from ascend_operator.cli.commands.doctor import checks
from ascend_operator.cli.commands.doctor import nodes as doctor_nodes
from ascend_operator.cli.commands.doctor import survey as doctor_survey
from ascend_operator.cli.commands.doctor.checks import dotted
from ascend_operator.cli.commands.doctor.nodes import Problem
from ascend_operator.cli.commands.doctor.survey import Survey
from ascend_operator.cli.commands.doctor.values import Proposal
from ascend_operator.cli.manifests.kubectl_yaml import Dumper
from ascend_operator.facts.pools import SUPERPOD_LABEL
from ascend_runtime.kube import ApiError, Kube, NoClusterError

FITS, HAS_ERRORS, UNREADABLE = 0, 1, 2


def _found(survey: Survey, proposal: Proposal) -> Iterator[str]:
    def release(version: tuple[int, int] | None) -> str:
        return f"MindCluster {dotted(version)}" if version else "of an unknown release"

    yield f"Kubernetes {survey.kubernetes}"
    for plugin in survey.plugins or ():
        switch = f"-volcanoType={str(plugin.volcano_type).lower()}"
        yield f"Device plugin {plugin.name}, {release(plugin.release)}, {switch}"
    for volcano in survey.schedulers or ():
        yield f"Scheduler {volcano.name}, {release(volcano.release)}"
    for name, nodes in sorted(proposal.members.items()):
        usable, devices = sum(n.allocatable for n in nodes), sum(n.devices for n in nodes)
        superpods = {n.labels[SUPERPOD_LABEL] for n in nodes if SUPERPOD_LABEL in n.labels}
        counts = f"nodes: {len(nodes)}, allocatable devices: {usable} of {devices}"
        yield f"Pool {name}, {counts}" + (f", superpods: {len(superpods)}" if superpods else "")
    if survey.installed is not None:
        yield f"Operator {', '.join(survey.installed) or 'not installed'}"


async def _survey(arguments: argparse.Namespace) -> Survey | Problem:
    try:
        async with await Kube.connect(arguments.kubeconfig) as kube:
            return await doctor_survey.take(kube, arguments.namespace or kube.namespace)
    except (NoClusterError, aiohttp.ClientError, TimeoutError) as error:
        message, fix = f"No cluster answers ({error or 'timed out'}).", "Check KUBECONFIG."
    except ApiError as error:
        message = f"The cluster refused a request: {error}."
        fix = "Use an account that may list nodes." if error.status in (401, 403) else "Try again."
    return Problem("unreadable", "error", message, fix)


def run(arguments: argparse.Namespace) -> int:
    """Print the findings to standard error and the values to standard output, or all as JSON."""
    survey = asyncio.run(_survey(arguments))
    if isinstance(survey, Problem):
        status, found, problems, unseen, values = UNREADABLE, [], [survey], [], None
    else:
        nodes = doctor_nodes.npu_nodes(survey.nodes)
        proposal = Proposal(survey, nodes)
        found, unseen, values = list(_found(survey, proposal)), survey.unseen, proposal.values
        problems = [*checks.problems(survey, nodes, values), *proposal.problems]
        status = HAS_ERRORS if any(problem.severity == "error" for problem in problems) else FITS
    if arguments.output == "json":
        findings = list(map(dataclasses.asdict, problems))
        terminal.print_json(
            {"found": found, "findings": findings, "unseen": unseen, "values": values}
        )
        return status
    for line in found:
        terminal.remark(line)
    for problem in problems:
        terminal.remark(
            f"{problem.severity}: {problem.message} Fix: {problem.fix} [{problem.check}]"
        )
    if unseen:
        terminal.remark(f"Not checked, for lack of permission: {'; '.join(unseen)}.")
    if values:
        print("# Helm values that fit this cluster, from aisctl doctor")
        print(yaml.dump(values, Dumper=Dumper, sort_keys=False), end="")
    return status
