"""From a request to nvcc's command line.

nvcc hands its sub-commands to a shell, and splits values at commas. So folders and defines go round it, in a
response file that only the host preprocessor reads.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Mapping

from jitcache.core import scratch
from jitcache.core.request import SOURCE_NAME, Request
from jitcache.errors import UsageError
from jitcache.toolchain import arch, defines, diagnostics, discovery, options
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import clean, encode, line_directive, wide_encoding
from jitcache.toolchain.nvcc.define_placement import hiding_header
from jitcache.toolchain.nvcc.lowered import name_probe
from jitcache.toolchain.options import ARCH_FLAGS, FOLDER_FLAGS, Option

PHASES = {
    "cubin": ["-cubin"],
    "ptx": ["-ptx"],
    "fatbin": ["-fatbin"],
    "ltoir": ["-ltoir", "-dlto"],
    "optixir": ["-optix-ir"],
}
_OUTPUT_FLAGS = {
    *("o", "c", "compile", "E", "preprocess", "M", "MM", "MD", "MMD", "cuda", "dryrun", "run", "lib", "dlink"),
    *("device-link", "keep-dir", "cubin", "ptx", "fatbin", "ltoir", "optix-ir", "optf", "version", "V", "help", "h"),
}
_DROPPED = ("-keep", "--keep", "-v", "--verbose", "-save-temps", "--save-temps")
_PREPROCESSOR_ONLY = ("-D", "-U", "-include", "-Xcompiler", "-ccbin")
_SHELL = re.compile(r"[$`]")
_PLAIN_PATH = re.compile(r"[\w/.+@=-]+", re.ASCII)
#: Linux takes 128 KiB in one argument or variable. nvcc puts a whole command in one, and gcc all of its flags.
_MAX_MACRO_BYTES = 32 << 10


class Command:
    """The flags and the input file for one request. Writes into the workshop's folder."""

    def __init__(self, request: Request, context: BuildContext) -> None:
        self._request, self._context = request, context
        self.nvcc = discovery.require_nvcc(request.nvcc, context.environ)
        self.environ = {
            k: v for k, v in context.environ.items() if k not in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
        }
        for name in options.FLAG_VARIABLES:
            if _SHELL.search(self.environ.get(name, "")):
                raise UsageError(f"{name} holds $ or a backtick, which nvcc would hand to a shell. Expand it yourself.")
        #: The options files that were read, and the copies of the source that were written for debuggers.
        self.files: list[str] = []
        self.copies: list[str] = []
        #: A relative name was made absolute, so the build holds for this working directory only.
        self.absolute_includes = False
        before = options.from_variable(context.environ, "NVCC_PREPEND_FLAGS", self.files)
        own = list(options.expand(options.parse(request.options), self.files))
        after = options.from_variable(context.environ, "NVCC_APPEND_FLAGS", self.files)
        if request.arch:
            before, own = ([option for option in part if option.flag != "-arch"] for part in (before, own))
        folders = [Option("-I", folder) for folder in request.include_dirs]
        self._options = [*before, *self._arch_options(own), *own, *folders, *after]
        self.archs = [str(option) for option in self._options if option.flag in ARCH_FLAGS]
        if "-arch=native" in self.archs:  # With no GPU, nvcc would silently take its default.
            raise UsageError('-arch=native in a variable or an options file cannot be cached. Pass arch="native".')
        #: What diagnostics call the source.
        self.name = request.filename
        #: Flags for every step, flags for the preprocessor alone, and those of the first that belong in the key.
        self.flags: list[str] = []
        self.preprocessor: list[str] = []
        self.effective: list[str] = []
        self.pycuda = discovery.pycuda_headers()
        #: What the response file gives the host preprocessor.
        self.host: list[str] = []
        self.source = os.path.join(context.folder, "source", SOURCE_NAME)
        self._write_sources()
        self._sort_options()

    def _arch_options(self, own: list[Option]) -> list[Option]:
        request = self._request
        if request.code or (len(request.arch) == 1 and not any(option.flag == "-gencode" for option in own)):
            coded = request.code or any(option.flag == "-code" for option in own)
            named = [Option("-arch", arch.virtual(name) if coded else name) for name in request.arch[:1]]
            return named + ([Option("-code", request.code)] if request.code else [])
        return [Option("-gencode", f"arch={arch.virtual(name)},code={name}") for name in request.arch]

    @property
    def reports_resources(self) -> bool:
        """Whether the user asked for ptxas's report."""
        asked = " ".join([*self.effective, self.environ.get("PTXAS_FLAGS", "")])
        return bool(re.search(r"(?:^|[ =,])(?:-v|--verbose|-res-usage|--resource-usage)(?:$|[ ,])", asked))

    def _can_include_source(self) -> bool:
        """Whether the compiler can read the file itself, so that its includes are found exactly as nvcc finds them."""
        path = self._request.path
        try:
            if not path or re.search(r'["\n\r]', path):
                return False
            data = scratch.read(path)
            return not wide_encoding(data) and clean(data) == self._request.source
        except (OSError, ValueError):
            return False

    def _is_toolkit_header(self, name: str) -> bool:
        """A guess, which `nvcc_defines` checks: a wrapper or a host flag can add folders too."""
        folders = [
            *self._context.roots.values(),
            *(value or "." for flag, value in self._options if flag in FOLDER_FLAGS),
        ]
        folders.append(os.path.join(self._context.folder, "include"))
        return not any(os.path.isfile(os.path.join(folder, name)) for folder in folders)

    def _write_sources(self) -> None:
        request, folder = self._request, self._context.folder
        self.includes_source = self._can_include_source()
        labels = {name: name for name, _ in request.headers}
        if any(option.flag in options.DEBUG_FLAGS for option in self._options):
            self.name, labels, self.copies = diagnostics.keep_for_debuggers(request, self._context)
        for name, text in request.headers:
            scratch.write(os.path.join(folder, "include", name), encode(line_directive(labels[name]) + text + "\n"))
        if request.headers:
            self.host += ["-I", os.path.join(folder, "include")]
        forced = any(option.flag == "-include" or "-include" in (option.value or "") for option in self._options)
        # A header that comes through -include must see them all.
        self.early, self.late = (list(request.defines), []) if forced else defines.split(request.defines)
        if request.path and not self.includes_source:
            self.host += ["-iquote", self._context.roots["source"]]
        self.write_main_file()

    def write_main_file(self, most_includes: int | None = None) -> None:
        """Write nvcc's input, in which at most `most_includes` of the source's includes precede the late defines."""
        request, text = self._request, ""
        self.preamble = defines.Preamble()
        if self.late:  # The source includes these headers again, and their guards make that harmless.
            self.preamble = defines.preamble(Source(request.source), self._is_toolkit_header, self.late, most_includes)
            text = line_directive(self.name) + self.preamble.text
            text += line_directive("defines") + defines.definitions(self.late)
        if self.includes_source:
            text += f'#include "{request.path}"\n'
        else:
            text += line_directive(self.name) + request.source + "\n\n"
        if request.name_expressions:
            # Relocatable code exports the probes, so two sources must not give them the same names.
            different = [
                request.source,
                *request.name_expressions,
                *request.options,
                str((request.defines, request.headers)),
            ]
            salt = f"{zlib.crc32(encode(' '.join(different))):x}"
            for index, expression in enumerate(request.name_expressions):
                text += line_directive("name_expressions", index + 1) + name_probe(index, expression, salt)
        scratch.write(self.source, encode(text))

    def hide_defines(self, hidden: Mapping[str, Iterable[str]]) -> None:
        """Have each of these headers read without the macros that are given for it."""
        folder = os.path.join(self._context.folder, "hiding")
        for name, macros in hidden.items():
            scratch.write(os.path.join(folder, name), encode(hiding_header(name, macros)))
        self.host[:0] = ["-I", folder]

    def _sort_options(self) -> None:
        request = self._request
        macros = [value or "" for flag, value in self._options if flag in ("-D", "-U")]
        # nvcc splits a value at commas, and its shell takes quotes away, so only plain ones can go round it.
        too_many = sum(len(macro) + 8 for macro in macros) > _MAX_MACRO_BYTES and not re.search(
            r"""[,"'\\]""", "".join(macros)
        )
        direct: list[str] = []
        defined = {defines.bare_name(name) for name, _ in request.defines}
        for option in self._options:
            flag, value = option
            if (
                flag in ARCH_FLAGS
                or option == ("-x", "cu")
                or flag in _DROPPED
                or "-" + flag.lstrip("-") in PHASES[request.target]
            ):
                continue
            if flag.startswith("-") and flag.lstrip("-").partition("=")[0] in _OUTPUT_FLAGS:
                raise UsageError(
                    f"the option {flag} chooses nvcc's output, which is jitcache's job. Use target= or keep=True."
                )
            if flag in FOLDER_FLAGS:
                self.host += [flag, (value or ".").rstrip("/") or "/"]
            elif flag == "-D" and value and value.partition("=")[0] in defined and "," not in value:
                continue
            elif flag in ("-D", "-U") and value and (too_many or _SHELL.search(value)):
                direct.append(flag + value)
            elif flag == "-include" and value and not _PLAIN_PATH.fullmatch(value):
                self.preprocessor += [flag, self._forwarding_header(value)]
            elif _SHELL.search(str(option)):
                raise UsageError(f"the option {option} holds $ or a backtick, which nvcc would hand to a shell")
            else:
                words = ["-rdc=true"] if flag in ("-dc", "--device-c") else [flag] if value is None else [flag, value]
                (self.preprocessor if flag in ("-D", "-U", "-include") else self.flags).extend(words)
                if flag not in _PREPROCESSOR_ONLY:
                    self.effective += words
        if _SHELL.search(" ".join(self.archs)):
            raise UsageError("an arch option holds $ or a backtick, which nvcc would hand to a shell")
        if self.pycuda:
            self.host += ["-idirafter", self.pycuda]
        direct += [f"-D{name}={value}" for name, value in self.early]
        if sum(len(flag) + 8 for flag in direct) > _MAX_MACRO_BYTES:  # gcc hands this file to its preprocessor unread.
            direct = [f"-Wp,@{self._write_arguments('defines.rsp', direct)}"]
        self.host += direct

    def _forwarding_header(self, name: str) -> str:
        """A header with a harmless name that includes one whose name a shell would mangle."""
        if os.path.isfile(name):
            self.files.append(name)
            name = os.path.abspath(name)
            self.absolute_includes = True
        path = os.path.join(self._context.folder, "forced", f"{len(self.preprocessor)}.h")
        return scratch.write(path, encode(f"#include <{name}>\n" if '"' in name else f'#include "{name}"\n'))

    def response_file(self, name: str, extra: list[str]) -> list[str]:
        """The flags that give the host preprocessor the folders, the defines and `extra`."""
        return ["-Xcompiler", "@" + self._write_arguments(name, [*extra, *self.host])]

    def _write_arguments(self, name: str, words: list[str]) -> str:
        quoted = ['"' + re.sub(r'(["\\])', r"\\\1", word) + '"' for word in words]
        return scratch.write(os.path.join(self._context.folder, name), encode("\n".join(quoted)))
