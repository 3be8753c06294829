"""The function `build_many`. It hands each job to a thread or to an executor, and gathers the results."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any

from jitcache.building import pipeline
from jitcache.building.artifact import Artifact, artifact_of
from jitcache.building.batches import offload
from jitcache.building.batches.progress import progress
from jitcache.building.builds import run_job, warn_about_log
from jitcache.building.options import BuildOptions, Job
from jitcache.cache.storage.tiers import tiers_for
from jitcache.core import config, turns
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.threads import cores
from jitcache.errors import ArgumentError, CacheMissError, CompileError, Error, UsageError

_SHOWN_FAILURES = 10


class BuildManyError(CompileError):
    """Some builds of a batch failed.

    Attributes:
        msg: How many failed, and the first few errors.
        results: For each request in order, its artifact, or None if it failed.
        errors: The error of each request that failed, by its position.
    """

    def __init__(
        self, msg: str, results: Iterable[Artifact | None] = (), errors: Mapping[int, Exception] | None = None
    ) -> None:
        super().__init__(msg)
        self.results, self.errors = list(results), dict(errors or {})


def build_many(
    requests: Iterable[Mapping[str, Any]], *, jobs: int | None = None, executor: Executor | None = None
) -> list[Artifact]:
    """Build many sources, or many variants of one, at the same time. Equal requests are built once.

    Args:
        requests: For each build, a dict of `build`'s arguments.
        jobs: How many builds run at a time on this machine. The default is one for each core.
        executor: A `concurrent.futures.Executor`, whose workers compile what this machine's cache lacks.

    Returns:
        The artifacts, in the order of the requests.

    Raises:
        BuildManyError: Some requests failed. The others were finished and cached first, and are in its `results`.
        ArgumentError, UsageError: One of the three arguments has a wrong type or value.
    """
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, int) or jobs < 1):
        raise UsageError(f"jobs must be a whole number above zero, or None, not {jobs!r}")
    check_executor(executor)
    if isinstance(requests, Mapping | str | bytes) or not isinstance(requests, Iterable):
        raise ArgumentError(f"requests must be a list of dicts, not {type(requests).__name__}")
    items: list[Job | Error] = []
    for request in requests:
        try:
            items.append(_job(request))
        except Error as problem:
            items.append(problem)
    distinct = list(dict.fromkeys(item for item in items if isinstance(item, Job)))
    with progress(len(distinct)) as report:
        built = _run_all(distinct, jobs or cores(), executor, report)
    for outcome in built.values():
        if isinstance(outcome, Artifact):
            warn_about_log(outcome)
    outcomes = [built[item] if isinstance(item, Job) else item for item in items]
    if any(isinstance(outcome, Exception) for outcome in outcomes):
        raise _batch_error(outcomes)
    return [outcome for outcome in outcomes if isinstance(outcome, Artifact)]


def check_executor(executor: object) -> None:
    """Raise `ArgumentError` unless this is None or an executor."""
    if executor is not None and not isinstance(executor, Executor):
        raise ArgumentError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )


def _job(request: object) -> Job:
    if not isinstance(request, Mapping):
        raise ArgumentError(f"a request must be a dict such as {{'source': ...}}, not {type(request).__name__}")
    if "source" not in request:
        raise ArgumentError("a request does not fit build(): missing a required argument: 'source'")
    options = {name: value for name, value in request.items() if name != "source"}
    for name in options:
        if name not in BuildOptions._fields:
            raise ArgumentError(f"a request does not fit build(): got an unexpected keyword argument {name!r}")
    settings = config.settings()
    job = BuildOptions(**options).job(request["source"], settings)
    tiers_for(job.cache_dir, settings)  # This refuses a bad value now, while the request's position is known.
    return job


def _run_here(job: Job, cancel: threading.Event) -> Artifact:
    return turns.in_turn(lambda: run_job(job, config.settings(), Deadline(job.timeout, cancel)))


def run_one(job: Job, executor: Executor | None, cancel: threading.Event) -> Artifact:
    """Build a batch of one job, for a caller that has its own threads. Setting `cancel` stops it."""
    outcome = _run_all([job], 1, executor, lambda _: Deadline(None, cancel).check())[job]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _run_all(
    jobs: list[Job], threads: int, executor: Executor | None, report: Callable[[int], object]
) -> dict[Job, Artifact | Exception]:
    """Build the jobs on local threads, or those that miss on the executor. `report` is often told how many are done."""
    outcomes: dict[Job, Artifact | Exception] = {}
    cancel = threading.Event()
    pending: dict[Future[Any], Job] = {}
    with ThreadPoolExecutor(threads, "jitcache-build") as local:
        try:
            for job in jobs:
                settings, started = config.settings(), time.perf_counter()
                if executor is None or job.keep or settings.require_hit:
                    pending[local.submit(_run_here, job, cancel)] = job
                    continue
                try:
                    outcomes[job] = artifact_of(pipeline.run(job, settings, may_compile=False), started, job)
                except CacheMissError as miss:
                    pending[executor.submit(offload.run_task, offload.make_task(job, miss.reason))] = job
            while pending:
                for future in wait(pending, POLL, FIRST_COMPLETED).done:
                    job = pending.pop(future)
                    try:
                        result = future.result()
                    except Exception as problem:  # The caller raises it.
                        outcomes[job] = problem
                        continue
                    if isinstance(result, Artifact):
                        outcomes[job] = result
                    else:
                        pending[local.submit(offload.receive, result, job, Deadline(None, cancel))] = job
                report(len(outcomes))
        finally:
            cancel.set()
            for future in pending:
                with contextlib.suppress(Exception):  # A broken executor must not hide the error that is under way.
                    future.cancel()
    return outcomes


def _batch_error(outcomes: list[Artifact | Exception]) -> BuildManyError:
    errors = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Exception)}
    paragraphs = [f"{len(errors)} of {len(outcomes)} builds failed; the others are in .results"]
    paragraphs += [f"request {index}: {error}" for index, error in errors.items()][:_SHOWN_FAILURES]
    if len(errors) > _SHOWN_FAILURES:
        paragraphs.append(f"and {len(errors) - _SHOWN_FAILURES} more, in .errors")
    results = (outcome if isinstance(outcome, Artifact) else None for outcome in outcomes)
    return BuildManyError("\n\n".join(paragraphs), results, errors)
