"""The backend that links objects into a shared library."""

from __future__ import annotations

import collections
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.kernel import Kernel, Kernels, Library
from jitcache.core.request import Request
from jitcache.errors import LinkError
from jitcache.toolchain import discovery, options, shared_libraries
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.host import entries
from jitcache.toolchain.host.state import reached_state
from jitcache.toolchain.nvcc.command import Command, make_command, write_response_file
from jitcache.toolchain.nvcc.runner import Runner
from jitcache.toolchain.toolkit import toolkit_of

#: Only the entries can be seen from outside, so that two libraries in one process share no symbol.
_VERSION_SCRIPT = b"{ global: jitcache_*; local: *; };\n"
#: The functions that may queue work on the default stream, or start a thread that does.
_MAY_USE_DEFAULT_STREAM = re.compile(
    r"cuda\w*(?:Memcpy|Memset|Launch|Async|Record|Upload|[Mm]apResources|Capture|Callback).*"
    r"|cu(?!TensorMap|Get|Device|Driver|CtxGet|Occupancy|Func|Init|PointerGet|Module|Library|Kernel)[A-Z].*"
    r"|cublas(?!Create|Destroy|Lt|Logger|[GS]et(?!Vector|Matrix)).*"
    r"|cu(?:fft|rand|solver|sparse|dnn)[A-Z].*|nccl[A-Z].*"
    r"|pthread_create|GOMP_.*|__kmpc_.*|_ZNSt6thread15_M_start.*"
)
#: The name of such a function of the driver's, by which code may look it up as it runs.
_LOOKED_UP = re.compile(rb"cu(?:Launch|Memcpy|Memset)\w*\0")
#: The libraries that queue no such work, or none that the wrappers in `include` cannot send to another stream.
_HARMLESS_LIBRARY = re.compile(
    r"(?:lib(?:cublas(?:Lt)?|cuda|cudart|cudadevrt|nvrtc|c|m|dl|rt|pthread|stdc\+\+|gcc_s|gomp|atomic)(?:_static)?"
    r"|ld-linux[\w-]*)\.(?:a|so[.\d]*)"
)
#: The functions of cuBLAS that queue work on their handle's stream.
_CUBLAS_WORK = re.compile(
    r"cublas(?!Create|Destroy|Lt|Xt|[GS]et)\w*(?:_v2|_64|Ex|Batched|Hgemm|geam|dgmm|3m|rkx|tpttr|trttp)"
)
#: A word for the linker that makes it read files that jitcache does not find.
_NAMES_INPUT = re.compile(r"(?:^|[,= ])(?:-[lL]|--library)")
_MAY_WAIT = re.compile(r"cuda(?:\w+Synchronize|Malloc(?!Async|FromPool)\w*|Free(?!Async)\w*|Memcpy(?!.*Async)\w*)")
_UNDEFINED = re.compile(r"(?m)undefined reference to \W(.*?)\W$|undefined symbol: (.*)|Undefined reference to '(.*?)'")
#: The library that has the functions which start like this.
_LIBRARY_OF = ("cublasLt", "cublas", "cufft", "curand", "cusolver", "cusparse", "cudnn", "nccl", "nvrtc")
_MOST_LISTED = 8
#: How a library starts that has all of its code, as a thin archive and a linker script have not.
_SELF_CONTAINED = (b"\x7fELF", b"!<ar")


class LinkRequest(NamedTuple):
    """The `objects` of a library, and a `request` with no source that has its options. `digest` stands for both."""

    request: Request
    objects: Sequence[Binary]
    digest: str
    #: What to call each object in a message.
    names: Sequence[str]
    #: Builds a file of `include`, with these flags.
    build: Callable[[Path, Sequence[str]], Binary]


class PreparedLink(NamedTuple):
    """A request, with the files that will be linked."""

    link: LinkRequest
    command: Command
    #: The objects with the wrappers.
    support: Sequence[Binary]
    #: The flags that are not about libraries.
    flags: Sequence[str]
    libraries: Sequence[str]
    #: The user's folders of libraries, and all the folders that jitcache searches.
    folders: Sequence[str]
    searched: Sequence[str]
    #: The file of each library, where it is in one of those.
    files: Sequence[str | None]
    runtime: str | None
    tools: Sequence[str]

    def named_by_path(self) -> list[str]:
        """The user's shared libraries that have no name of their own, so that the result holds their paths."""
        own = (path for path in self.files if path and os.path.dirname(path) in self.folders)
        return [path for path in own if not binaries.has_soname(Path(path).read_bytes())]

    def unknown_input(self) -> str | None:
        """What the linker reads that the key cannot cover, if anything."""
        for name, path in zip(self.libraries, self.files, strict=True):
            if not path and not _HARMLESS_LIBRARY.fullmatch(f"lib{name}.so"):
                return f"only the linker knows where the library {name} is"
            if path and not _HARMLESS_LIBRARY.fullmatch(os.path.basename(path)):
                with open(path, "rb") as file:
                    if file.read(4) not in _SELF_CONTAINED:
                        return f"{path} is a thin archive or a linker script"
        passed = (option.value or "" for option in options.parse(self.flags) if option.flag == "-Xlinker")
        return "-Xlinker names a library or a folder" if any(map(_NAMES_INPUT.search, passed)) else None


class LinkOutput(NamedTuple):
    image: bytes
    messages: str


class LibraryBackend:
    """The stages of a link. `toolchain.backend.Backend` documents them."""

    #: The library of the CUDA runtime, and the sources of what a library is linked with.
    runtime = "cudart_static"
    support_files: Sequence[Path] = (entries.SUPPORT_FILE, entries.CUBLAS_FILE)

    def support(self, link: LinkRequest) -> list[Binary]:
        """The objects of jitcache's own that a library needs."""
        support = [link.build(entries.SUPPORT_FILE, ())]
        if of_cublas := sorted(filter(_CUBLAS_WORK.fullmatch, undefined(link.objects))):
            wrappers = "".join(f"WRAP({name})" for name in of_cublas)
            support.append(link.build(entries.CUBLAS_FILE, [f"-DJITCACHE_FUNCTIONS={wrappers}"]))
        return support

    def boundary(self, prepared: PreparedLink) -> tuple[list[str], list[str]]:
        """The flags for nvcc and for the linker that say what the library shows to others, and may take from them."""
        script = scratch.write(f"{prepared.command.context.folder}/exports.map", _VERSION_SCRIPT)
        return [], [f"--version-script={script}", "-z", "defs"]

    def is_harmless(self, library: str) -> bool:
        """Whether the library in a file of this name queues no work on the default stream that stays there."""
        return bool(_HARMLESS_LIBRARY.fullmatch(library))

    def preprocess(self, link: LinkRequest, context: BuildContext) -> PreparedLink:
        command = make_command(link.request, context)
        rest, libraries, folders, linker_flags = options.split_linking(command.flags.common)
        folders = list(map(os.path.abspath, folders))
        toolkit = shared_libraries.toolkit_folders(toolkit_of(command.nvcc))
        searched = shared_libraries.link_folders(folders, toolkit, context.environ)
        files = [shared_libraries.find_for_link(name, searched) for name in libraries]
        runtime = shared_libraries.find_for_link(self.runtime, [*toolkit, *searched])
        tools = [
            command.nvcc,
            runtime,
            *(discovery.locate(f"which:{name}:", None, context.environ) for name in ("ld", "g++")),
        ]
        tools += options.files_named(linker_flags)
        flags = [*rest, *linker_flags]
        return PreparedLink(
            link,
            command,
            self.support(link),
            flags,
            libraries,
            folders,
            searched,
            files,
            runtime,
            list(filter(None, tools)),
        )

    def key(self, prepared: PreparedLink) -> KeyMaterial:
        paths = [*filter(None, prepared.files), *prepared.tools[1:]]
        fields = [prepared.link.digest, *prepared.libraries, *map(prepared.command.context.digest, paths)]
        fields += (*prepared.flags, *prepared.named_by_path())
        if unknown := prepared.unknown_input():
            fields.append(uuid.uuid4().hex)  # Modules with one key count as the same.
        images = (each.image for each in prepared.support)
        return KeyMaterial([*map(encode, fields), *images], prepared.link.objects[0].compiler, uncacheable=unknown)

    def dependencies(self, prepared: PreparedLink) -> Dependencies:
        roots = {os.path.abspath(folder): name for name, folder in prepared.command.context.roots.items()}

        def rooted(path: str) -> RootedPath:
            folder, name = os.path.split(path)
            return RootedPath(roots[folder], name) if folder in roots else RootedPath(None, path)

        found, absent = [rooted(path) for path in prepared.files if path], list[RootedPath]()
        for name, path in zip(prepared.libraries, prepared.files, strict=True):
            tried = list(shared_libraries.candidates(name, prepared.searched))
            absent += map(rooted, tried[: tried.index(path)] if path else tried)
        tools = [*prepared.tools, *(each.path for each in found if not each.root)]
        return Dependencies(
            tuple(each for each in found if each.root),
            tuple(each for each in absent if each.root),
            system_absent=tuple(each for each in absent if not each.root),
            tools=(*tools, *map(str, self.support_files)),
            tool_searches=(("nvcc", prepared.command.nvcc),),
            pinned=bool(prepared.named_by_path()),
        )

    def compile(self, prepared: PreparedLink) -> LinkOutput:
        command, objects = prepared.command, [*prepared.link.objects, *prepared.support]
        folder, runner = command.context.folder, Runner(command, objects[0].compiler)
        paths = [scratch.write(f"{folder}/source{number}.o", each.image) for number, each in enumerate(objects, 1)]
        flags, words = self.boundary(prepared)
        words += ("--gc-sections", "--as-needed")
        words += (f"--wrap={name}" for name in _wrapped(prepared.support))
        toolkit = shared_libraries.toolkit_folders(toolkit_of(command.nvcc))
        words += (f"-L{each}" for each in (*prepared.folders, *toolkit))
        for name, path in zip(prepared.libraries, prepared.files, strict=True):
            if name != "cudart":  # The runtime is linked anyway.
                words.append(path or (_driver_stub(runner, objects) if name == "cuda" else f"-l{name}"))
        # The host compiler expands the file, so each later word needs the flag again.
        response = write_response_file(folder, "link.rsp", [each for word in words for each in ("-Xlinker", word)][1:])
        arguments = ["-shared", *command.flags.arch, *prepared.flags, *flags, *paths, "-Xlinker", f"@{response}"]
        arguments += [] if options.is_relocatable(prepared.flags) else ["--no-device-link"]
        result = runner.run([*arguments, "-o", output := f"{folder}/library.so"])
        runner.check_installation(result)
        messages = (result.stderr + result.stdout).replace(f"{folder}/", "")
        if result.status:
            names = {f"source{number}.o": name for number, name in enumerate(prepared.link.names, 1)}
            messages = re.sub(r"source\d+\.o", lambda file: names.get(file[0], file[0]), messages)
            raise _link_error(re.sub(r"[^\s:]*:\(\.[^\s()]+\): ", "", messages))
        return LinkOutput(runner.read_output(output, result), messages)

    def read_signatures(self, prepared: PreparedLink, output: LinkOutput) -> Binary:
        objects = prepared.link.objects
        used = undefined(objects)
        not_redirected = used.difference(_wrapped(prepared.support))
        loaded = binaries.needed_libraries(output.image)
        static = [os.path.basename(path) for path in prepared.files if path and path.endswith(".a")]
        static = [name for name in static if not _HARMLESS_LIBRARY.fullmatch(name)]
        has_others = not all(self.is_harmless(os.path.basename(name)) for name in loaded)
        has_others |= bool(static or prepared.unknown_input()) or any(_LOOKED_UP.search(each.image) for each in objects)
        has_others |= any((each.kernels.library or Library()).keeps_default_stream for each in objects)
        state = tuple(dict.fromkeys(name for each in objects for name in (each.kernels.library or Library()).state))
        functions = [kernel.symbol for each in objects for kernel in each.kernels.values() if kernel.result]
        reached = reached_state([each.image for each in objects], functions, state) if state else {}
        library = Library(
            state=(*state, *static),  # Any function may use the variables of a static library.
            reached={each: names for each in functions if (names := (*reached.get(each, ()), *static))},
            needed=tuple(loaded),
            keeps_default_stream=has_others or any(map(_MAY_USE_DEFAULT_STREAM.fullmatch, not_redirected)),
            may_wait=any(_MAY_WAIT.fullmatch(name) or name.startswith(("cublas", "cudaStreamCreate")) for name in used),
        )
        return _merged(objects, library)._replace(image=output.image, log=output.messages)

    def matches_key(self, prepared: PreparedLink, output: LinkOutput) -> bool:
        return True  # The manifest notices a library that changes during the link.


def _wrapped(support: Iterable[Binary]) -> list[str]:
    names = (symbol.name for each in support for symbol in binaries.host_symbols(each.image) if symbol.section)
    return [name.removeprefix("__wrap_") for name in names if name.startswith("__wrap_") and "." not in name]


def undefined(objects: Iterable[Binary]) -> set[str]:
    """The symbols that the objects use, and that none of them defines."""
    symbols = [symbol for each in objects for symbol in binaries.host_symbols(each.image)]
    return {each.name for each in symbols if not each.section} - {each.name for each in symbols if each.section}


def _driver_stub(runner: Runner, objects: Iterable[Binary]) -> str:
    """Make a library that stands for the driver's while linking, on a machine that has neither it nor NVIDIA's stub."""
    folder, names = runner.command.context.folder, (name for name in undefined(objects) if re.match("cu[A-Z]", name))
    source = scratch.write(f"{folder}/driver.c", encode("".join(f"void {name}(void) {{}}\n" for name in names)))
    flags = ["-shared", "--no-device-link", "--cudart=none", "-Xcompiler=-fPIC", "-Xlinker=-soname=libcuda.so.1"]
    compiler = options.host_compiler_choice(runner.command.flags.common)
    runner.check(runner.run([*flags, *compiler, source, "-o", f"{folder}/libcuda.so"]), "nvcc could not link")
    return f"{folder}/libcuda.so"


def _link_error(messages: str) -> LinkError:
    missing = list(dict.fromkeys("".join(groups).removeprefix("__real_") for groups in _UNDEFINED.findall(messages)))
    if absent := re.search(r"(?:cannot|unable to) find (?:library )?-l([^\s:]+)", messages):
        fix = "Pass its folder as options=['-L', folder]. NVIDIA's libraries are found in the toolkit and in its wheels"
        return LinkError(f"the library {absent[1]} was not found. {fix}.", messages)
    if not missing:
        return LinkError(f"the library could not be linked:\n{messages.rstrip()}", messages)
    wanted = {next((each for each in _LIBRARY_OF if name.startswith(each)), None) for name in missing}
    wanted.add("cuda" if any(re.match("cu[A-Z]", name) for name in missing) else None)
    fix = "Add the source that has it, or name its library in libraries="
    if libraries := sorted(filter(None, wanted)):
        fix = f"Add {libraries} to libraries="
    listed = ", ".join(missing[:_MOST_LISTED]) + (" and more" if len(missing) > _MOST_LISTED else "")
    return LinkError(f"no source defines {listed}. {fix}.", messages)


def _merged(objects: Sequence[Binary], library: Library) -> Binary:
    """One description of all the objects. A kernel or a variable of which two sources have their own is left out."""
    counts = collections.Counter(symbol for each in objects for symbol in each.kernels.variables)
    doubled = {symbol for symbol, count in counts.items() if count > 1}
    variables = {s: each for binary in objects for s, each in binary.kernels.variables.items() if s not in doubled}
    counts = collections.Counter(kernel.symbol for each in objects for kernel in each.kernels.values())
    kernels: dict[str, Kernel] = {}
    shared: dict[object, int] = {}
    for number, kernel in ((at, kernel) for at, each in enumerate(objects) for kernel in each.kernels.values()):
        if kernel.result:  # An inline function may be in several sources, and may launch any kernel.
            key = (kernel.name, kernel.params) if kernel.symbol.endswith(entries.SHARED) else kernel.symbol
            if shared.setdefault(key, number) == number:
                kernels[kernel.symbol] = kernel._replace(variables=tuple(variables))
        elif (counts[kernel.symbol] == 1 or "<" in kernel.name) and doubled.isdisjoint(kernel.variables):
            kernels.setdefault(kernel.symbol, kernel)
    names = {name: symbol for each in reversed(objects) for name, symbol in each.names.items()}
    hidden = {name for each in objects for name in each.state if each.names.get(name, name) in doubled}
    templates = {each.name: each for binary in reversed(objects) for each in binary.kernels.templates}
    library = library._replace(state=(*library.state, *sorted(hidden)))
    return Binary(
        image=b"",
        target="library",
        arch=next(filter(None, (each.arch for each in objects)), ""),
        kernels=Kernels(kernels.values(), names, templates.values(), variables, library=library),
        names=names,
        compiler=objects[0].compiler,
        state=tuple(name for each in objects for name in each.state if name not in hidden),
    )
