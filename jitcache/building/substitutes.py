"""Finds a stored binary of the same source, for a build that missed and cannot or need not be compiled.

A substitute may have more instances of templates, or be for another arch that the GPU can run. One from a bundle that
the program added may also lack what only the user's settings ask for. Its source and headers are always compared.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.building import gpu, query, shipped
from jitcache.building.lookup import Hit, Lookup, Miss, try_bundles, try_manifests
from jitcache.building.options import Job
from jitcache.cache.storage.catalog import BuildTarget, build_targets
from jitcache.cache.storage.tiers import Tiers
from jitcache.core import log
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.kernel import normalise_name
from jitcache.core.request import Request
from jitcache.errors import CacheMissError, CompileTimeoutError, Error, ToolchainError
from jitcache.toolchain import arch as archs
from jitcache.toolchain.discovery import NoCompilerError

_LOADABLE = ("cubin", "fatbin", "ptx")
#: How good a binary's code is for a GPU, best first.
_AS_ASKED, _CUBIN, _FATBIN_MEMBER, _PTX = range(4)


def with_more_instances(job: Job, miss: Miss) -> Hit | None:
    """A binary of an added bundle that differs from the request only in its name expressions."""
    if not (shipped.bundles and shipped.bundles.get("recent", miss.lookup.query.source_key)):
        return None  # This spares the builds of other sources the reading of every entry.
    candidates = _candidates(job, miss.lookup, shipped.bundles)
    found = _best(
        [each for each in candidates if _rank(each.built, each.request) == (_AS_ASKED, 0, 0)], skip_outdated=True
    )
    return found.hit if isinstance(found, _Substitute) else None


def instead_of_error(error: Error, miss: Miss, job: Job | None) -> Hit:
    """Return a stored binary in place of a compile that failed with `error`, or raise if there is none.

    Without a `job`, only a binary of exactly this request will do.
    """
    query = miss.lookup.query
    if isinstance(error, NoCompilerError):
        return _without_compiler(error, miss, job)
    if job and not miss.is_forced and not isinstance(error, CompileTimeoutError):
        found = _best(_all_candidates(job, miss.lookup, only_added=True))
        if isinstance(found, _Substitute):
            if isinstance(error, CacheMissError):  # A machine with no compiler would take it as well.
                return found.hit
            cause = str(error).partition("\n")[0]
            log.warn_about_cache(query.key, f"{query.name} cannot be compiled here ({cause}), so {found.text} is used.")
            return found.hit
    raise error


def _without_compiler(missing: NoCompilerError, miss: Miss, job: Job | None) -> Hit:
    """With no compiler to compare, use any variant whose user files and flags are unchanged, or else a substitute."""
    lookup, name = miss.lookup, miss.lookup.query.name
    same = try_manifests(lookup, portable=True, compiler=missing.present)
    if isinstance(same, Hit):
        if path := missing.mistyped:
            message = f"there is no compiler at {path}, so a cached binary of {same.result.binary.compiler} is used."
            log.warn_about_cache(path, message)
        return same
    reason = miss.cause if miss.is_forced and miss.cause else same._replace(bundle_reason=miss.bundle_reason).reason()
    # A check that the cache is complete must not pass on another arch's binary.
    candidates = _all_candidates(job, lookup, only_added=lookup.settings.require_hit) if job else []
    found = _best(candidates, missing.present)
    if isinstance(found, _Substitute):
        log.info("%s: with no exact match and no compiler, %s is used", name, found.text)
        return found.hit
    miss.raise_if_hit_required(reason)
    lead = _explain(name, candidates, found) if candidates else ""
    error = ToolchainError(f"{lead}\n{missing}\n{name} must be compiled because {reason}.".lstrip())
    error._lacks_compiler = True
    raise error from None


def own_request(job: Job) -> Request:
    """A job's request without the flags and the arch that came from the user's settings."""
    if job.own is None:
        return job.request
    request = job.request._replace(options=job.own.options)
    if job.own.arch_from_settings and not request.code:
        with contextlib.suppress(Error):  # With no GPU, the settings' arch is all there is to go by.
            request = request._replace(arch=(gpu.device_arch(),), native=True, target=job.own.target)
    return request


class _Candidate(NamedTuple):
    """A request's source and options as some caches have them, with the lookup that finds that build."""

    built: BuildTarget
    request: Request
    lookup: Lookup
    #: Whether it lacks something that the user's settings ask for.
    ignores_settings: bool


class _Substitute(NamedTuple):
    hit: Hit
    #: What it is, in words.
    text: str


def _candidates(
    job: Job, lookup: Lookup, tiers: Tiers | None, *, ignores_settings: bool = False
) -> Iterator[_Candidate]:
    if tiers is None:
        return
    request, base = job.request, lookup.query
    any_backend = ignores_settings and job.own and job.own.backend_from_settings
    if ignores_settings:
        request = own_request(job)
        base = query.for_request(request, Settings({}))._replace(ignores_flag_variables=True)
    for built in build_targets(tiers):
        if any_backend or built.backend == request.backend:
            changes = {name: getattr(built, name) for name in ("arch", "code", "target", "backend")}
            varied = query.varied(base, changes | {"name_expressions": list(built.name_expressions)})
            if tiers.get("manifests", varied.key):
                yield _Candidate(built, request, lookup._replace(query=varied, tiers=tiers), ignores_settings)


def _all_candidates(job: Job, lookup: Lookup, *, only_added: bool) -> list[_Candidate]:
    return [
        *_candidates(job, lookup, shipped.bundles),
        *_candidates(job, lookup, None if only_added else lookup.tiers),
        *_candidates(job, lookup, shipped.bundles, ignores_settings=True),
    ]


def _best(
    candidates: list[_Candidate], compiler: str | None = None, *, skip_outdated: bool = False
) -> _Substitute | Miss | None:
    """The best candidate that is still valid. Otherwise the miss of the last that was tried, if any was.

    One that is not from an added bundle must have been made by `compiler`, if that is given. With `skip_outdated`, a
    binary of an earlier release that may be wrong is passed over.
    """
    ranked = [
        ((each.ignores_settings, rank, len(each.built.name_expressions), repr(each.built)), each)
        for each in candidates
        if (rank := _rank(each.built, each.request)) and _has_instances(each.built, each.request)
    ]
    miss = None
    for (_, rank, *_), each in sorted(ranked, key=lambda pair: pair[0]):
        made_by = None if each.lookup.tiers is shipped.bundles else compiler
        found = (
            try_bundles(each.lookup) if skip_outdated else try_manifests(each.lookup, portable=True, compiler=made_by)
        )
        if isinstance(found, Miss):
            miss = found
        # The target may have come from another source's entry, so the rank is checked again on this binary.
        elif _rank(each.built.with_binary(binary := found.result.binary), each.request) == rank:
            text = f"the {binary.target} for {binary.arch}"
            if each.ignores_settings:
                text += ", built without the user's settings"
            return _Substitute(found._replace(result=_respelled(found.result, each.request)), text)
    return miss


def _explain(name: str, candidates: list[_Candidate], miss: Miss | None) -> str:
    """Why none of the candidates can be used, as a sentence."""
    request = candidates[-1].request
    if miss:
        return f"The shipped binary of {name} cannot be used, because {miss.reason()}."
    if runnable := [each for each in candidates if _rank(each.built, each.request)]:
        built = ", ".join(sorted({text for each in runnable for text in each.built.name_expressions})) or "none"
        wanted = " and ".join(request.name_expressions)
        return f"No shipped binary of {name} has {wanted}. The shipped instances are: {built}."
    wanted = ", ".join(request.arch) or "the archs in the options"
    asked = f"This GPU is {wanted} ({gpu.device_name()})" if request.native else f"The build asks for {wanted}"
    members = {member for each in candidates for member in _archs_in(each.built)}
    listed = ", ".join(sorted(members, key=lambda member: (archs.number(member), member)))
    return f"{asked}, and {name} was shipped only for {listed}."


def _archs_in(built: BuildTarget) -> list[str]:
    """The archs of a binary. Any code but machine code counts as that of a virtual arch."""
    is_machine_code = built.binary_target in ("cubin", "fatbin", "object")
    return [each if is_machine_code else archs.virtual(each) for each in built.binary_archs]


def _rank(built: BuildTarget, request: Request) -> tuple[int, int, int] | None:
    """How well a binary's code suits a request, the least being the best. None if it will not do.

    The kind of code counts first, then how new its arch is, and then how specific.
    """
    if (built.arch, built.code, built.target) == (",".join(request.arch), request.code, request.target):
        return _AS_ASKED, 0, 0
    if len(request.arch) != 1 or request.code:
        return None
    if built.binary_target not in (_LOADABLE if request.target == "cubin" else (request.target,)):
        return None
    (wanted,) = request.arch
    ranks = []
    for member in _archs_in(built):
        # A program that asks for `sm_90a` needs its features, even where the code for `sm_90` would run.
        if archs.runs_on(member, archs.number(wanted)) and archs.suffix(wanted) in ("", archs.suffix(member)):
            quality = _PTX if archs.is_virtual(member) else _CUBIN if built.binary_target == "cubin" else _FATBIN_MEMBER
            ranks.append((quality, -archs.number(member), ("a", "f", "").index(archs.suffix(member))))
    return min(ranks, default=None)


def _has_instances(built: BuildTarget, request: Request) -> bool:
    return set(map(normalise_name, request.name_expressions)) <= set(map(normalise_name, built.name_expressions))


def _respelled(result: BuildResult, request: Request) -> BuildResult:
    """A result that also knows the request's name expressions by the request's own spelling."""
    binary = result.binary
    symbols = {normalise_name(name): symbol for name, symbol in binary.names.items()}
    wanted = (name for name in request.name_expressions if name not in binary.names)
    spelled = {name: symbols[normalise_name(name)] for name in wanted if normalise_name(name) in symbols}
    return result._replace(binary=binary._replace(names={**binary.names, **spelled})) if spelled else result
