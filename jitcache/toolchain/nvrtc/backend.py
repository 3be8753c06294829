"""The NVRTC backend. It has no preprocessor output, so its key is the raw source and the content of its headers."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from jitcache.core import log, scratch
from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.request import SOURCE_NAME, Request
from jitcache.core.signature import Kernels
from jitcache.errors import CompileError, ToolchainError, UsageError
from jitcache.toolchain import arch, defines, diagnostics, discovery, options
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.comparison import choose_linkage
from jitcache.toolchain.cxx import directives, linkage
from jitcache.toolchain.cxx.declarations import declarations
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import encode, line_directive, readable
from jitcache.toolchain.nvrtc import host_headers, pch, probe
from jitcache.toolchain.nvrtc.flags import NvrtcOptions, nvcc_only
from jitcache.toolchain.nvrtc.headers import PRELUDE, InMemoryHeaders
from jitcache.toolchain.nvrtc.library import Call, Outcome, library
from jitcache.toolchain.nvrtc.scan import Scan, toolkit_folders
from jitcache.toolchain.process import working_directory
from jitcache.toolchain.search import Spot, under_roots

# NVRTC looks for quoted includes beside the program's name. Text has no folder, as with nvcc.
_NOWHERE = "/nonexistent/jitcache/"
_NAMES_PATHS = re.compile(r"__FILE__|__builtin_FILE|source_location|(?<!static_)(?i:assert)\w*\s*\(")
_RELOCATABLE = re.compile(r"-rdc=true|-dc|--device-c")
_CLOCK = re.compile(r"__(?:TIME|DATE|TIMESTAMP)__")


class NvrtcBuild:
    """A scanned request. See `request.Prepared`."""

    log = ""
    fallback = False

    def __init__(self, request: Request, context: BuildContext) -> None:
        self._library = nvrtc = library()
        self.compiler = nvrtc.name
        self._request, self._context = request, context
        given = NvrtcOptions(request)
        self._files, self._flags, self._forced, own_folders = given.files, given.flags, given.forced, given.folders
        self._tool_files = options.files_named(flag for flag in self._flags if flag.startswith("-X"))
        builtins = os.path.join(glob.escape(os.path.dirname(nvrtc.path)), "libnvrtc-builtins.so.*")
        self._libraries = [nvrtc.path, *sorted(glob.glob(builtins))] if nvrtc.path else []
        self._choose_arch()
        self._debug = any(flag in options.DEBUG_FLAGS for flag in self._flags)
        self._copies: list[str] = []
        self._name, self._labels = request.filename, {name: name for name, _ in request.headers}
        if self._debug:
            self._name, self._labels, self._copies = diagnostics.keep_for_debuggers(request, context)
        self._toolkit = toolkit_folders(nvrtc.path, request, context)
        self._folders = [place.locate(context.roots) for place in own_folders] + self._toolkit
        in_memory = [RootedPath(None, folder) for folder in self._write_headers(context.folder)]
        toolkit = {os.path.realpath(folder) for folder in self._toolkit}
        spots = [Spot(place, False) for place in (*in_memory, *own_folders)]
        self._names_toolkit = False
        for index, spot in enumerate(spots):
            if os.path.realpath(path := spot.place.locate(context.roots)) in toolkit:
                spots[index], self._names_toolkit = Spot(RootedPath(None, path), True), True
        self._scan = scan = Scan(
            request, context, spots + [Spot(RootedPath(None, f), True) for f in self._toolkit], self._forced
        )
        names = frozenset(defines.bare_name(name) for name, _ in request.defines if options.is_early(name))
        breaking = defines.breaking(scan.toolkit.paths(), names) if names else frozenset()
        early, self._late = defines.split(request.defines, breaking.__contains__)
        self._flags += [f"-D{name}={value}" for name, value in early]
        self._sources = [file.source for file in scan.files]
        self._code = "\n".join(
            [*(source.masked for source in self._sources), *self._flags, defines.definitions(self._late)]
        )
        certain = declarations(directives.code_without(self._sources[0], False, None))
        self._wrap = not request.no_extern_c and not linkage.cannot_be_wrapped(certain)
        self._pinned = self._debug or bool(_NAMES_PATHS.search(self._code) and (request.path or self._on_disk()))
        self._steady = True
        self._stamps = self._own_stamps()
        self.uncacheable = scan.doubt
        if _CLOCK.search(self._code):
            self.uncacheable = "the source uses __TIME__ or __DATE__"
        elif 'R"' in self._code and any(flag.endswith("=c++03") for flag in self._flags):
            self.uncacheable = "the source has what would be a raw string after C++03"
        self.fields = list(self._fields())

    def _choose_arch(self) -> None:
        request, known = self._request, self._library.archs
        if request.target == "fatbin" or len(request.arch) != 1:
            raise UsageError('NVRTC builds for one arch at a time, and makes no fatbin. Use backend="nvcc".')
        self._arch, self._target = request.code or request.arch[0], request.target
        if arch.number(self._arch) not in known:
            substitute = arch.ptx_for(self._arch, known) if request.native else None
            if substitute is None:
                raise ToolchainError(arch.unsupported(self._arch, self.compiler, known))
            self._arch, self._target, self.fallback = substitute, "ptx", True

    def _write_headers(self, folder: str) -> list[str]:
        """The user's in-memory headers are files, so that they are searched for exactly as with nvcc."""
        folder = os.path.join(folder, "include")
        scratch.remove(folder)
        for name, text in self._request.headers:
            scratch.write(os.path.join(folder, name), encode(line_directive(self._labels[name]) + text + "\n"))
        return [folder] if self._request.headers else []

    def _on_disk(self) -> list[Spot]:
        return [spot for spot in self._scan.own if not spot.place.path.startswith(self._context.folder)]

    def _own_stamps(self) -> list[tuple[int, int]]:
        stats = map(os.stat, (*map(self._scan.search.path, self._on_disk()), *self._tool_files))
        return [(stat.st_ino, stat.st_ctime_ns) for stat in stats]

    def _fields(self) -> Iterator[bytes]:
        request, scan, context = self._request, self._scan, self._context
        texts = [
            self.compiler,
            *dict.fromkeys(map(context.digest, self._libraries)),
            *map(context.digest, self._tool_files),
        ]
        texts += [self._arch, self._target, str(self._wrap), os.path.basename(self._name), request.source]
        texts += [*self._flags, "", *self._forced, defines.definitions(self._late), *request.name_expressions, ""]
        texts += host_headers.IMPLICIT.values()
        texts += [field for pair in (*request.headers, *scan.supplied.items()) for field in pair]
        texts += [self._name, *self._folders, working_directory() if self._debug else ""] if self._pinned else []
        texts.append(scan.toolkit.digest)
        for spot, exists in scan.own_looks.items():  # In the order of the search, so that order counts too.
            if exists and not spot.place.path.startswith(context.folder):
                texts.append(
                    os.path.basename(spot.place.path) if spot.system else f"{spot.place.root}:{spot.place.path}"
                )
        # What the toolkit's own __has_include finds among the user's files.
        looks = scan.toolkit.search.looked.items()
        texts += [os.path.basename(spot.place.path) for spot, exists in looks if exists and not spot.system]
        yield from map(encode, texts)
        yield from (scan.own[spot] for spot in self._on_disk())

    def inputs(self) -> Dependencies | None:
        inputs = self._scan.search.inputs(self._context.folder)
        lookups = [(q, discovery.locate(q, self._request.nvcc, self._context.environ)) for q in ("libnvrtc", "nvcc")]
        return inputs._replace(
            files=(*inputs.files, *(RootedPath(None, path) for path in (*self._files, *self._tool_files))),
            system_absent=(*inputs.system_absent, *self._nearer_toolkit()),
            tools=(*self._libraries, *under_roots(inputs.system_files, self._context.roots)),
            copies=tuple(self._copies),
            lookups=(*lookups, *discovery.pycuda_lookups(inputs, discovery.pycuda_headers())),
            pinned=self._pinned or self._names_toolkit,
        )

    def _nearer_toolkit(self) -> list[RootedPath]:
        """Headers installed beside NVRTC later would be preferred to those used now."""
        header = os.path.join(os.path.dirname(os.path.dirname(self._library.path)), "include", "cuda_fp16.h")
        return [] if os.path.exists(header) else [RootedPath(None, header)]

    def unchanged(self) -> bool:
        """NVRTC read the headers itself, after they were hashed."""
        search = self._scan.search
        try:
            own = ((spot, exists) for spot, exists in search.looked.items() if not spot.system)
            return (
                self._steady
                and all(os.path.isfile(search.path(spot)) == exists for spot, exists in own)
                and self._own_stamps() == self._stamps
                and all(scratch.read(search.path(spot)) == data for spot, data in self._scan.own.items())
            )
        except OSError:
            return False

    def compile(self) -> Binary:
        scan, request = self._scan, self._request
        relocatable = self._target == "ltoir" or any(_RELOCATABLE.fullmatch(flag) for flag in self._flags)
        self._headers = InMemoryHeaders(scan, self._late, self._flags, relocatable)
        usable = self._library.version >= (12, 8) and not (self._forced or scan.toolkit.entangled or self.uncacheable)
        alike = (self._preamble(request.source), self._name, self._arch, self._target, *self._flags, *self._folders)
        key = (*alike, scan.toolkit.digest, *self._headers.lasting().items(), bool(request.headers))
        with pch.folder_for(key if usable else None, len(scan.toolkit)) as folder:
            self._extra = [
                f"-I{path}" for path in (*self._write_headers(folder or self._context.folder), *self._folders)
            ]
            self._extra += ["-pch", f"--pch-dir={folder}", "--diag-suppress=20283"] if folder else []
            return self._compile()

    def _preamble(self, text: str) -> str:
        source = self._sources[0] if text == self._sources[0].text else Source(text)
        return defines.preamble(source, self._scan.is_toolkit_header, self._late).text

    def _program(self, source: str, chosen: Linkage) -> str:
        """The source with the prelude after its leading toolkit headers, and the wrapper round the rest."""
        start = self._preamble(source)
        precompiled = "-pch" in self._extra  # A #line before the stop would prevent it.
        text = start + "#pragma nv_hdrstop\n" if precompiled else line_directive(self._name) + start
        text += "" if self._forced else f"#include <{PRELUDE}>\n"
        rest = line_directive(self._name, start.count("\n") + 1) + source[len(start) :] + "\n\n"
        return text + (rest if chosen == "bare" else f'extern "C" {{\n{rest}}}\n')

    def _call(self, chosen: Linkage, probed: list[str], target: str) -> Outcome:
        request = self._request
        source, memory = self._headers.texts(chosen)
        names = [*request.name_expressions, *probed]
        expressions = [*map(probe.address_of, names), *map(probe.signature_of, probed)]
        flags = [f"-arch={arch.virtual(self._arch) if target in ('ptx', 'optixir') else self._arch}", "-default-device"]
        flags += ["-device-int128"]
        flags += {"cubin": ["-Xptxas=-v"], "ltoir": ["-dlto"], "optixir": ["--optix-ir"]}.get(target, [])
        flags += ["-rdc=true"] * (
            self._target == "ltoir" and not any(f.startswith(("-rdc", "-dc")) for f in self._flags)
        )
        flags += ["--no-cache"] * (self._library.version >= (12, 9))  # Its own cache would initialise CUDA.
        flags += [f"--pre-include={name}" for name in (PRELUDE, *self._forced) if self._forced]
        own = [flag for flag in self._flags if flag not in flags and not (flag == "-dlto" and self._target == "ltoir")]
        self._command = ["nvrtc", *flags, *own, *self._extra]
        call = Call(
            self._program(source, chosen) + probe.support_code() * bool(probed),
            request.path or _NOWHERE + SOURCE_NAME, memory, self._command[1:], list(dict.fromkeys(expressions)), target,
        )  # fmt: skip
        outcome = call.run(self._context.deadline)
        if self._context.keep:
            for extension, data in {"cu": encode(call.source), "ptx": outcome.ptx, target: outcome.image}.items():
                scratch.write(os.path.join(self._context.folder, f"kernel.{extension}"), data)
        if outcome.bad_option:
            named = re.search(r"unrecognized option (\S+) found", outcome.log)
            raise nvcc_only(named[1]) if named else UsageError(f"NVRTC refused the options: {outcome.log.strip()}")
        messages = pch.without_messages(outcome.log).replace(_NOWHERE + SOURCE_NAME, self._name)
        # Nothing can be done about a warning in the toolkit's headers, or about libcu++ redefining a stand-in's macro.
        noise = [f"^{re.escape(folder)}/" for folder in self._toolkit]
        noise += [rf"redefinition .* line \d+ of {re.escape(name)}\)" for name in (PRELUDE, *self._scan.supplied)]
        return outcome._replace(log=diagnostics.without_warnings(messages, "|".join(noise)))

    def _with_probes(self, chosen: Linkage, probed: list[str], target: str) -> tuple[Outcome, list[str]]:
        """Compile, correcting the in-memory headers and dropping probes that fail. A probe never fails the build."""
        failures: list[tuple[int, int, Outcome]] = []
        while not (outcome := self._call(chosen, probed, target)).succeeded:
            places = re.findall(r"(?m)^(.*?)(?:\(\d+\))?: (?:catastrophic )?error", outcome.log)
            if probed and (not places or places[0] in ("__nv_name_map", "jitcache_probe")):
                innocent = [name for name in probed if f"decltype({name.strip().removeprefix('&')})" not in outcome.log]
                probed = innocent if len(innocent) < len(probed) else []
                continue
            failures.append((len(places), -len(failures), outcome))
            if not self._headers.learn_from(outcome.log):
                return min(failures)[2], probed  # The one with the fewest errors has none of our making.
        return outcome, probed

    def _settle_linkage(self, wanted: list[str], target: str) -> tuple[Linkage, dict[str, str], Outcome, list[str]]:
        """Compile in the wrapper where that keeps the source's meaning. Also gives C++ names, and the probes."""
        if self._wrap:
            outcome, probed = self._with_probes("wrapped", wanted, target)
            if outcome.succeeded:
                outcomes: dict[Linkage, Outcome] = {"wrapped": outcome}

                def ptx_of(chosen: Linkage) -> str | None:
                    outcomes[chosen] = outcomes.get(chosen) or self._call(chosen, probed, target)
                    return readable(outcomes[chosen].ptx) if outcomes[chosen].succeeded else None

                in_doubt = self._scan.doubt or linkage.may_open_namespace(self._code)
                chosen, cxx_names = choose_linkage(ptx_of) if in_doubt else ("wrapped", {})
                return chosen, cxx_names, outcomes[chosen], probed
            log.debug('trying again without extern "C"')
        return "bare", {}, *self._with_probes("bare", wanted, target)

    def _compile(self) -> Binary:
        request = self._request
        macros = {defines.bare_name(name) for name, _ in request.defines}
        macros |= {defines.bare_name(flag[2:].partition("=")[0]) for flag in self._flags if flag.startswith("-D")}
        guesses = probe.Guesses(self._sources, macros)
        # Debug data would name the probes' source, which is no file. They get a compile of their own then.
        wanted = [] if self._debug else list(dict.fromkeys([*guesses.names, *request.name_expressions]))
        # LTO-IR and OptiX-IR cannot be read, so their kernels are learnt from a compile to PTX.
        legible = self._target if self._target in ("cubin", "ptx") else "ptx"
        chosen, cxx_names, outcome, probed = self._settle_linkage(wanted, legible)
        final = self._call(chosen, [], self._target) if outcome.succeeded and legible != self._target else outcome
        if not final.succeeded:
            message = f"NVRTC could not compile {request.filename}"
            report = describe.without_report(final.log)
            raise diagnostics.compile_error(message, request, self._command, "", report, self._name)
        if not final.image:
            raise CompileError(
                f'NVRTC made no {self._target}. For the option -dlto, use target="ltoir".', self._command
            )
        contents = binaries.read_ptx(outcome.ptx)
        entries = {symbol: entry for symbol, entry in contents.kernels.items() if not probe.is_probe(symbol)}
        probes = self._by_symbol(outcome, probed)
        kernels = [probe.kernel(s, entry, *probes.get(s, (None, None)), guesses) for s, entry in entries.items()]
        vague = [
            k
            for k in kernels
            if k.symbol not in probes and any(p.kind == "unknown" or p.element == "?" for p in k.params)
        ]
        if vague:  # Kernels that macros made, and instances of templates: now their names are known.
            qualified = [cxx_names.get(kernel.symbol) or guesses.qualified(kernel.name) for kernel in vague]
            again, probed = self._with_probes(chosen, qualified, "ptx")
            probes |= self._by_symbol(again, probed) if again.succeeded else {}
            kernels = [probe.kernel(s, e, *probes.get(s, (None, None)), guesses) for s, e in entries.items()]
        names = describe.variable_names(contents.variables, cxx_names)
        names.update({name: final.symbols[probe.address_of(name)] for name in request.name_expressions})
        if not self._pinned:  # A path can reach the binary through a macro that the scan did not think of.
            paths = [*filter(None, [request.path]), *map(self._scan.search.path, self._on_disk())]
            self._steady = not any(", ".join(map(str, encode(path))).encode() in outcome.ptx for path in paths)
        asked = any(re.fullmatch(r"-Xptxas=(?:.*[ ,])?(?:-v|--verbose)(?:[ ,].*)?", flag) for flag in self._flags)
        messages = final.log if asked else describe.without_report(final.log)
        return Binary(
            final.image,
            self._target,
            self._arch,
            Kernels(describe.with_resources(kernels, final.log), names),
            names,
            diagnostics.with_source_lines(messages, {self._name: request.source, **dict(request.headers)}),
            compiler=self.compiler,
            state=describe.user_state(contents.variables, self._code, guesses.outline),
        )

    @staticmethod
    def _by_symbol(outcome: Outcome, probed: list[str]) -> dict[str, tuple[str | None, str | None]]:
        symbols = outcome.symbols
        return {symbols[probe.address_of(name)]: (name, symbols[probe.signature_of(name)]) for name in probed}


class NvrtcBackend:
    def preprocess(self, request: Request, context: BuildContext) -> NvrtcBuild:
        return NvrtcBuild(request, context)

    def key(self, unit: NvrtcBuild) -> KeyMaterial:
        return KeyMaterial(unit.fields, unit.compiler, unit.log, unit.fallback, unit.uncacheable)

    def dependencies(self, unit: NvrtcBuild) -> Dependencies | None:
        return unit.inputs()

    def compile(self, unit: NvrtcBuild) -> Binary:
        return unit.compile()

    def read_signatures(self, unit: NvrtcBuild, output: Binary) -> Binary:
        return output

    def matches_key(self, unit: NvrtcBuild, output: Binary) -> bool:
        return unit.unchanged()
