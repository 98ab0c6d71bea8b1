"""A hub that speaks both Hugging Face's and ModelScope's protocol, and can be made to fail."""

import contextlib
import hashlib
import json
import os
import re
import socketserver
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from ascend_sandbox.cluster import relay

# Every repository starts at this commit, so the cache gives all their folders the same name.
COMMIT = "c0" * 20
_ROUTE = re.compile(r"/(?:api/models/|api/v1/models/)?([^/]+/[^/]+)(?:/(.*))?")


class Hub:
    def __init__(self):
        # Each repository's latest files and commit, and the files of its earlier commits.
        self.repositories, self.heads, self.history = {}, {}, {}
        # A sparse mirror lists no hashes. It can be made to answer one HEAD request with 429.
        self.is_sparse, self.busy_once_at, self.asked_about = False, None, []
        # By name, what the listing claims in place of a file's size.
        self.sizes = {}
        # The downloads that began, by repository and file.
        self.fetched = Counter()
        self.token, self.is_gated, self.is_down = None, False, False
        self.corrupt = set()
        # A file of this name stops halfway, until `release` is set.
        self.held, self.release = None, threading.Event()

    def publish(self, repository, folder):
        self.repositories[repository] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def push(self, repository, commit, files):
        """Move every branch of the repository."""
        self.history[repository, self.heads.get(repository, COMMIT)] = self.repositories[repository]
        self.heads[repository], self.repositories[repository] = commit, files

    def at(self, repository, revision):
        if (repository, revision) in self.history:
            return revision, self.history[repository, revision]
        return self.heads.get(repository, COMMIT), self.repositories.get(repository)

    def hold(self, name):
        self.held, self.release = name, threading.Event()

    def once_each(self, repository):
        return {(repository, name): 1 for name in self.repositories[repository]}


def _sibling(hub, name, data):
    found = {"rfilename": name, "size": hub.sizes.get(name, len(data))}
    if not hub.is_sparse:
        found["blobId"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    if not hub.is_sparse and _is_in_lfs(name):
        found["lfs"] = {"size": found["size"], "sha256": _etag(name, data), "pointerSize": 134}
    return found


def _is_in_lfs(name):
    return name.endswith(".safetensors")


def _etag(name, data):
    """Hugging Face gives a SHA-256 only for the files that are in Git LFS."""
    return (hashlib.sha256 if _is_in_lfs(name) else hashlib.sha1)(data).hexdigest()


def _listing(hub, repository, commit, files, route):
    if route == "commits":
        return {"Code": 200, "Data": {"Commit": [{"Id": commit}]}}
    if route != "repo/files":
        siblings = [_sibling(hub, name, data) for name, data in files.items()]
        return {"id": repository, "sha": commit, "siblings": siblings}
    listed = [
        {"Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    ]
    return {"Code": 200, "Data": {"Files": listed}}


class _Handler(BaseHTTPRequestHandler):
    def _head(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _file(self, hub, repository, commit, name, data):
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        headers = {"ETag": f'"{_etag(name, data)}"', "X-Repo-Commit": commit}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self._head(206 if start else 200, len(data) - start, **headers)
        if self.command == "HEAD":
            return hub.asked_about.append(name)
        hub.fetched[repository, name] += 1
        data = (bytes(len(data)) if name in hub.corrupt else data)[start:]
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[: len(data) // 2])
            if name == hub.held:
                hub.release.wait()
            self.wfile.write(data[len(data) // 2 :])

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        repository, route = _ROUTE.fullmatch(unquote(url.path)).groups("")
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        revision, name = query.get("Revision") or query.get("Ref"), query.get("FilePath", "")
        if route.startswith(("resolve/", "revision/")):
            revision, _, name = route.partition("/")[2].partition("/")
        commit, files = hub.at(repository, revision)
        credentials = self.headers.get("Authorization", "") + self.headers.get("Cookie", "")
        if hub.is_down:
            self._head(503)
        elif hub.token and hub.token not in credentials:
            self._head(401)
        elif files is None or (name and name not in files):
            self._head(404, X_Error_Code="EntryNotFound" if files else "RepoNotFound")
        elif name and hub.is_gated:
            self._head(403, X_Error_Code="GatedRepo")
        elif name and name == hub.busy_once_at:
            hub.busy_once_at = None
            self._head(429, Retry_After=0)
        elif name:
            self._file(hub, repository, commit, name, files[name])
        else:
            body = json.dumps(_listing(hub, repository, commit, files, route)).encode()
            self._head(200, len(body), Content_Type="application/json")
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serving(server):
    server.hub, server.daemon_threads = Hub(), True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.hub
        finally:
            server.hub.release.set()
            server.shutdown()


@contextlib.contextmanager
def on_loopback():
    """Yields the hub, with its address in `url`."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler)
    with _serving(server) as hub:
        hub.url = f"http://127.0.0.1:{server.server_address[1]}"
        yield hub


@contextlib.contextmanager
def in_sandbox(sandbox):
    """Takes the place of the mirror that the sandbox gives its pods."""
    file = sandbox.files.hub_socket
    mirror = file.rename(file.with_suffix(".aside"))
    try:
        with relay.short_path(file) as path:
            server = socketserver.ThreadingUnixStreamServer(path, _Handler)
        with _serving(server) as hub:
            yield hub
    finally:
        os.replace(mirror, file)
