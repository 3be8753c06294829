"""Turning the arguments of `build`, `compile` and `SourceModule` into a `Job`, with the settings applied."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jitcache.building import arguments, gpu
from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Sources, StrPath
from jitcache.core import config, log
from jitcache.core.config import Settings
from jitcache.core.request import Request
from jitcache.errors import Error, UsageError
from jitcache.toolchain import arch as archs
from jitcache.toolchain import options as flags

TARGETS = ("cubin", "ptx", "fatbin", "ltoir", "optixir", "library")
#: The macro that turns on the bounds checks of `span` and `mdspan`.
_BOUNDS_CHECKS = "-DCCCL_ENABLE_DEVICE_ASSERTIONS"


class OwnChoices(NamedTuple):
    """What the program itself asked for, apart from the user's settings. A package's bundle need only match this."""

    options: tuple[str, ...]
    #: The target as the program gave it. Several archs from the settings turn a cubin into a fatbin.
    target: str
    arch_from_settings: bool
    backend_from_settings: bool


class Job(NamedTuple):
    """A request, with the arguments that say how to build it but do not change the result."""

    request: Request
    #: As `build` takes it.
    cache_dir: Any = None
    timeout: float | None = None
    keep: bool = False
    #: None for a job that was made from a bare request, such as that of an old pickle.
    own: OwnChoices | None = None

    def with_flags(self, flags: Iterable[str]) -> "Job":
        """This job with more flags of the program's own."""
        added = tuple(flags)
        own = self.own and self.own._replace(options=self.own.options + added)
        return self._replace(request=self.request._replace(options=self.request.options + added), own=own)

    def with_instances(self, name_expressions: Iterable[str]) -> "Job":
        """This job with these name expressions in place of its own."""
        return self._replace(request=self.request._replace(name_expressions=tuple(name_expressions)))


class BuildOptions(NamedTuple):
    """The arguments of `build` that follow the source, as the user gave them. `build` documents each."""

    nvcc: StrPath = "nvcc"
    options: Options = None
    keep: bool = False
    no_extern_c: bool = False
    arch: Arch = None
    code: Arch = None
    cache_dir: CacheDir = None
    include_dirs: Folders = None
    target: str = "cubin"
    backend: str | None = None
    defines: Mapping[str, object] | None = None
    headers: Mapping[str, str | bytes] | None = None
    name_expressions: Iterable[str] = ()
    timeout: float | None = None
    libraries: Iterable[str] = ()

    def job(self, source: Sources, settings: Settings, device_arch: Callable[[], str] | None = None) -> Job:
        """Validate these options and `source`, and apply the settings. Raises `ArgumentError` or `UsageError`.

        `device_arch` gives the GPU's arch in place of the driver. It is called only if the arch depends on it.
        """
        device_arch = device_arch or gpu.device_arch
        is_library = self.target != "cubin" and arguments.choice(self.target, "target", TARGETS) == "library"
        (text, path), *more_sources = arguments.read_sources(source, is_library)
        options = arguments.default_options(settings) if self.options is None else arguments.option_words(self.options)
        linked: tuple[str, ...] = ()
        if self.libraries:
            linked = arguments.library_flags(self.libraries, is_library, flags.split_linking(options)[2])
        options += linked
        if config.debugging:
            options = (*options, "-g", "-G")
        options, arch_option, arch_flags = _split_off_arch(options) if options else ((), None, [])
        own_options = linked if self.options is None else options
        if settings.debug:
            options = (*options, *_debug_flags(options))
        names, native = self._archs(arch_option, arch_flags, settings, device_arch)
        code = None if self.code is None else self._code(names, device_arch)
        backend = self.backend or ("nvcc" if is_library else self.backend)
        if is_library and arguments.choice(backend, "backend", config.BACKENDS) != "nvcc":
            raise UsageError("NVRTC cannot compile host code, so leave out backend= for a library")
        request = Request(
            source=text,
            path=path,
            options=options,
            arch=names,
            code=code,
            target=self._target(names, code, arch_flags),
            backend=settings.backend if backend is None else arguments.choice(backend, "backend", config.BACKENDS),
            no_extern_c=bool(self.no_extern_c),
            include_dirs=() if self.include_dirs is None else arguments.words(self.include_dirs, "include_dirs"),
            defines=() if self.defines is None else arguments.defines(self.defines),
            headers=() if self.headers is None else arguments.headers(self.headers),
            name_expressions=arguments.words(self.name_expressions, "name_expressions")
            if self.name_expressions
            else (),
            nvcc=self.compiler(settings),
            native=native,
            more_sources=tuple(more_sources),
        )
        arguments.check_timeout(self.timeout)
        arch_is_set = self.options is None if arch_option or arch_flags else settings.arch is not None
        own = OwnChoices(own_options, self.target.strip().lower(), arch_is_set and self.arch is None, backend is None)
        return Job(request, self.cache_dir, self.timeout, bool(self.keep), own)

    def compiler(self, settings: Settings) -> str | None:
        """The nvcc that the argument or the setting names, or None to search for one."""
        return settings.nvcc if self.nvcc in (None, "nvcc") else arguments.word(self.nvcc, "nvcc")

    def _archs(
        self,
        arch_option: str | None,
        arch_flags: list[flags.Option],
        settings: Settings,
        device_arch: Callable[[], str],
    ) -> tuple[tuple[str, ...], bool]:
        if self.arch is None:
            if not arch_option and any(option.flag != "-code" for option in arch_flags):
                return (), False  # Flags such as -gencode name the archs.
            return resolve_arch(arch_option, settings, device_arch)
        names, native = resolve_arch(self.arch, settings, device_arch)
        if arch_option and self.options is not None and resolve_arch(arch_option, settings, device_arch)[0] != names:
            log.warn(f"arch={self.arch!r} is used, and the option -arch={arch_option} is ignored")
        return names, native

    def _code(self, names: tuple[str, ...], device_arch: Callable[[], str]) -> str:
        code = ",".join(archs.parse(self.code, lambda: _native_arch(device_arch)))
        if len(names) != 1:
            raise UsageError(
                'code= goes with one arch, as in arch="compute_80", code="sm_86". For several, list them in arch=.'
            )
        return code

    def _target(self, names: tuple[str, ...], code: str | None, arch_flags: list[flags.Option]) -> str:
        target = "cubin" if self.target == "cubin" else arguments.choice(self.target, "target", TARGETS)
        if target == "cubin" and (code or arch_flags or len(names) > 1 or archs.is_virtual(names[0])):
            return _target_that_fits(names, code, arch_flags)
        if target not in ("fatbin", "library") and len(names) > 1:
            raise UsageError(f'target="{target}" holds one arch, and {len(names)} were given. Use target="fatbin".')
        return target


def _debug_flags(options: tuple[str, ...]) -> list[str]:
    """The flags that debug mode adds to these. `-G` gives line information too, and nvcc warns if it gets both."""
    has_lines = any(option.has(flags.DEBUG) for option in flags.parse(options))
    added = [] if has_lines else ["-lineinfo"]
    return added if _BOUNDS_CHECKS in options else [*added, _BOUNDS_CHECKS]


def _native_arch(device_arch: Callable[[], str], why: str = 'arch "native" needs a GPU') -> str:
    try:
        return device_arch()
    except Error as problem:
        raise UsageError(f'{why}. Pass arch="sm_90", say, or set JITCACHE_ARCH. (The GPU: {problem})') from None


def resolve_arch(arch: object, settings: Settings, device_arch: Callable[[], str]) -> tuple[tuple[str, ...], bool]:
    """The archs that an argument means, with the default for None, and whether they are just the current device's."""
    if arch is None and settings.arch is None:
        return (_native_arch(device_arch, "no arch was given, and there is no GPU to ask"),), True
    value = settings.arch if arch is None else arch
    try:
        names = archs.parse(value, lambda: _native_arch(device_arch))
    except UsageError as problem:
        if arch is not None:
            raise
        raise UsageError(f"JITCACHE_ARCH={value!r} is not valid: {problem}") from None
    return names, isinstance(value, str) and value.lower() == "native"


def _split_off_arch(options: tuple[str, ...]) -> tuple[tuple[str, ...], str | None, list[flags.Option]]:
    """Return the options without a plain `-arch`, that option's value, and the other flags that name archs."""
    kept: list[str] = []
    named, others = None, []
    for option in flags.parse(options):
        if option.flag == "-arch" and not (option.value or "").startswith(("all", "lto_")):
            named = option.value
            continue
        others += [inner for inner in flags.expand([option], []) if inner.flag in flags.ARCH_FLAGS]
        kept += option.words()
    return tuple(kept), named, others


def _target_that_fits(names: tuple[str, ...], code: str | None, arch_flags: list[flags.Option]) -> str:
    """A cubin holds machine code for one arch. Several archs need a fatbin, and a virtual arch needs PTX."""
    wanted = set(code.split(",") if code else () if any(flag == "-code" for flag, _ in arch_flags) else names)
    for flag, value in arch_flags:
        if flag != "-arch" or not names:
            listed = (value or "").partition("code=")[2] if flag == "-gencode" else value or ""
            found = re.findall(r"(?:sm|compute|lto)_\w+", listed)
            if not found:  # As in -arch=all.
                return "fatbin"
            wanted.update(found)
    if len(wanted) > 1:
        return "fatbin"
    return "ptx" if wanted and archs.is_virtual(wanted.pop()) else "cubin"
