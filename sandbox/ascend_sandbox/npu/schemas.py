"""Upstream's operator signatures, read from its releases at set-up and never retyped."""

import functools
import json
import os
import re
import tarfile
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from ascend_sandbox.npu.settings import SCHEMAS_VARIABLE

_LIBRARY = "torch_npu/lib/libtorch_npu.so"
_COMPILED_SCHEMA = re.compile(rb"\0(_?npu_\w+(?:\.out)?\([ -~]*\) -> [ -~]+)(?=\0)")
_DEFINITION = re.compile(r'ops\.def\(\s*((?:"(?:[^"\\]|\\.)*"\s*)+)\)')
_LITERAL = re.compile(r'"((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Schemas:
    """The signatures of the operators that torch-npu and vllm-ascend define."""

    torch_npu_version: str
    # torch namespace -> operator name, with `.out` for that overload -> schema
    namespaces: dict[str, dict[str, str]]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))


@functools.cache
def load() -> Schemas:
    """Read the signatures that set-up saved."""
    return Schemas(**json.loads(Path(os.environ[SCHEMAS_VARIABLE]).read_text()))


def extract(torch_npu_wheel: Path, vllm_ascend_sdist: Path) -> Schemas:
    """Find the signatures in the compiled library of one release and the source of the other."""
    with zipfile.ZipFile(torch_npu_wheel) as wheel:
        compiled = _COMPILED_SCHEMA.findall(wheel.read(_LIBRARY))
    found = {
        "npu": [schema.decode() for schema in compiled],
        "_C_ascend": _binding_schemas(vllm_ascend_sdist),
    }
    return Schemas(
        torch_npu_version=torch_npu_wheel.name.split("-")[1],
        namespaces={
            namespace: {schema.partition("(")[0]: schema for schema in texts}
            for namespace, texts in found.items()
        },
    )


def _binding_schemas(sdist: Path) -> list[str]:
    with tarfile.open(sdist) as archive:
        member = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/csrc/torch_binding.cpp")
        assert member is not None
        source = member.read().decode()
    # The file registers one library for the 310P, then one for every other chip.
    library = source.rpartition("TORCH_LIBRARY_EXPAND")[2]
    return [
        "".join(_LITERAL.findall(literals)).replace('\\"', '"').strip()
        for literals in _DEFINITION.findall(library)
    ]
