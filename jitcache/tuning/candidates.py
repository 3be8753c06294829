"""Builds a tuned kernel's configs in parallel. Several instances of a template share one compile."""

from __future__ import annotations

import collections
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from jitcache.building.arguments import Sources, read_sources
from jitcache.building.artifact import Artifact
from jitcache.building.batches.many import run_one
from jitcache.building.builds import run_job
from jitcache.building.options import BuildOptions, Job
from jitcache.core import config
from jitcache.core.cxx.type_names import split_commas
from jitcache.core.threads import cores
from jitcache.errors import CompileError, ToolchainError, UsageError
from jitcache.modules.function import Function
from jitcache.modules.module import VariableOwner
from jitcache.modules.source import include_flags, module_of
from jitcache.modules.template import Template
from jitcache.runtime.cuda.loading import loading
from jitcache.runtime.launch.deduction import NotDeduced, deduce
from jitcache.runtime.launch.instances import built_instances

_FIELD = re.compile(r"\{(\w+)\}")
_NUMBERS = {"false": "0", "true": "1"}
_MOST_INSTANCES = 16
#: How many builds are handed to an executor at a time.
_EXECUTOR_WIDTH = 64

#: A config with each of its values as C++ text.
ConfigTexts = Mapping[str, str]
#: Why a config has no build. A `ToolchainError` means that there is no compiler, and that no bundle has the config.
BuildError = CompileError | ToolchainError


class Build(NamedTuple):
    """What was built for a config. Other configs' instances may be in it too."""

    job: Job
    artifact: Artifact


class ConfigBuilder:
    """Builds a config and looks up its kernel. A parameter is a field of the kernel's name, or else a define."""

    def __init__(self, source: Sources, name: str, parameters: Iterable[str], options: BuildOptions) -> None:
        read = read_sources(source, options.target == "library")
        self.source_text = "\n".join(text for text, _ in read)
        sources = [Path(path) if path else text for text, path in read]
        self._source: Sources = sources if len(sources) > 1 else sources[0]
        self.name, self._options = name, options
        self._base, _, arguments = name.partition("<")
        self._arguments = arguments.rstrip().removesuffix(">")
        names, fields = list(parameters), set(_FIELD.findall(name))
        if unknown := sorted(fields.difference(names)):
            raise UsageError(f"the kernel's name {name} has the field {{{unknown[0]}}}, which is not in space")
        if _FIELD.search(self._base):
            self._base, self._arguments = name, ""
        #: The parameters that become defines.
        self.defines = [each for each in names if each not in fields]
        #: Those that are not passed as defines, since the source has variables with the same names. `macros` sets this.
        self.launch_only: frozenset[str] = frozenset()
        #: The module whose variables every config's follow. It is never launched.
        self.owner: VariableOwner | None = None
        if both := sorted(dict(options.defines or {}).keys() & self.defines):
            raise UsageError(f"{both[0]} is in both space and defines. Leave it out of one.")

    def job(
        self,
        texts: ConfigTexts | None = None,
        expressions: Sequence[str] = (),
        flags: Sequence[str] = (),
        without: Collection[str] = (),
    ) -> Job:
        """The job of a config, with some instances and the flags that they need. With None, a job with no config.

        `without` has further parameters that do not become defines.
        """
        macros = [name for name in self.defines if name not in self.launch_only and name not in without]
        values = {name: _NUMBERS.get(texts[name], texts[name]) for name in macros} if texts else {}
        options = self._options._replace(defines={**(self._options.defines or {}), **values})
        job = options.job(self._source, config.settings())
        return job.with_instances((*job.request.name_expressions, *expressions)).with_flags(flags)

    def build(
        self,
        texts: ConfigTexts,
        expressions: Sequence[str] = (),
        flags: Sequence[str] = (),
        without: Collection[str] = (),
    ) -> Build:
        job = self.job(texts, expressions, flags, without)
        return Build(job, run_job(job, config.settings()))

    def _filled(self, text: str, texts: ConfigTexts) -> str:
        return _FIELD.sub(lambda field: texts[field[1]], text)

    def _given(self, texts: ConfigTexts) -> list[str]:
        return [self._filled(part, texts) for part in split_commas(self._arguments)] if self._arguments else []

    def expression(self, build: Build, texts: ConfigTexts, args: Sequence[Any]) -> str | None:
        """The name expression of a config's instance for a call, or None for a plain kernel. Any `build` will do."""
        name, kernels = self._filled(self._base, texts), build.artifact.kernels
        template = kernels.find_template(name) if self._arguments or not kernels.matches(name) else None
        if template is None:
            return self._filled(self.name, texts) if "<" in self.name else None
        try:
            return f"{template.name}<{', '.join(deduce(template, self._given(texts), args))}>"
        except NotDeduced:
            if not built_instances(template, (), kernels):
                raise
        return None

    def share_variables(self, build: Build) -> VariableOwner:
        """The module that holds the configs' variables. The first build that has some provides it."""
        with loading:
            self.owner = self.owner or VariableOwner(build.artifact)
        return self.owner

    def kernel(self, build: Build, texts: ConfigTexts) -> Any:
        """A config's `Function`, or its `Template` if calls must deduce some of its arguments."""
        module = module_of(build.artifact)  # It is new, so that no run has changed its device variables.
        if build.artifact.state:
            module._follow_variables(self.share_variables(build))
        name = self._filled(self._base, texts)
        template = build.artifact.kernels.find_template(name) if self._arguments else None
        if template is None:
            return module.get_function(self._filled(self.name, texts))
        return Template(module, template)[tuple(self._given(texts))]

    def function(self, build: Build, texts: ConfigTexts, args: Sequence[Any]) -> Function:
        """The `Function` that a config launches for a call."""
        kernel = self.kernel(build, texts)
        return function_for(kernel, args)


def function_for(kernel: Any, args: Sequence[Any], options: Mapping[str, Any] = {}) -> Function:
    """The `Function` that a config's kernel launches for a call."""
    function: Function = kernel.instance_for(*args, **options) if isinstance(kernel, Template) else kernel
    return function


class _Queued(NamedTuple):
    texts: ConfigTexts
    job: Job
    #: Whether the job has other configs' instances too.
    is_shared: bool


class BuildQueue:
    """Builds configs in the background for a call's `args`, and gives them back. Call `close` at the end.

    `resolve` takes a config and its job that did not compile, and returns whether to try another job for it.
    """

    def __init__(
        self,
        builder: ConfigBuilder,
        args: Sequence[Any],
        executor: Executor | None,
        resolve: Callable[[ConfigTexts, Job], bool],
    ) -> None:
        self._recipe, self._args, self._executor, self._resolve = builder, args, executor, resolve
        #: How many builds run at a time.
        self.width = _EXECUTOR_WIDTH if executor else cores()
        self._threads, self._cancel = ThreadPoolExecutor(self.width, "jitcache-build"), threading.Event()
        self._futures: dict[Job, Future[Artifact]] = {}
        self._queue: collections.deque[_Queued] = collections.deque()
        #: The first build that compiled. It shows whether the kernel is a template, and what a call deduces.
        self._first: Build | None = None
        #: The configs that are held back until then, since they may need an instance.
        self._waiting: list[ConfigTexts] = []

    def __len__(self) -> int:
        return len(self._queue) + len(self._waiting)

    def start(self, job: Job) -> Future[Artifact]:
        """Start a build, unless it has been started."""
        if job not in self._futures:
            self._futures[job] = self._threads.submit(run_one, job, self._executor, self._cancel)
        return self._futures[job]

    def add(self, configs: Sequence[ConfigTexts]) -> None:
        """Start the builds of some configs, or hold them back until one build has compiled."""
        self._waiting += configs
        count = len(self._waiting) if self._first else self.width - len(self._queue)
        self._queue.extend(self._plan(self._waiting[:count], _MOST_INSTANCES))
        del self._waiting[:count]

    def _plan(self, configs: Sequence[ConfigTexts], most: int) -> list[_Queued]:
        """Start the builds of some configs. Those with the same defines share a compile, up to `most` at once."""
        first, builder = self._first, self._recipe
        names = [first and builder.expression(first, texts, self._args) for texts in configs]
        groups: dict[Job, list[int]] = {}
        for at, texts in enumerate(configs):
            groups.setdefault(builder.job(texts), []).append(at)
        size = min(most, -(-len(configs) // self.width))
        planned: dict[int, _Queued] = {}
        for group in groups.values():
            for batch in (group[start : start + size] for start in range(0, len(group), size)):
                expressions = list(dict.fromkeys(filter(None, (names[at] for at in batch))))
                flags = include_flags(" ".join(expressions), first.artifact.kernels.find_template) if first else ()
                job = builder.job(configs[batch[0]], expressions, list(flags))
                planned |= {at: _Queued(configs[at], job, len(expressions) > 1) for at in batch}
        queued = [planned[at] for at in range(len(configs))]
        for each in queued:
            self.start(each.job)
        return queued

    def _split(self, job: Job) -> None:
        """Queue the instances of a failed compile one by one, to find out which is at fault."""
        planned = iter(self._plan([each.texts for each in self._queue if each.job == job], 1))
        self._queue = collections.deque(next(planned) if each.job == job else each for each in self._queue)

    def _start_again(self) -> None:
        """Plan the builds in the queue anew."""
        for job in {each.job for each in self._queue}:
            if self._futures[job].cancel():
                del self._futures[job]
        self._waiting[:0] = [each.texts for each in self._queue]
        self._queue.clear()
        self.add(())

    def take(self, timeout: float, in_order: bool) -> tuple[ConfigTexts, Build | BuildError] | None:
        """Take a finished config with its build or its error, or return None after `timeout` seconds.

        With `in_order`, only the first in the queue is taken. It also returns None when it has had to queue builds
        again.
        """
        wanted = [self._queue[0]] if in_order else self._queue
        done = wait({self._futures[each.job] for each in wanted}, timeout, FIRST_COMPLETED).done
        if not done:
            return None
        head = next(each for each in wanted if self._futures[each.job] in done)
        outcome: Build | BuildError
        try:
            outcome = Build(head.job, self._futures[head.job].result())
        except (CompileError, ToolchainError) as error:
            if head.is_shared:
                self._split(head.job)
                return None
            if isinstance(error, CompileError) and self._resolve(head.texts, head.job):
                self._start_again()
                return None
            outcome = error
        if self._first is None and isinstance(outcome, Build):
            self._first = outcome
            if self._recipe.expression(outcome, head.texts, self._args):
                self._start_again()
                return None
        self._queue.remove(head)
        self.add(())
        return head.texts, outcome

    def close(self) -> None:
        """Stop the builds that are left."""
        self._cancel.set()
        self._threads.shutdown(cancel_futures=True)
