"""Turning a request into nvcc's command line and input files.

nvcc runs its tools through a shell, and splits option values at commas. Include folders and defines therefore bypass
it, in a response file that only the host preprocessor reads.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.core.request import HOST_TARGETS, SOURCE_NAME, Request
from jitcache.errors import UsageError
from jitcache.toolchain import arch, defines, discovery, options, pycuda_headers, sources, wrappers
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import clean, encode, failing_macro, line_directive, system_header, wide_encoding
from jitcache.toolchain.options import Option

#: The flags that make nvcc write each target.
PHASES = {
    "cubin": ["-cubin"],
    "ptx": ["-ptx"],
    "fatbin": ["-fatbin"],
    "ltoir": ["-ltoir", "-dlto"],
    "optixir": ["-optix-ir"],
    "object": ["-c"],
    "library": ["-shared"],
}
#: No tool knows this flag, so nvcc stops at the one that gets it.
STOP_FLAG = "--jitcache-stop-here"
INCLUDE_LEVEL = "__INCLUDE_LEVEL__"
#: The header that the main file includes before it includes a source's file.
LEVEL_GUARD = "level.h"
_OUTPUT_NAMES = {flag.lstrip("-") for flag in options.flags_with(options.CHOOSES_OUTPUT)}
#: The variables whose flags are merged with the request's here, and which nvcc must therefore not see.
_MERGED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SHELL_EXPANSION = re.compile(r"[$`]")
_PLAIN_PATH = re.compile(r"[\w/.+@=-]+", re.ASCII)
#: Linux allows 128 KiB in one argument or variable. nvcc puts a whole command in one, and gcc puts its flags in one.
_MAX_MACRO_BYTES = 32 << 10


class Flags(NamedTuple):
    """The options of one build, sorted by where they go."""

    arch: Sequence[str]
    #: For every run of nvcc, and for those that preprocess.
    common: Sequence[str]
    preprocessor: Sequence[str]
    #: For the host preprocessor, through the response file.
    host: Sequence[str]
    #: The words of `common` that belong in the result key.
    keyed: Sequence[str]
    #: The headers of `-include` whose paths were made absolute, which ties the build to its working directory.
    absolute_includes: Sequence[str]


class Command(NamedTuple):
    """All that is needed to run nvcc for one request."""

    request: Request
    context: BuildContext
    nvcc: str
    environ: Mapping[str, str]
    flags: Flags
    names: sources.FileNames
    #: The options files that were read.
    options_files: Sequence[str]
    #: The folders in which an include would find a header of the user's.
    user_folders: Sequence[str]
    #: The folder of PyCUDA's headers, or of ours in their place.
    pycuda_folder: str
    #: The defines that are passed as `-D`, and those that the main file defines. See `toolchain.defines`.
    flag_defines: defines.Defines
    source_defines: defines.Defines
    #: Whether the main file includes the user's source file. If not, it holds a copy of the text.
    includes_source: bool
    #: At most this many of the source's includes are read before `source_defines`. None means no limit.
    max_leading_includes: int | None = None
    #: The macros that each of these headers is read without.
    hidden_defines: Mapping[str, Collection[str]] = {}

    @property
    def main_file(self) -> str:
        """The path of nvcc's input, which `write_main_file` writes."""
        return main_file_in(self.context.folder)

    @property
    def reports_resources(self) -> bool:
        """Whether the user asked for ptxas's report of registers and memory."""
        words = re.split("[ =,]", " ".join([*self.flags.keyed, self.environ.get("PTXAS_FLAGS", "")]))
        return any(word in ("-v", "--verbose") or options.has_trait(word, options.RESOURCE_REPORT) for word in words)

    @property
    def phase(self) -> list[str]:
        """The flags that choose nvcc's output, and the language where that is not CUDA."""
        return [*PHASES[self.request.target], *(["-x", "c++"] if self.request.is_plain_cxx else [])]

    def pass_file(self, index: int, extension: str) -> str:
        """The path of an intermediate file. Each pass has a folder of its own."""
        return os.path.join(self.context.folder, f"pass{index}", f"kernel.{extension}")


def main_file_in(folder: str) -> str:
    return os.path.join(folder, "source", SOURCE_NAME)


def make_command(request: Request, context: BuildContext, *, copies_source: bool = False) -> Command:
    """Find nvcc, check and sort the options, and write the headers that the command needs.

    With `copies_source`, the main file holds the source's text even if it could include the source's file.
    """
    nvcc = discovery.require_nvcc(request.nvcc, context.environ)
    environ = {name: value for name, value in context.environ.items() if name not in _MERGED_VARIABLES}
    for name in options.FLAG_VARIABLES:
        if _SHELL_EXPANSION.search(environ.get(name, "")):
            raise UsageError(f"{name} holds $ or a backtick, which nvcc would hand to a shell. Expand it yourself.")
    merged, options_files = _merge_options(request, context.environ)
    names = sources.name_files(request, context, debug=any(option.has(options.DEBUG) for option in merged))
    header_folders = sources.write_headers(request, names, context.folder)
    includes_source, pycuda_folder = not copies_source and _can_include_source(request), pycuda_headers.folder()
    # A header that comes through -include is read before the main file, and must see every define.
    has_forced = any(flag == "-include" or "-include" in (value or "") for flag, value in merged)
    as_flags, in_source = (list(request.defines), []) if has_forced else defines.split(request.defines)

    flags, macros = _sort_options(merged, request, context.folder)
    host = [word for folder in header_folders for word in ("-I", folder)]
    if request.path and not includes_source:
        host += ["-iquote", context.roots["source"]]
    host += [*flags.host, *(word for folder in context.system_folders for word in ("-isystem", folder))]
    host += ["-idirafter", pycuda_folder]
    for folder in discovery.library_wheels("include") if context.is_for_library else ():
        host += ["-idirafter", folder]
    macros += [f"-D{name}={value}" for name, value in as_flags]
    if _is_too_long(macros):  # gcc passes this file on to its preprocessor without expanding it.
        macros = [f"-Wp,@{write_response_file(context.folder, 'defines.rsp', macros)}"]
    option_folders = [option.value or "." for option in merged if option.has(options.FOLDER)]
    return Command(
        request=request,
        context=context,
        nvcc=nvcc,
        environ=environ,
        flags=flags._replace(host=[*host, *macros]),
        names=names,
        options_files=options_files,
        user_folders=[*context.roots.values(), *option_folders, *header_folders],
        pycuda_folder=pycuda_folder,
        flag_defines=as_flags,
        source_defines=in_source,
        includes_source=includes_source,
    )


def _merge_options(request: Request, environ: Mapping[str, str]) -> tuple[list[Option], list[str]]:
    """The options of the request and of nvcc's variables, in nvcc's order, and the options files that were read."""
    files: list[str] = []
    prepended = options.from_variable(environ, "NVCC_PREPEND_FLAGS", files)
    given = list(options.expand(options.parse(request.options), files))
    appended = options.from_variable(environ, "NVCC_APPEND_FLAGS", files)
    if request.arch:
        prepended, given = ([option for option in each if option.flag != "-arch"] for each in (prepended, given))
    folders = [Option("-I", folder) for folder in request.include_dirs]
    merged = [*prepended, *_arch_options(request, given), *given, *folders, *appended]
    if Option("-arch", "native") in merged:  # With no GPU, nvcc would silently use its default arch.
        raise UsageError('-arch=native in a variable or an options file cannot be cached. Pass arch="native".')
    return merged, files


def _arch_options(request: Request, given: list[Option]) -> list[Option]:
    """The options that select the request's archs, in a form that can be combined with the `given` ones."""
    # For host code, a plain -arch would add a pass that makes PTX.
    is_plain = request.target not in HOST_TARGETS and not any(option.flag == "-gencode" for option in given)
    if request.code or (len(request.arch) == 1 and is_plain):
        has_code = request.code or any(option.flag == "-code" for option in given)
        named = [Option("-arch", arch.virtual(name) if has_code else name) for name in request.arch[:1]]
        return named + ([Option("-code", request.code)] if request.code else [])
    return [Option("-gencode", f"arch={arch.virtual(name)},code={name}") for name in request.arch]


def _is_too_long(macros: Iterable[str]) -> bool:
    return sum(len(macro) + 8 for macro in macros) > _MAX_MACRO_BYTES


def _is_redundant(option: Option, target: str) -> bool:
    """Whether the option says only what jitcache tells nvcc anyway."""
    is_phase = "-" + option.flag.lstrip("-") in PHASES[target]
    return (
        is_phase
        or bool(re.fullmatch(r"-t\d+", option.flag))
        or option == ("-x", "cu")
        or option.has(options.NVCC_DROPS)
    )


def _sort_options(merged: list[Option], request: Request, folder: str) -> tuple[Flags, list[str]]:
    """Sort the options by where they go. Also returns the `-D` and `-U` flags that must bypass nvcc."""
    macros = [value or "" for flag, value in merged if flag in ("-D", "-U")]
    # nvcc splits a value at commas and its shell removes quotes, so only macros with neither can bypass it unchanged.
    all_bypass = _is_too_long(macros) and not re.search(r"""[,"'\\]""", "".join(macros))
    overridden = defines.macro_names(request.defines)
    common: list[str] = []
    preprocessor: list[str] = []
    host: list[str] = []
    keyed: list[str] = []
    absolute_includes: list[str] = []
    bypassing: list[str] = []
    for option in merged:
        flag, value = option
        if option.has(options.ARCH) or _is_redundant(option, request.target):
            continue
        if flag.startswith("-") and flag.lstrip("-").partition("=")[0] in _OUTPUT_NAMES:
            raise UsageError(
                f"the option {flag} chooses nvcc's output, which is jitcache's job. Use target= or keep=True."
            )
        if option.has(options.FOLDER):
            host += [flag, (value or ".").rstrip("/") or "/"]
        elif flag == "-D" and value and value.partition("=")[0] in overridden and "," not in value:
            continue
        elif flag in ("-D", "-U") and value and (all_bypass or _SHELL_EXPANSION.search(value)):
            bypassing.append(flag + value)
        elif flag == "-include" and value and not _PLAIN_PATH.fullmatch(value):
            if os.path.isfile(value):
                absolute_includes.append(value)
                value = os.path.abspath(value)
            preprocessor += [flag, _write_forwarding_header(f"{folder}/forced/{len(preprocessor)}.h", value)]
        elif _SHELL_EXPANSION.search(str(option)):
            raise UsageError(f"the option {option} holds $ or a backtick, which nvcc would hand to a shell")
        else:
            # `-dc` would also choose an object file as the output.
            words = [flag, value] if value is not None else ["-rdc=true" if option.has(options.RELOCATABLE) else flag]
            (preprocessor if option.has(options.PREPROCESSOR_ONLY) else common).extend(words)
            if not option.has(options.NOT_IN_KEY):
                keyed += words
    archs = [str(option) for option in merged if option.has(options.ARCH)]
    if _SHELL_EXPANSION.search(" ".join(archs)):
        raise UsageError("an arch option holds $ or a backtick, which nvcc would hand to a shell")
    return Flags(
        arch=archs,
        common=common,
        preprocessor=preprocessor,
        host=host,
        keyed=keyed,
        absolute_includes=absolute_includes,
    ), bypassing


def _write_forwarding_header(path: str, name: str) -> str:
    """Write a header at the harmless `path` that includes `name`, which a shell would mangle."""
    return scratch.write(path, encode(f"#include <{name}>\n" if '"' in name else f'#include "{name}"\n'))


def write_response_file(folder: str, name: str, words: Iterable[str]) -> str:
    """Write arguments in the form that the host compiler reads from `@file`, and return the file's path."""
    quoted = ['"' + re.sub(r'(["\\])', r"\\\1", word) + '"' for word in words]
    return scratch.write(os.path.join(folder, name), encode("\n".join(quoted)))


def _can_include_source(request: Request) -> bool:
    """Whether the compiler can read the source's own file, so that its includes are found as bare nvcc finds them."""
    if not request.path or re.search(r'["\n\r]', request.path):
        return False
    try:
        data = scratch.read(request.path)
        return not wide_encoding(data) and clean(data) == request.source
    except (OSError, UsageError):
        return False


def _leading_includes(command: Command) -> defines.LeadingIncludes:
    """The includes that the main file repeats before `source_defines`. Their guards make the repeat harmless."""

    def is_toolkit_header(name: str) -> bool:
        # This is a guess, since a wrapper script or a host flag can add folders. `define_placement` checks it.
        is_in_folder = any(os.path.isfile(os.path.join(folder, name)) for folder in command.user_folders)
        return not (is_in_folder or os.path.isabs(name))

    source = Source(command.request.source if command.source_defines else "")
    return defines.leading_includes(source, is_toolkit_header, command.source_defines, command.max_leading_includes)


def write_main_file(command: Command, replacement: str | None = None) -> int:
    """Write nvcc's input, and return the number of its leading includes. `replacement` replaces the source."""
    request, text = command.request, ""
    leading = _leading_includes(command) if replacement is None else defines.LeadingIncludes()
    if command.source_defines:
        text = line_directive(command.names.source) + leading.text
        text += line_directive("defines") + defines.definitions(command.source_defines)
    if not command.includes_source:
        text += line_directive(command.names.source) + (request.source if replacement is None else replacement) + "\n\n"
    else:
        path = request.path
        if replacement is not None:
            path = scratch.write(os.path.join(command.context.folder, "replacement.cu"), encode(replacement))
        # Including the source makes this macro one too high, so `preprocess` must learn of any use of it.
        guard = scratch.write(
            os.path.join(command.context.folder, LEVEL_GUARD), system_header(failing_macro(INCLUDE_LEVEL))
        )
        text += f'#include "{guard}"\n#include "{path}"\n'
    scratch.write(command.main_file, encode(text + _name_probes(request, command.context)))
    return leading.number


def _name_probes(request: Request, context: BuildContext) -> str:
    """The code that instantiates the name expressions."""
    if not request.name_expressions:
        return ""
    from jitcache.toolchain.cxx.instances import with_long_long
    from jitcache.toolchain.signatures.name_probes import name_probe

    # Relocatable code exports the probes, so two sources must not give them the same names.
    inputs = [request.source, *request.name_expressions, *request.options, str((request.defines, request.headers))]
    salt = f"{zlib.crc32(encode(' '.join(inputs))):x}"
    expressions = map(with_long_long, request.name_expressions) if context.uses_long_long else request.name_expressions
    return "".join(
        line_directive("name_expressions", index + 1) + name_probe(index, expression, salt)
        for index, expression in enumerate(expressions)
    )


def with_hidden_defines(command: Command, hidden: Mapping[str, Collection[str]]) -> Command:
    """A command under which each header in `hidden` is read without the macros that are listed for it."""
    folder = os.path.join(command.context.folder, "hiding")
    for name, macros in hidden.items():
        hide = "".join(f'#pragma push_macro("{macro}")\n#undef {macro}\n' for macro in sorted(macros))
        restore = "".join(f'#pragma pop_macro("{macro}")\n' for macro in sorted(macros))
        scratch.write(os.path.join(folder, name), encode(f"{hide}#include_next <{name}>\n{restore}"))
    host = ["-I", folder, *command.flags.host] if hidden else command.flags.host
    return command._replace(flags=command.flags._replace(host=host), hidden_defines=hidden)


def preprocessor_arguments(
    command: Command, host_flags: Sequence[str] = (), index: int = 0, arch_flags: Sequence[str] | None = None
) -> list[str]:
    """The arguments that preprocess one pass. Pass the run's result to `runner.preprocessing_result`.

    They are those of the real compile, because `nvcc -E` defines other macros. nvcc has no flag that stops it after
    its first step, so the second step gets a flag that it refuses. The host compiler's `-v` and `-dI` make it report
    its search for headers.
    """
    flags, folder = command.flags, os.path.dirname(command.pass_file(index, "ii"))
    os.makedirs(folder, exist_ok=True)
    host = write_response_file(command.context.folder, f"host{index}.rsp", ["-v", "-dI", *host_flags, *flags.host])
    arguments = [*command.phase, *(arch_flags or flags.arch), *flags.common]
    arguments += ["-Xcompiler", f"@{host}", *flags.preprocessor]
    if command.request.is_plain_cxx:  # Its one step is told to stop early.
        return [*arguments, "-Xcompiler", "-E", command.main_file, "-o", command.pass_file(index, "ii")]
    second_step = "-Xcudafe" if command.request.target == "object" else "-Xcicc"
    arguments += [second_step, stop_word(command), "-v", "--keep", "--keep-dir", folder]
    return [*arguments, command.main_file, "-o", os.path.join(folder, "unused")]


def stop_word(command: Command) -> str:
    """`STOP_FLAG`, with a redirection that makes nvcc's shell fail without loading the tool, which saves 5 ms."""
    script = wrappers.script_text(command.nvcc) if os.access(command.nvcc, os.R_OK) else None
    return (
        STOP_FLAG if script and wrappers.has_logic(script) else STOP_FLAG + "</dev/null/none"
    )  # A script might eval it.
