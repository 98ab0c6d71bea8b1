"""Loading the operators, and the self-check that preflight runs."""

import shutil

import pytest

from ascend_runtime import ops
from ascend_runtime.ops import library, sampler, selfcheck, windows
from ascend_sandbox.supply import kernels


def failure(name):
    with pytest.raises(ops.OperatorError) as raised:
        selfcheck.check(name)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_sampler_passes_until_it_ignores_p(monkeypatch):
    selfcheck.check("sampler")
    working = sampler.Filter.__call__
    monkeypatch.setattr(sampler.Filter, "__call__", lambda self, x, k, p: working(self, x, k, None))
    assert "differs from its reference" in failure("sampler")


def test_transfer_passes_until_it_loses_a_row(monkeypatch):
    selfcheck.check("CAMP2P")
    post = windows.Transfers.post
    monkeypatch.setattr(
        windows.Transfers, "post", lambda self, rows, *rest: post(self, rows[:-1], *rest)
    )
    assert "differ from their reference" in failure("CAMP2P")


def test_a_device_error_becomes_one_line(monkeypatch):
    def crash(*_args):
        raise RuntimeError("vector core exception\nframe #0")

    monkeypatch.setattr(sampler.Filter, "__call__", crash)
    assert failure("sampler").endswith("failed: vector core exception")


def test_unknown_operator_is_named():
    assert "no operator 'P2P'; there are sampler, CAMP2P" in failure("P2P")


@pytest.mark.parametrize(
    ("folder", "message"), [("", "AIS_OPS_DIR is not set"), ("ops", "must be an absolute path")]
)
def test_folder_must_be_given_and_absolute(monkeypatch, folder, message):
    monkeypatch.setenv(ops.DIRECTORY_VARIABLE, folder)
    assert message in failure("sampler")


def test_broken_library_is_named(monkeypatch, tmp_path):
    (tmp_path / ops.LIBRARY).write_text("not a library")
    monkeypatch.setenv(ops.DIRECTORY_VARIABLE, str(tmp_path))
    assert f"{tmp_path / ops.LIBRARY} does not load" in failure("CAMP2P")


def test_without_a_compiler_set_up_goes_on_and_the_operators_refuse(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "folder", lambda: tmp_path / "kernels")
    monkeypatch.setenv("CXX", "no-such-compiler")
    said = []
    monkeypatch.setenv(ops.DIRECTORY_VARIABLE, str(kernels.ensure(said.append)))
    assert "will not start. No C++ compiler was found" in said[-1]
    assert "were not built" in failure("sampler")


def test_a_changed_source_is_built_anew(monkeypatch, tmp_path):
    built = kernels.folder()
    assert built == library.path().parent
    monkeypatch.setattr(ops, "SOURCES", shutil.copytree(ops.SOURCES, tmp_path / "csrc"))
    assert kernels.folder() == built
    with open(ops.SOURCES / "kernels" / "pool.h", "a") as source:
        source.write("\n")
    assert kernels.folder() != built
