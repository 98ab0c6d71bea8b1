"""The commits that count as released, with the version that each called itself."""

import shutil
from pathlib import Path

RELEASED = {"68d3dd1": "0.1.0", "85f838e": "0.1.0"}


def chart_that_runs(
    checkout: Path, target: Path, module: str = "ascend_operator.controller"
) -> Path:
    """A copy of a checkout's chart, which mounts that code over the sandbox's operator image."""
    shutil.copytree(checkout / "charts/ascend-operator", target)
    deployment = target / "templates/deployment.yaml"
    code = "/released/operator:/released/runtime:/released"
    deployment.write_text(
        deployment.read_text()
        .replace("ascend_operator.controller", module)
        .replace(
            "          volumeMounts:\n",
            f"          env: [{{name: PYTHONPATH, value: '{code}'}}]\n"
            "          volumeMounts:\n            - {name: released, mountPath: /released}\n",
        )
        .replace(
            "      volumes:\n",
            f"      volumes:\n        - {{name: released, hostPath: {{path: '{checkout}'}}}}\n",
        )
    )
    return target
