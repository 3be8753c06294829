"""Checks how a source uses the names of its parameters: as macros, as macros that it overrides, or as variables.

A search of the text only finds possible cases. The compiler then confirms them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence

from jitcache.building import pipeline, shipped
from jitcache.building.artifact import result_of
from jitcache.building.builds import run_job
from jitcache.building.libraries import object_jobs
from jitcache.building.options import Job
from jitcache.cache.storage import timings
from jitcache.cache.storage.format import make_key
from jitcache.core import config, scratch
from jitcache.core.deadline import Deadline
from jitcache.errors import CacheMissError, CompileError, ToolchainError, UsageError
from jitcache.toolchain import options
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.tuning import keys
from jitcache.tuning.candidates import Build, ConfigBuilder, ConfigTexts

#: How many sets of names are left out in the search for one with which a config compiles.
_MOST_SETS = 15
# The keywords that an expression can follow, and those that a type can.
_BEFORE_USE = "return|case|else|do|sizeof|throw|new|delete|and|or|not|const|volatile|unsigned|signed|typename|template"
_NUMBER_TYPE = r"\b(?:int|unsigned|long|short|char|float|double|bool|auto|void|const|\w+_t)"


def _is_declared(name: str, code: str) -> bool:
    """Whether code, with comments and literals blanked, seems to declare or assign a variable with this name."""
    after_type = rf"(?:\b(?!(?:{_BEFORE_USE})\b)\w+\s+|\bunsigned\s+|\w\s+const\s+|{_NUMBER_TYPE}\s*[*&]+\s*)"
    return name in code and bool(
        re.search(rf"{after_type}{name}\s*[;,)\[({{]|(?:\.|->){name}\b|\b{name}\s*=(?!=)", code)
    )


def _is_constant(name: str, code: str) -> bool:
    """Whether that code declares this name as a constant, which would silently replace the parameter's value."""
    at_compile_time = rf"\b(?:constexpr|enum)\b[^;()]*\b{name}\s*(?:=(?!=)|\{{)"
    by_numbers = rf"\bconst\b[^;()]*\b{name}\s*[={{](?:[\s()*/+<-]|\d\w*\b)+[;,}}]"
    return bool(re.search(f"{at_compile_time}|{by_numbers}", code))


def _in_conditions(sources: Sequence[Source]) -> set[str]:
    """The words whose values can decide which directives run: those that reach an `#if`, or a computed include."""
    includes = (each for source in sources for each in directives.includes(source))
    if any(each.name is None for each in includes):
        return {word for source in sources for each in source.directives for word in lexer.words(each.text)}
    return directives.words_in_conditions(sources)


def _tested(sources: Sequence[Source]) -> set[str]:
    """The words that would silently mean something else to the preprocessor if they were not macros."""
    pragmas = (each.text for source in sources for each in source.directives if each.name == "pragma")
    return _in_conditions(sources).union(*map(directives.tested_names, sources), *map(lexer.words, pragmas))


def _find_overrides(job: Job, names: Collection[str]) -> tuple[dict[str, str], list[Source]]:
    from jitcache.toolchain.nvcc import overrides as with_nvcc
    from jitcache.toolchain.nvrtc import overrides as with_nvrtc

    if job.request.target == "library":
        found = [_find_overrides(each, names) for each in object_jobs(job)]
        return {name: path for paths, _ in found for name, path in paths.items()}, [
            s for _, each in found for s in each
        ]
    settings, request = config.settings(), job.request
    roots, persist = options.roots(request, settings.environ), pipeline.tiers_of(job, settings).persist
    with scratch.temporary_folder() as folder:
        context = BuildContext(folder, Deadline(job.timeout), settings.environ, roots, os.fspath, persist)
        find = with_nvrtc.find if request.backend == "nvrtc" else with_nvcc.find
        return find(request, context._replace(is_for_library=request.target == "object"), names)


def _headers_digest(build: Build) -> str:
    return make_key(sorted(result_of(build.artifact).user_files.values()))


class Macros:
    """Keeps a builder's `launch_only` up to date, and refuses a source that overrides a parameter."""

    def __init__(self, builder: ConfigBuilder) -> None:
        self._recipe, self._has_loaded = builder, False
        #: For each config that was examined: its values that can reach a condition, and the user's files.
        self._examined: list[tuple[dict[str, str], list[Source]]] = []
        self._passed: set[str] = set()

    def _key(self, job: Job) -> str:
        request = job.request
        return make_key(
            ["macros", keys.as_text([request.source, request.headers, request.defines, self._recipe.defines])]
        )

    def load_stored(self) -> None:
        """Load the `launch_only` that an earlier process stored, unless a header has changed since."""
        if self._has_loaded:
            return
        builder, job = self._recipe, self._recipe.job()
        content = pipeline.tiers_of(job, config.settings()).get_shared("timings", self._key(job))
        if content is None and shipped.bundles:
            content = shipped.bundles.get("timings", self._key(job))
        if stored := timings.decode(content, timings.StoredMacros):
            with contextlib.suppress(CacheMissError, CompileError, ToolchainError, KeyError):
                build = builder.build(stored.config, without=stored.launch_only)
                if _headers_digest(build) == stored.headers:
                    builder.launch_only = frozenset(stored.launch_only)
        self._has_loaded = True

    def forget(self) -> None:
        """Forget which configs were examined, since the files may have been edited."""
        self._examined = []

    def examine(self, texts: ConfigTexts) -> list[Source]:
        """The user's files that a config reads. Raises `UsageError` if they override one of its parameters.

        The compiler is asked once for all configs that run the same directives. With no compiler, no file is known.
        """
        builder = self._recipe
        if not builder.defines or config.settings().require_hit:
            return []
        for values, sources in self._examined:
            if values.items() <= texts.items():
                return sources
        try:
            overriding, sources = _find_overrides(builder.job(texts), builder.defines)
        except (CompileError, ToolchainError):  # The config's own build has the same error, or was shipped.
            return []
        if overriding:
            name, path = next(iter(overriding.items()))
            raise UsageError(
                f"{builder.name}: the source defines {name} itself, in {os.path.basename(path)}, so the values in "
                f"space do not reach the code. Remove that #define, put it between #ifndef {name} and #endif, or "
                "rename the parameter."
            )
        if builder.launch_only and (clashing := builder.launch_only & _tested(sources)):
            name = min(clashing)
            raise UsageError(
                f"{builder.name}: the source has a variable named {name}, and also tests {name} as a macro. "
                "Rename the variable."
            )
        deciding = _in_conditions(sources)
        for _ in builder.defines:  # One parameter's value may name another.
            deciding.update(*(lexer.words(texts[name]) for name in builder.defines if name in deciding))
        self._examined.append(({name: texts[name] for name in builder.defines if name in deciding}, sources))
        return sources

    def check(self, texts: ConfigTexts, build: Build) -> None:
        """Examine a config that has been built, unless that very build has passed before."""
        if build.artifact.key not in self._passed:
            self.examine(texts)
            self._passed.add(build.artifact.key)

    def _possible_variables(self, sources: Sequence[Source]) -> list[str]:
        """The defines whose names the source seems to use for variables, and never tests as macros."""
        bodies = (body for source in sources for _, body in directives.macro_bodies(source))
        code = ";".join([*(source.code for source in sources), *bodies])
        names = [name for name in self._recipe.defines if name not in self._recipe.launch_only]
        declared = [name for name in names if _is_declared(name, code) and not _is_constant(name, code)]
        tested = _tested(sources) if declared else ()
        return [name for name in declared if name not in tested]

    def resolve(self, texts: ConfigTexts, job: Job) -> bool:
        """After a config's `job` has failed to compile, return whether to build it again with fewer macros.

        A parameter stops being a macro if the source declares its name, and compiles without the macro but not with it.
        """
        builder = self._recipe
        if not builder.launch_only.isdisjoint(dict(job.request.defines)):
            return True
        for names in itertools.islice(_subsets(self._possible_variables(self.examine(texts))), _MOST_SETS):
            without = builder.launch_only.union(names)
            defines = tuple(each for each in job.request.defines if each[0] not in without)
            try:
                run_job(job._replace(request=job.request._replace(defines=defines)), config.settings())
                build = builder.build(texts, without=without)
            except CompileError:
                continue
            builder.launch_only, shared = without, builder.job()
            self.forget()
            stored = timings.StoredMacros(sorted(without), dict(texts), _headers_digest(build))
            pipeline.tiers_of(job, config.settings()).put_shared("timings", self._key(shared), timings.encode(stored))
            return True
        return False

    def build(self, texts: ConfigTexts) -> Build:
        """Build a config with no instance of a template, and with only the macros that the source can take."""
        try:
            return self._recipe.build(texts)
        except CompileError:
            if not self.resolve(texts, self._recipe.job(texts)):
                raise
        return self._recipe.build(texts)


def _subsets(names: Sequence[str]) -> Iterable[tuple[str, ...]]:
    """The subsets that are not empty, smallest first."""
    return (each for size in range(1, len(names) + 1) for each in itertools.combinations(names, size))
