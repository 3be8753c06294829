"""A build on an executor's worker, whose result lands in the caller's cache.

The worker builds into an empty cache and sends its records back. The caller adds them to its own cache and builds as
usual. So if the worker saw other headers or another compiler, that costs a compile, and never gives a wrong binary.
"""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from jitcache.building import pipeline
from jitcache.building.artifact import Artifact, artifact_of, result_of
from jitcache.building.builds import run_job
from jitcache.building.options import Job
from jitcache.cache.storage import entry, eviction
from jitcache.cache.storage.disk import DiskStore
from jitcache.cache.storage.format import KINDS, Kind
from jitcache.cache.storage.tiers import tiers_for
from jitcache.cache.unpack import add_record
from jitcache.core import config, scratch
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.deadline import Deadline
from jitcache.core.request import HOST_TARGETS, Request
from jitcache.toolchain import options

#: The worker takes these variables from the caller.
_FORWARDED_VARIABLES = (*options.FLAG_VARIABLES, *options.SEARCH_VARIABLES)
#: The records that only speed up compiling on the worker's machine.
_WORKERS_OWN = ("tools", "preludes", "indexes")


class WorkerTask(NamedTuple):
    """A build in a form that does not depend on the worker's working directory or flag variables."""

    request: Request
    timeout: float | None
    #: Why the caller's cache missed.
    miss_reason: str
    variables: dict[str, str]
    #: Dask would run two equal tasks only once, though a header may have changed between them.
    nonce: bytes


class WorkerReply(NamedTuple):
    result: BuildResult
    seconds: float
    #: The kind, key and content of each record that the build wrote.
    records: list[tuple[Kind, str, bytes]]


def make_task(job: Job, miss_reason: str) -> WorkerTask:
    folders = tuple(os.path.join(os.getcwd(), folder) for folder in job.request.include_dirs)
    request = job.request._replace(options=options.with_absolute_paths(job.request.options), include_dirs=folders)
    environ = config.settings().environ
    variables = {name: environ[name] for name in _FORWARDED_VARIABLES if name in environ}
    return WorkerTask(request, job.timeout, miss_reason, variables, os.urandom(8))


def run_task(task: WorkerTask) -> WorkerReply:
    """The function that runs on the worker."""
    started = time.perf_counter()
    environ = {name: value for name, value in config.settings().environ.items() if name not in _FORWARDED_VARIABLES}
    settings = Settings(
        environ | task.variables,
        disable_cache=False,
        require_hit=False,
        record=None,
        readonly_dirs=(),
        max_size=config.DEFAULT_MAX_SIZE,
    )
    with scratch.temporary_folder() as folder:
        result = pipeline.run(Job(task.request, folder, task.timeout), settings)
        store = DiskStore(folder)
        kinds: dict[str, Kind] = {str(kind): kind for kind in KINDS if kind not in _WORKERS_OWN}
        found = [(kinds[item.kind], item.key) for item in eviction.scan(store.base) if item.kind in kinds]
        records = [(kind, key, content) for kind, key in found if (content := store.get(kind, key))]
    reason = task.miss_reason if result.origin == "compiled" else None
    return WorkerReply(result._replace(miss_reason=reason), time.perf_counter() - started, records)


def receive(reply: WorkerReply, job: Job, deadline: Deadline) -> Artifact:
    """Add the worker's records to the job's cache. Returns the worker's result if it is right for this machine."""
    settings = config.settings()
    tiers = tiers_for(job.cache_dir, settings, job.request.target in HOST_TARGETS)
    theirs = artifact_of(reply.result._replace(user_files={}), time.perf_counter() - reply.seconds, job)
    if tiers.local is None:
        pipeline.record(job, settings)
        return theirs
    for kind, key, content in reply.records:
        if kind != "entries":
            add_record(tiers.local, kind, key, content)
        elif binary := entry.decode(content):
            tiers.store(key, binary, entry.description(content), deadline)
    ours = run_job(job, settings, deadline)
    if ours.key != theirs.key or ours.origin == "compiled":
        return ours
    theirs._result = reply.result._replace(user_files=result_of(ours).user_files)
    return theirs
