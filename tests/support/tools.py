"""The folder of the pinned kubectl and Helm; run as a module, it prints that."""

import sys

from ascend_sandbox.supply import software


def folder():
    return software.ensure_tools(lambda step: print(step, file=sys.stderr))


if __name__ == "__main__":
    print(folder())
