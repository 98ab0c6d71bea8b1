"""`python -m ascend_operator.controller`: the operator, as the chart's Deployment runs it."""

import argparse
import logging

import kopf
import uvloop

from ascend_operator.controller import handlers, options  # noqa: F401 - it registers the handlers


async def run(flags: argparse.Namespace) -> None:
    """What `kopf run` does, with the flags given."""
    await kopf.operator(
        clusterwide=not flags.namespace, namespaces=flags.namespace, memo=kopf.Memo(flags=flags)
    )


def main() -> None:
    """Run the operator until it is told to stop."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    uvloop.run(run(options.of_command_line()))


if __name__ == "__main__":
    main()
