"""Where a model's small files are read from."""

from pathlib import Path

from ascend_operator.facts import location


class InspectionError(Exception):
    """One line with the cause and the fix."""


def config_of(given: str) -> tuple[bytes, str | None]:
    where = location.parse(given)
    try:
        if where and where.scheme == "hf":
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(where.source, "config.json", revision=where.revision))
            return file.read_bytes(), file.parent.name
        path = Path(given)
        return (path / "config.json" if path.is_dir() else path).read_bytes(), None
    except OSError as failure:
        cause = type(failure).__name__
        raise InspectionError(f"Cannot read config.json of {given} ({cause}).") from None
