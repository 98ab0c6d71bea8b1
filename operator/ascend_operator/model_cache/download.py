"""Fills a cache. A file enters its folder only when it is whole and verified."""

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import filelock

from ascend_operator.inspector.sources import InspectionError
from ascend_operator.model_cache import space, store
from ascend_operator.model_cache.hubs import HUBS, Hub, Listed

_FILES_AT_ONCE = 4
_PROGRESS_SECONDS = 1


@dataclass
class _Job:
    copy: store.Copy
    hub: Hub
    # What the cache has, and what it lacks.
    files: dict[str, store.File]
    missing: dict[str, Listed]

    @property
    def total(self) -> int:
        return sum(each.size for each in (self.files | self.missing).values())


def _as_they_are(copy: store.Copy, indexed: dict[str, store.File]) -> dict[str, store.File]:
    """The folder's files. Only those that the index cannot vouch for are read."""
    return {
        name: indexed[name]
        if name in indexed and copy.is_untouched(name, indexed[name])
        else store.measured(copy.folder / name)
        for name in copy.present()
    }


def _job(copy: store.Copy) -> _Job | None:
    """What is left to fetch, or None for a whole copy. The caller holds the copy's lock."""
    space.release(copy)
    indexed, complete = copy.index()
    found = _as_they_are(copy, indexed)
    # A copied or restored volume has new times on the same content.
    intact = {n: f for n, f in found.items() if n in indexed and indexed[n].sha256 == f.sha256}
    if complete and intact.keys() == indexed.keys():
        if intact != indexed:
            copy.write_index(intact, complete=True)
        return None
    if not copy.location.is_pinned:
        # The branch may have moved, and a client would continue another commit's file.
        shutil.rmtree(copy.partial, ignore_errors=True)
    hub = HUBS[copy.location.scheme](copy.location, copy.partial)
    if not (listing := hub.listing()):
        raise InspectionError(f"The hub lists no files for {copy.uri}. Check the URI.")

    def is_listed(name: str, file: store.File) -> bool:
        # A size alone proves nothing, unless the file was verified for this very commit.
        is_known = copy.location.is_pinned and name in intact
        listed = listing.get(name)
        return listed == (file.size, file.sha256) or (is_known and listed == (file.size, None))

    files = {name: file for name, file in found.items() if is_listed(name, file)}
    if found or indexed:
        copy.write_index(files, complete=False)
    for name in found.keys() - files.keys():
        (copy.folder / name).unlink()
    return _Job(copy, hub, files, {n: listed for n, listed in listing.items() if n not in files})


def _fetch(job: _Job, name: str) -> store.File:
    listed, arrived, final = job.missing[name], job.copy.partial / name, job.copy.folder / name
    job.hub.fetch(name, listed, job.copy.partial)
    file = store.measured(arrived)
    if listed not in ((file.size, file.sha256), (file.size, None)):
        arrived.unlink()
        raise InspectionError(
            f"{name} of {job.copy.uri} is not what the hub lists. Check the mirror and any proxy."
        )
    with arrived.open("rb") as content:
        # The index must not outlive the content when a node loses power.
        os.fsync(content.fileno())
    arrived.chmod(0o644)
    final.parent.mkdir(parents=True, exist_ok=True)
    arrived.replace(final)
    return file


def _finish(job: _Job) -> None:
    failure = None
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        fetching = {pool.submit(_fetch, job, name): name for name in job.missing}
        for future in as_completed(fetching):
            if future.cancelled():
                continue
            if error := future.exception():
                # Files that are on their way are still worth keeping.
                failure = failure or error
                for other in fetching:
                    other.cancel()
            else:
                job.files[fetching[future]] = future.result()
                job.copy.write_index(job.files, complete=False)
    if failure:
        raise failure
    job.copy.write_index(job.files, complete=True)
    shutil.rmtree(job.copy.partial, ignore_errors=True)


@contextlib.contextmanager
def _reporting(copies: list[store.Copy]) -> Iterator[None]:
    """The operator reads the last line of the log. It counts another download's work too."""
    stop = threading.Event()

    def report() -> None:
        while True:
            sizes = [(_whole_size(copy) or space.reserved(copy), copy.size()) for copy in copies]
            print(progress_line(sum(map(min, sizes)), sum(total for total, _ in sizes)), flush=True)
            if stop.wait(_PROGRESS_SECONDS):
                return

    (reporter := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        reporter.join()


def _whole_size(copy: store.Copy) -> int:
    files, complete = copy.index()
    return sum(file.size for file in files.values()) if complete else 0


def progress_line(done: int, total: int) -> str:
    """The form in which the operator reads progress."""
    return f"{done} of {total} bytes"


def download(root: Path, uris: list[str]) -> int:
    """Bring these revisions into the cache, and return their size. Whole copies need no hub."""
    # Whoever may write to the cache may write to the folders and locks that are made in it.
    os.umask(~root.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    (root / "locks").mkdir(exist_ok=True)
    # In one order, so that two downloads cannot wait for each other.
    copies = [store.Copy(root, uri) for uri in sorted(uris)]
    with _reporting(copies), contextlib.ExitStack() as held:
        jobs = []
        for copy in (copy for copy in copies if copy.fault()):
            lock = held.enter_context(filelock.FileLock(copy.lock_file))
            if job := _job(copy):
                jobs.append((job, lock))
            else:
                lock.release()
        if jobs:
            space.reserve(root, {job.copy: job.total for job, _ in jobs})
        for job, lock in jobs:
            _finish(job)
            lock.release()
    return sum(map(_whole_size, copies))
