"""Lists and fetches one revision's files, with each hub's own client."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from ascend_operator.facts.location import Location
from ascend_operator.inspector import sources


class Listed(NamedTuple):
    """What a hub says of a file."""

    size: int
    # Known for large files.
    sha256: str | None


class Hub(Protocol):
    """One revision of one repository. Both calls raise `InspectionError`."""

    def listing(self) -> dict[str, Listed]:
        """The files that an engine may read, by path."""

    def fetch(self, name: str, listed: Listed, folder: Path) -> None:
        """Write one file to its path under `folder`."""


def _sha256(text: str | None) -> str | None:
    return text if text and re.fullmatch(r"[0-9a-f]{64}", text) else None


def _is_of_the_disk(failure: Exception) -> bool:
    """Network errors are OSErrors too, but neither client leaves them their number."""
    return isinstance(failure, OSError) and failure.errno is not None


class HuggingFace:
    """Its client starts an interrupted file again, so a download resumes file by file."""

    def __init__(self, where: Location, partial: Path) -> None:
        import huggingface_hub

        self._client, self._where = huggingface_hub, where
        shutil.rmtree(partial, ignore_errors=True)

    def _explained(self, failure: Exception) -> Exception:
        if _is_of_the_disk(failure):
            return failure
        return sources.hugging_face_error(self._where.hub_uri, failure)

    def listing(self) -> dict[str, Listed]:
        client, repository, revision = self._client, self._where.source, self._where.revision
        try:
            info = client.model_info(repository, revision=revision, files_metadata=True, timeout=60)
            # A branch may move during the download.
            self._commit, found = info.sha or revision, {}
            files = {file.rfilename: file for file in info.siblings or ()}
            for name in sources.wanted(list(files)):
                if (file := files[name]).size is not None and file.blob_id:
                    found[name] = Listed(file.size, _sha256(file.lfs.sha256) if file.lfs else None)
                    continue
                # Some mirrors list only names.
                url = client.hf_hub_url(repository, name, revision=self._commit)
                described = client.get_hf_file_metadata(url, timeout=60, retry_on_errors=True)
                found[name] = Listed(described.size or 0, _sha256(described.etag))
            sizes = {name: listed.size for name, listed in found.items()}
            sources.require_fetchable(self._where.hub_uri, sizes)
        except sources.InspectionError:
            raise
        except Exception as failure:
            raise self._explained(failure) from None
        return found

    def fetch(self, name: str, listed: Listed, folder: Path) -> None:
        try:
            self._client.hf_hub_download(
                self._where.source, name, revision=self._commit, local_dir=folder
            )
        except Exception as failure:
            raise self._explained(failure) from None


class ModelScope:
    """Its client resumes within a file."""

    def __init__(self, where: Location, _partial: Path) -> None:
        import modelscope_hub

        self._where, self._endpoint = where, sources.model_scope_endpoint()
        token = os.environ.get("MODELSCOPE_API_TOKEN", "").strip() or None
        self._api = modelscope_hub.HubApi(endpoint=self._endpoint, token=token)

    def _explained(self, failure: Exception) -> Exception:
        if status := getattr(failure, "status_code", None):
            return sources.refusal(self._where.hub_uri, status)
        if _is_of_the_disk(failure):
            return failure
        return sources.unreachable(self._where.hub_uri, self._endpoint, failure)

    def listing(self) -> dict[str, Listed]:
        where = self._where
        # A branch may move during the download.
        self._commit = sources.model_scope_commit(where)
        try:
            listed = self._api.list_repo_files(where.source, "model", revision=self._commit)
        except Exception as failure:
            raise self._explained(failure) from None
        files = {f.path: Listed(f.size, _sha256(f.sha256)) for f in listed if not f.is_dir}
        return {name: files[name] for name in sources.wanted(list(files))}

    def fetch(self, name: str, listed: Listed, folder: Path) -> None:
        where = self._where
        try:
            self._api.download_file(
                where.source,
                "model",
                name,
                revision=self._commit,
                local_dir=folder,
                file_size=listed.size,
            )
        except Exception as failure:
            raise self._explained(failure) from None


HUBS: dict[str, Callable[[Location, Path], Hub]] = {"hf": HuggingFace, "modelscope": ModelScope}
