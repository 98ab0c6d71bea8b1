"""One version names the wheel, the chart and the images, and no released code has it."""

import re
import subprocess
from pathlib import Path

from ascend_operator.engines import images
from ascend_runtime import pins
from tests.support import tools
from tests.support.released import RELEASED

ROOT = Path(__file__).parents[3]


def test_released_versions_keep_their_engine_and_are_not_reused():
    assert pins.VERSION not in RELEASED.values()
    for commit, version in RELEASED.items():
        show = ["git", "show", f"{commit}:runtime/ascend_runtime/pins.py"]
        then = subprocess.check_output(show, cwd=ROOT, text=True)
        assert f'VLLM_ASCEND: Final = "{images.RUNTIME_RELEASES[version]}"' in then


def test_the_changelog_has_each_version_and_begins_with_this_one():
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings == list(reversed(images.RUNTIME_RELEASES))


def test_make_dist_builds_the_wheel_and_the_chart(tmp_path):
    tools.folder()
    subprocess.run(["make", "--silent", "dist", f"DIST={tmp_path}"], cwd=ROOT, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        f"ascend_inference_operator-{pins.VERSION}-py3-none-any.whl",
        f"ascend-operator-{pins.VERSION}.tgz",
    }
