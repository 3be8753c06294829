"""The nvcc backend: preprocess once, then compile exactly the text that was hashed."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import zlib

from jitcache.core import log, scratch
from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.request import Request
from jitcache.core.signature import Kernel, Kernels
from jitcache.errors import CompileError, ToolchainError, UsageError
from jitcache.toolchain import arch, diagnostics, discovery, process
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.binary import binaries, describe
from jitcache.toolchain.comparison import choose_linkage
from jitcache.toolchain.cxx import linkage
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import encode, readable
from jitcache.toolchain.nvcc import installation
from jitcache.toolchain.nvcc.command import PHASES, Command
from jitcache.toolchain.nvcc.define_placement import Placement
from jitcache.toolchain.nvcc.dependencies import HostReport, diagnostics_only, forget_system, header_inputs
from jitcache.toolchain.nvcc.dry_run import Plan, recall_plan, remember_plan
from jitcache.toolchain.nvcc.lowered import Lowered, with_stored_probe_spelling
from jitcache.toolchain.nvcc.preprocessed import Preprocessed
from jitcache.toolchain.process import Finished
from jitcache.toolchain.search import Doubt, under_roots


def prepare(request: Request, context: BuildContext) -> NvccBuild:
    try:
        return NvccBuild(request, context)
    except installation.UnknownArchError as error:
        if not (request.native and error.substitute):
            raise ToolchainError(str(error)) from None
        log.info("this GPU is newer than nvcc, so it gets PTX for %s", error.substitute)
        build = NvccBuild(request._replace(arch=(error.substitute,), target="ptx"), context)
        build.fallback = True
        return build


class NvccBuild:
    """A preprocessed request. See `request.Prepared`."""

    fallback = False
    uncacheable: str | None = None

    def __init__(self, request: Request, context: BuildContext) -> None:
        self._request, self._context = request, context
        self._command = command = Command(request, context)
        with contextlib.ExitStack() as running:
            # These three are independent, except that only the plan knows how many passes a fatbin needs.
            def start(*arguments: str) -> process.Child:
                return running.enter_context(
                    process.started([command.nvcc, *arguments], command.environ, context.folder)
                )

            single = None if request.target == "fatbin" else start(*self._preprocess(0, command.archs))
            arguments = [*PHASES[request.target], *command.archs, *command.flags, *command.preprocessor]
            question = (command.nvcc, arguments, command.environ, process.working_directory())
            if answer := recall_plan(question):
                plan, version = answer
                self.compiler = installation.short_version(version)
            else:
                output = os.path.join(context.folder, "output")
                planning, asking = start("--dryrun", *arguments, command.source, "-o", output), start("--version")
                version = asking.wait(context.deadline).stdout
                self.compiler = installation.short_version(version)
                planned = self._checked(planning.wait(context.deadline), "nvcc refused the options")
                plan = Plan(planned.stderr + planned.stdout, command.nvcc, command.environ, context.folder)
                remember_plan(question, plan, version)
            self._plan = plan
            self._passes = self._split_passes() if single is None else [command.archs]
            children = [single] if single else [start(*self._preprocess(*item)) for item in enumerate(self._passes)]
            self._stamp = plan.stamp()
            identity = [version, *plan.identity(context.digest)]
            results = [child.wait(context.deadline) for child in children]
        results = self._settle_defines(results)
        messages = "".join(dict.fromkeys(self._tidy(result.stderr) for result in results))
        self.log = diagnostics.with_source_lines(messages, {command.name: request.source, **dict(request.headers)})
        self._outlines = [declarations(text.user_code) for text in self._texts]
        self._wrap = not request.no_extern_c and not any(map(linkage.cannot_be_wrapped, self._outlines))
        self._relocatable = request.target == "ltoir" or plan.is_relocatable
        self._compares = self._wrap and any(map(self._needs_comparing, self._outlines, self._texts))
        self._positional = plan.has_line_info or any(text.reads_positions for text in self._texts)
        described = [*identity, "", *command.effective, "", *request.name_expressions, "", self._arch(), request.target]
        described += [str(self._wrap), process.working_directory() if plan.has_line_info else ""]
        described += ["compared with the bare source"] if self._compares else []
        code = [text.text() if self._positional else text.normalised() for text in self._texts]
        if any("-show-src" in step for step in plan.steps):
            self.uncacheable = "the PTX holds the source's comments"
        self.fields = [*map(encode, described), *code]
        self._seed = zlib.crc32(code[0])

    def _needs_comparing(self, outline: list[Declaration], text: Preprocessed) -> bool:
        is_edited = self._relocatable and linkage.is_edited_for_linking(outline)
        return is_edited or linkage.needs_comparing(outline, text.has_c_function)

    def _read_preprocessed(self, results: list[Finished]) -> None:
        command, context = self._command, self._context
        for result in results:
            self._checked(result, f"nvcc could not preprocess {self._request.filename}")
        arguments = [*command.host, *self._plan.preprocessing[0]]
        self._host = host = HostReport(results[0].stderr, arguments, context.roots, command.environ, command.pycuda)
        self._texts: list[Preprocessed] = []
        for index, result in enumerate(results):
            data = self._product(self._path(index, "ii"), result)
            data = with_stored_probe_spelling(data) if self._request.name_expressions else data
            folders = host.lasting_prefixes(context.folder)
            self._texts.append(Preprocessed(data, command.source, host.is_system, folders, context.folder))

    def _settle_defines(self, results: list[Finished]) -> list[Finished]:
        """Read the preprocessor's output, and run it again until each define reaches the headers that it should."""
        command, has_hidden = self._command, False
        while True:
            if any(result.status for result in results) and command.preamble.includes:
                command.write_main_file(0)  # A header there may have missed a late define.
            else:
                self._read_preprocessed(results)
                if has_hidden or not self._request.defines:
                    return results
                placement = Placement(
                    self._texts, self._plan.forced_includes(), self._host.in_toolkit, command.early, command.late,
                    command.preamble.includes,
                )  # fmt: skip
                if (count := placement.shorter_preamble()) is not None:
                    command.write_main_file(count)
                elif hidden := placement.to_hide():
                    command.hide_defines(hidden)
                    has_hidden = True
                else:
                    return results
            results = [self._run(self._preprocess(*item)) for item in enumerate(self._passes)]

    def _run(self, arguments: list[str]) -> Finished:
        command = self._command
        return process.run([command.nvcc, *arguments], command.environ, self._context.folder, self._context.deadline)

    def _path(self, index: int, extension: str) -> str:
        return os.path.join(self._context.folder, f"pass{index}", f"kernel.{extension}")

    def _preprocess(self, index: int, archs: list[str]) -> list[str]:
        command = self._command
        extra = ["-v", "-dI"]
        if archs is not command.archs:  # Alone, a pass would see only itself in the list.
            listed = re.search(r"-D__CUDA_ARCH_LIST__=\S+", " ".join(self._plan.preprocessing[0]))
            extra += ["-U__CUDA_ARCH_LIST__", listed[0]] if listed else []
        os.makedirs(os.path.dirname(self._path(index, "ii")), exist_ok=True)
        flags = [*archs, *command.flags, *command.response_file(f"host{index}.rsp", extra), *command.preprocessor]
        lto = ["-dlto"] if self._request.target == "ltoir" else []
        return ["-E", *lto, *flags, command.source, "-o", self._path(index, "ii")]

    def _split_passes(self) -> list[list[str]]:
        """The arch flags of each pass of a fatbin. One preprocessed text holds one arch's `#if` branches."""
        if len(self._plan.virtual_archs) == 1:
            return [self._command.archs]
        passes: dict[str, list[str]] = {name: [] for name in sorted(self._plan.virtual_archs, key=arch.number)}
        for code, virtual in self._plan.members():
            passes[virtual].append(f"-gencode=arch={virtual},code={code}")
        return list(passes.values())

    def _arch(self) -> str:
        plan, request = self._plan, self._request
        if request.target == "fatbin":
            codes = dict.fromkeys(code for code, _ in plan.members())
            return ",".join(sorted(codes, key=lambda code: (arch.is_virtual(code), arch.number(code), code)))
        if request.target == "cubin":
            return plan.real_archs[0]
        virtual = plan.virtual_archs[0]
        return arch.real(virtual) if re.search("=sm_", self._command.archs[-1]) else virtual

    def _checked(self, result: Finished, failure: str) -> Finished:
        if result.status:
            killed = f": it was killed by signal {-result.status}" if result.status < 0 else ""
            misfit = installation.misfit(
                result.stderr + result.stdout, self._command.nvcc, self.compiler, self._command.environ
            )
            raise misfit or self._error(failure + killed, result)
        return result

    def _product(self, path: str, result: Finished) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            if data := scratch.read(path):
                return data
        raise self._error("nvcc reported success but wrote nothing. Is the temporary folder full?", result)

    def _tidy(self, stderr: str) -> str:
        """Messages without what we asked for ourselves, and without our temporary file."""
        source = re.escape(self._command.source)
        stderr = re.sub(r"(?m)^#\$ .*\n?|^# --error.*\n?", "", diagnostics_only(stderr))
        stderr = re.sub(
            rf"(?m)^In file included from (?:{source}|defines):\d+:\n|,\n +from (?:{source}|defines):\d+(?=:)",
            "",
            stderr,
        )
        return re.sub(rf'"{re.escape(self._context.folder)}[^"]*"', lambda _: f'"{self._command.name}"', stderr)

    def _error(self, message: str, result: Finished) -> CompileError:
        stderr = describe.without_report(self._tidy(result.stderr))
        return diagnostics.compile_error(
            message, self._request, result.command, result.stdout, stderr, self._command.name
        )

    def inputs(self) -> Dependencies | None:
        request, context, command = self._request, self._context, self._command
        tools = self._plan.inputs(self._host.tools())
        flags = " ".join(word for line in self._plan.preprocessing for word in line)
        try:
            if any(b"@" in scratch.read(place.path) for place in tools.files):
                raise Doubt("a response file may name another")
            flags += readable(b" ".join(scratch.read(place.path) for place in tools.files))
            forced = self._plan.forced_includes()
            headers = header_inputs(
                self._texts, self._host, forced, flags, request, context.roots, command.environ, context.folder
            )
        except (Doubt, OSError) as doubt:
            log.info("every build of %s must preprocess: %s", request.filename, doubt)
            forget_system()
            return None
        copied = request.path is not None and not command.includes_source  # Its path is then in the text, unseen.
        return headers._replace(
            files=(*headers.files, *tools.files, *(RootedPath(None, path) for path in command.files)),
            tools=(*tools.tools, *under_roots(headers.system_files, context.roots)),
            copies=tuple(command.copies),
            lookups=(("nvcc", command.nvcc), *tools.lookups, *discovery.pycuda_lookups(headers, command.pycuda)),
            variables=tools.variables,
            pinned=headers.pinned or self._positional or command.absolute_includes or copied,
        )

    def unchanged(self) -> bool:
        return self._plan.stamp() == self._stamp  # The text cannot differ: the compiler is given what was hashed.

    def preprocessed(self) -> bytes:
        return self._texts[0].text()

    def compile(self) -> Binary:
        passes = range(len(self._passes))
        chosen: Linkage = "bare"
        cxx_names: dict[str, str] = {}
        if self._wrap:
            try:
                results = [self._compile_pass(index, "wrapped") for index in passes]
            except CompileError as error:
                if isinstance(error, TimeoutError):
                    raise
                log.debug('trying again without extern "C"')
            else:
                chosen, cxx_names = choose_linkage(self._ptx) if self._compares else ("wrapped", {})
        if chosen != "wrapped":
            results = [self._compile_pass(index, chosen) for index in passes]
        return self._artifact(results, cxx_names)

    def _ptx(self, chosen: Linkage) -> str | None:
        """The PTX of every pass with this linkage, or None if that fails. The wrapped one has just been made."""
        passes = range(len(self._passes))
        kept = [self._kept(index, "ptx") for index in passes]
        if chosen == "wrapped" and all(kept):
            return readable(b"".join(kept))
        flags = [flag for flag in self._command.flags if not re.fullmatch("--?(?:dlto|lto|dlink-time-opt)", flag)]
        flags += ["-rdc=true"] if self._relocatable else []
        texts = []
        for text, virtual in zip(self._texts, sorted(self._plan.virtual_archs, key=arch.number), strict=True):
            source = scratch.write(f"{self._context.folder}/{chosen}/kernel.cup", text.text(chosen, self._relocatable))
            if self._run(["-ptx", f"-arch={virtual}", *flags, source, "-o", source + ".ptx"]).status:
                return None
            texts.append(scratch.read(source + ".ptx"))
        return readable(b"".join(texts))

    def _compile_pass(self, index: int, chosen: Linkage) -> Finished:
        command, target = self._command, self._request.target
        source = scratch.write(self._path(index, "cup"), self._texts[index].text(chosen, self._relocatable))
        # Internal symbols are named after the source's path. This one is the same in each pass and each build.
        front_end = ["--orig_src_path_name", f"/jitcache/{self._seed:08x}"]
        if re.match(r"nvcc (1[3-9]|[2-9]\d)\.", self.compiler):
            front_end += ["--frandom-seed", str(self._seed)]
        if target not in ("cubin", "fatbin"):  # These targets do not write the lowered C unasked.
            for flag, extension in (("gen_device", "gpu"), ("stub", "stub.c"), ("gen_c", "c")):
                front_end += [f"--{flag}_file_name", self._path(index, f"cudafe1.{extension}")]
        arguments = [*PHASES[target], *self._passes[index], *command.flags, "-Xcicc", ",".join(front_end)]
        arguments += ["-Xptxas", "-v"] if self._plan.real_archs else []
        arguments += ["-v"] if len(self._passes) > 1 else []
        arguments += ["--keep", "--keep-dir", os.path.dirname(source), source, "-o", self._path(index, target)]
        return self._checked(self._run(arguments), f"nvcc could not compile {self._request.filename}")

    def _join(self, results: list[Finished]) -> bytes:
        """One fatbin with the members that each pass made."""
        command, context = self._command, self._context
        lines = [
            Plan(r.stderr, command.nvcc, command.environ, context.folder).commands("fatbinary")[-1] for r in results
        ]
        output = os.path.join(context.folder, "kernel.fatbin")
        members = [word for line in lines for word in line if word.startswith("--image")]
        flags = [word for word in lines[0][1:] if not word.startswith(("--image", "--create"))]
        tool = self._plan.program("fatbinary") or "fatbinary"
        result = process.run(
            [tool, f"--create={output}", *flags, *members], command.environ, context.folder, context.deadline
        )
        return self._product(output, self._checked(result, "fatbinary could not join the archs"))

    def _kept(self, index: int, extension: str) -> bytes:
        paths = glob.glob(self._path(index, "*" + extension))
        return scratch.read(paths[0]) if paths else b""

    def _artifact(self, results: list[Finished], cxx_names: dict[str, str]) -> Binary:
        request = self._request
        image = self._join(results) if len(results) > 1 else self._product(self._path(0, request.target), results[0])
        try:
            binaries.read(image if request.target in ("cubin", "fatbin") else b"")
            if request.target != "optixir" and binaries.kind_of(image) != request.target:
                raise UsageError
        except UsageError:
            raise self._error(f"nvcc reported success but wrote a damaged {request.target}", results[0]) from None
        kernels: dict[str, Kernel] = {}
        names: dict[str, str] = {}
        state: list[str] = []
        for index, text in enumerate(self._texts):
            lowered = Lowered(readable(self._kept(index, "cudafe1.gpu")), readable(self._kept(index, "cudafe1.stub.c")))
            ptx = self._kept(index, "ptx")
            contents = binaries.read_ptx(ptx)
            for symbol in contents.kernels if ptx else lowered.kernels:
                entry = contents.kernels.get(symbol)
                signature = lowered.signature(symbol, entry.sizes if entry else None)
                kernel = Kernel(signature.name, symbol, signature.params) if signature else None
                kernels[symbol] = _agreed(
                    kernels.get(symbol), kernel or describe.from_symbol(symbol, contents.kernels[symbol])
                )
            names.update(describe.variable_names(contents.variables, cxx_names))
            symbols = {*contents.kernels, *contents.variables}
            for expression, found in zip(
                request.name_expressions, lowered.names(len(request.name_expressions)), strict=True
            ):
                if found is None or (ptx and found not in symbols):
                    raise self._error(
                        f"the name expression {expression!r} is not a kernel or a device variable", results[0]
                    )
                names[expression] = found
            forced = text.forced_user_code()
            outline = [*declarations(forced), *self._outlines[index]]
            state += describe.user_state(contents.variables, forced + text.user_code, outline)
        outputs = [re.sub(r"(?m)^#\$ .*\n?", "", result.stderr) + result.stdout for result in results]
        shown = outputs if self._command.reports_resources else map(describe.without_report, outputs)
        fresh = (line for output in dict.fromkeys(shown) for line in output.splitlines(True))
        messages = "".join(line for line in fresh if not (line.startswith("nvcc ") and line in self.log))
        return Binary(
            image,
            request.target,
            self._arch(),
            Kernels(describe.with_resources(kernels.values(), "".join(outputs)), names),
            names,
            diagnostics.with_source_lines(messages, {self._command.name: request.source, **dict(request.headers)}),
            compiler=self.compiler,
            state=tuple(dict.fromkeys(state)),
        )


def _agreed(earlier: Kernel | None, kernel: Kernel) -> Kernel:
    """A kernel of a fatbin. Which member will run is not known, so their signatures must not differ."""
    if earlier and [param[1:] for param in earlier.params] != [param[1:] for param in kernel.params]:
        raise CompileError(
            f"the archs of this fatbin disagree about a kernel: {earlier.signature} and {kernel.signature}. "
            "A kernel's parameters must not depend on __CUDA_ARCH__."
        )
    return kernel


class NvccBackend:
    def preprocess(self, request: Request, context: BuildContext) -> NvccBuild:
        return prepare(request, context)

    def key(self, unit: NvccBuild) -> KeyMaterial:
        return KeyMaterial(unit.fields, unit.compiler, unit.log, unit.fallback, unit.uncacheable)

    def dependencies(self, unit: NvccBuild) -> Dependencies | None:
        return unit.inputs()

    def compile(self, unit: NvccBuild) -> Binary:
        return unit.compile()

    def read_signatures(self, unit: NvccBuild, output: Binary) -> Binary:
        return output

    def matches_key(self, unit: NvccBuild, output: Binary) -> bool:
        return unit.unchanged()


def preprocessed_text(request: Request, context: BuildContext) -> str:
    """The source after nvcc's preprocessor."""
    return readable(NvccBuild(request, context).preprocessed())
