"""Runs the members of a star, or both sides of a session, as forked processes."""

import multiprocessing
import traceback

from ascend_sandbox.npu.settings import FABRIC_VARIABLE
from tests.engine.instance import Processes

FABRICS = ("HCCS", "RoCE")
# Each connector, on each fabric that it can use.
LINKS = (("P2P", "HCCS"), ("P2P", "RoCE"), ("CAMP2P", "HCCS"))


def run_members(*members, variables=None, fabric="HCCS"):
    """Call each function in its own process; return what each returned or raised."""
    pipes = [multiprocessing.Pipe() for _ in members]

    def report(work, pipe):
        try:
            pipe.send(work())
        except Exception as error:
            traceback.print_exc()
            pipe.send(error)

    with Processes() as processes:
        for index, (work, (_, theirs)) in enumerate(zip(members, pipes, strict=True)):
            apart = {"HCCL_IF_IP": f"127.0.0.{1 + index}", FABRIC_VARIABLE: "roce"}
            own = (variables or {}) | (apart if fabric == "RoCE" else {})
            processes.fork(str(index), own, report, work, theirs)
            theirs.close()
        outcomes = []
        for index, (ours, _) in enumerate(pipes):
            assert ours.poll(120), processes.log(str(index))
            outcomes.append(ours.recv())
        return outcomes
