"""Where a model's small files are read from: a folder, Hugging Face or ModelScope."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from ascend_operator.facts import location

# Indexes of the largest published models take about 30 MB.
LARGEST_FILE = 256 << 20
_SECONDS = 60
_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "MODELSCOPE_API_TOKEN")
_CHECK_ACCESS = "Check the URI; for a private or gated model, set spec.model.tokenSecret."
# Repositories carry the same weights for other runtimes, often several times over.
_OTHER_FOLDERS = {"coreml", "onnx", "openvino", "original", "runs"}
_OTHER_SUFFIXES = {".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"}


class InspectionError(Exception):
    """One line with the cause and the fix, and never a credential."""

    def __init__(self, message: str) -> None:
        for variable in _TOKENS:
            if token := os.environ.get(variable, "").strip():
                message = message.replace(token, "***")
        super().__init__(" ".join(re.sub(r"://[^/\s]*@", "://", message).split())[:1500])


@dataclass(frozen=True)
class Source:
    """A folder or hub repository whose small files can be read."""

    name: str
    # Each file's bytes, by its path in the model's folder.
    sizes: dict[str, int]
    read: Callable[[str], bytes]
    commit: str | None = None
    # False where a lone config.json was given, so that nothing is known of the other files.
    listed: bool = True


def _local(path: Path) -> Source:
    def read(name: str) -> bytes:
        file = path / name if listed else path
        try:
            with file.open("rb") as content:
                return content.read(LARGEST_FILE + 1)
        except OSError as failure:
            raise unreadable(file, failure) from None

    def unreadable(file: Path, failure: OSError) -> InspectionError:
        fix = "Check the path."
        if isinstance(failure, PermissionError):
            fix = f"Let user {os.getuid()} read it, or set decode's podTemplate securityContext."
        return InspectionError(f"Cannot read {file}: {failure.strerror}. {fix}")

    try:
        listed = path.is_dir()
        if not listed:
            return Source(str(path), {"config.json": path.stat().st_size}, read, listed=False)
        sizes = {file.name: file.stat().st_size for file in path.iterdir() if file.is_file()}
    except OSError as failure:
        raise unreadable(path, failure) from None
    return Source(str(path), sizes, read)


def wanted(names: list[str]) -> list[str]:
    """Leave out the weights that vLLM would not load."""
    paths = [PurePosixPath(name) for name in names]
    with_safetensors = {path.parent for path in paths if path.suffix == ".safetensors"}

    def is_needless(path: PurePosixPath) -> bool:
        is_second_copy = path.name.startswith("pytorch_model") and path.parent in with_safetensors
        is_foreign = path.suffix in _OTHER_SUFFIXES or path.parts[0] in _OTHER_FOLDERS
        return is_second_copy or is_foreign

    if stray := next((p for p in paths if p.is_absolute() or ".." in p.parts or not p.parts), None):
        raise InspectionError(f"The hub lists a file at {stray}. Check the mirror.")
    return [str(path) for path in paths if not is_needless(path)]


def require_fetchable(uri: str, sizes: dict[str, int]) -> None:
    """Hugging Face's client fetches its largest files only by Xet, which is off with a mirror."""
    from huggingface_hub import constants

    limit = constants.MAX_HTTP_DOWNLOAD_SIZE
    too_large = [name for name in wanted(list(sizes)) if sizes[name] > limit]
    if too_large and constants.HF_HUB_DISABLE_XET:
        raise InspectionError(
            f"{too_large[0]} of {uri} has {sizes[too_large[0]] / 10**9:.1f} GB. Without Xet, as "
            f"with a mirror, Hugging Face's client fetches no file over {limit // 10**9} GB. Put "
            "the model on a volume."
        )


def refusal(uri: str, status: int) -> InspectionError:
    """Explain a hub's error status."""
    fix = _CHECK_ACCESS if status < 429 else "Check the hub or its mirror; it may be busy."
    return InspectionError(f"The hub answered {status} for {uri}. {fix}")


def unreachable(uri: str, endpoint: str, failure: Exception) -> InspectionError:
    """Name only the kind of fault: a client's own text can quote a header."""
    cause = getattr(failure, "reason", None) or type(failure).__name__
    return InspectionError(
        f"Cannot get {uri} from {endpoint} ({cause}). Name a mirror in the Helm values, set a "
        "proxy in decode's env, or put the model on a volume."
    )


def hugging_face_error(uri: str, failure: Exception) -> InspectionError:
    """Explain any exception of Hugging Face's client."""
    # Imported late, here and below, so that `aisctl validate` starts quickly.
    from huggingface_hub import constants, errors

    # A download wraps the hub's answer in an error about its own cache.
    if isinstance(failure, errors.LocalEntryNotFoundError) and failure.__cause__:
        failure = cast("Exception", failure.__cause__)
    if isinstance(failure, errors.RevisionNotFoundError):
        return InspectionError(f"{uri} names a revision that the hub lacks. Correct it.")
    if isinstance(failure, errors.GatedRepoError):
        return InspectionError(
            f"{uri} is gated. Accept its terms on the hub, and put that account's token in "
            "spec.model.tokenSecret."
        )
    if isinstance(failure, errors.HfHubHTTPError):
        return refusal(uri, failure.response.status_code)
    return unreachable(uri, constants.ENDPOINT, failure)


def model_scope_endpoint() -> str:
    """The hub or mirror that the pod's variables name."""
    domain = os.environ.get("MODELSCOPE_DOMAIN") or "www.modelscope.cn"
    return (domain if "://" in domain else f"https://{domain}").rstrip("/")


def _hugging_face(uri: str, where: location.Location) -> Source:
    import huggingface_hub as hub
    from huggingface_hub import constants

    def read(name: str) -> bytes:
        try:
            return Path(hub.hf_hub_download(where.source, name, revision=info.sha)).read_bytes()
        except Exception as failure:
            raise hugging_face_error(uri, failure) from None

    # The client's transport errors share no base class from one release to the next.
    try:
        info = hub.model_info(
            where.source, revision=where.revision, files_metadata=True, timeout=_SECONDS
        )
        named = info.siblings or ()
        sizes = {file.rfilename: file.size for file in named if file.size is not None}
        if len(sizes) < len(named):
            # Some mirrors give sizes only here, and list a branch but not its commit.
            tree = hub.list_repo_tree(where.source, revision=where.revision, recursive=True)
            sizes = {file.path: file.size for file in tree if isinstance(file, hub.RepoFile)}
    except Exception as failure:
        raise hugging_face_error(uri, failure) from None
    if not location.is_commit(info.sha):
        raise InspectionError(f"{constants.ENDPOINT} names no commit for {uri}. Check the mirror.")
    require_fetchable(uri, sizes)
    return Source(uri, sizes, read, info.sha)


def _ask_model_scope(where: location.Location, route: str, **query: str) -> bytes:
    """Over plain HTTP, since ModelScope's own client reads a file only by writing it to disk."""
    import urllib.error
    import urllib.parse
    import urllib.request
    from http.client import HTTPException

    endpoint = model_scope_endpoint()
    try:
        request = urllib.request.Request(
            f"{endpoint}/api/v1/models/{where.source}/{route}?{urllib.parse.urlencode(query)}"
        )
        if token := os.environ.get("MODELSCOPE_API_TOKEN", "").strip():
            # Large files redirect to another host, which must not see the token.
            request.add_unredirected_header("Cookie", f"m_session_id={token}")
        with urllib.request.urlopen(request, timeout=_SECONDS) as response:
            content: bytes = response.read(LARGEST_FILE + 1)
            return content
    except urllib.error.HTTPError as failure:
        raise refusal(where.hub_uri, failure.code) from None
    except (OSError, ValueError, HTTPException) as failure:
        raise unreachable(where.hub_uri, endpoint, failure) from None


def model_scope_commit(where: location.Location) -> str:
    """The commit that a branch or tag names now."""
    if where.is_pinned:
        return str(where.revision)
    query = {"Ref": where.revision or "master", "PageNumber": "1", "PageSize": "1"}
    history = _ask_model_scope(where, "commits", **query)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if location.is_commit(commit := json.loads(history)["Data"]["Commit"][0]["Id"]):
            return str(commit)
    raise InspectionError(
        f"{model_scope_endpoint()} names no commit for {where.hub_uri}. Correct the revision, or "
        "write a commit's full id after the @."
    )


def _model_scope(uri: str, where: location.Location) -> Source:
    commit = model_scope_commit(where)

    def read(name: str) -> bytes:
        return _ask_model_scope(where, "repo", Revision=commit, FilePath=name)

    listing = _ask_model_scope(where, "repo/files", Revision=commit, Recursive="true")
    try:
        sizes = {str(f["Path"]): int(f["Size"]) for f in json.loads(listing)["Data"]["Files"]}
    except (ValueError, KeyError, TypeError):
        message = f"{model_scope_endpoint()} lists no files for {uri}. {_CHECK_ACCESS}"
        raise InspectionError(message) from None
    return Source(uri, sizes, read, commit)


def locate(given: str) -> Source:
    """Open a folder, a lone config.json or a hub URI."""
    if "://" not in given:
        return _local(Path(given))
    where = location.parse(given)
    if where is None or not where.on_hub:
        raise InspectionError("Give a folder, hf://org/name or modelscope://org/name.")
    return _hugging_face(given, where) if where.scheme == "hf" else _model_scope(given, where)
