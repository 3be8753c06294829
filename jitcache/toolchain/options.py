"""The compiler flags that jitcache must understand. All others pass through unread."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from jitcache.core.request import Request
from jitcache.errors import UsageError

#: Variables that add flags to nvcc or its tools.
FLAG_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "OCG_FLAGS", "CUDAFE_FLAGS", "NVVM_FLAGS"),
    *("INCLUDES", "SYSTEM_INCLUDES", "SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS"),
)
#: Variables that add folders to the search for headers.
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
#: Variables that say where a compiler or its parts are.
TOOL_VARIABLES = {
    "nvcc": (
        "NVCC_CCBIN",
        "GCC_EXEC_PREFIX",
        "COMPILER_PATH",
        "CICC_PATH",
        "NVVMIR_LIBRARY_DIR",
        "CONDA_BUILD_SYSROOT",
    ),
    "nvrtc": ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"),
}

# Short name: long names. Each takes a value, after `=` or as the next argument.
_VALUED = {
    "-I": ("--include-path",),
    "-D": ("--define-macro",),
    "-U": ("--undefine-macro",),
    "-isystem": ("--system-include",),
    "-include": ("--pre-include",),
    "-arch": ("--gpu-architecture",),
    "-code": ("--gpu-code",),
    "-gencode": ("--generate-code",),
    "-ccbin": ("--compiler-bindir",),
    "-optf": ("--options-file",),
    "-Xcompiler": ("--compiler-options",),
    "-Xptxas": ("--ptxas-options",),
    "-Xcicc": ("--cicc-options",),
    "-Xcudafe": ("--cudafe-options",),
    "-Xfatbin": ("--fatbin-options",),
    "-Xlinker": ("--linker-options",),
    "-Xnvlink": ("--nvlink-options",),
    "-rdc": ("--relocatable-device-code",),
    "-x": ("--x",),
    "-std": ("--std",),
    "-o": ("--output-file",),
}
_SHORT = {name: short for short, longs in _VALUED.items() for name in (short, *longs)}
LIST_FLAGS = ("-I", "-isystem", "-include", "-optf")
FOLDER_FLAGS = ("-I", "-isystem")
ARCH_FLAGS = ("-arch", "-code", "-gencode")
DEBUG_FLAGS = ("-G", "--device-debug", "-lineinfo", "--generate-line-info")
_MAX_NESTING = 15


class Option(NamedTuple):
    """A known flag by its short name, with its value; or any other argument, with None."""

    flag: str
    value: str | None = None

    def __str__(self) -> str:
        if self.value is None:
            return self.flag
        return self.flag + self.value if self.flag in ("-I", "-D", "-U") else f"{self.flag}={self.value}"

    def words(self) -> list[str]:
        """Arguments that `parse` reads back as this option."""
        if self.value is None:
            return [self.flag]
        return [self.flag, f'"{self.value}"' if self.flag in LIST_FLAGS and "," in self.value else self.value]


def parse(arguments: Iterable[str]) -> Iterator[Option]:
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name in _SHORT:
            flag = _SHORT[name]
            if not equals and (value := next(rest, "\0")) == "\0":
                raise UsageError(f"the option {name} needs a value after it")
        elif argument.startswith(("-I", "-D", "-U")):
            flag, value = argument[:2], argument[2:]
        else:
            yield Option(argument)
            continue
        if flag not in LIST_FLAGS:
            yield Option(flag, value)
        elif len(value) > 1 and value[0] == value[-1] == '"':
            yield Option(flag, value[1:-1])
        elif "," in value and not os.path.exists(value):
            yield from (Option(flag, part.replace("\\,", ",")) for part in re.split(r"(?<!\\),", value) if part)
        else:
            yield Option(flag, value)


def _split(text: str, origin: str) -> list[str]:
    """Arguments as nvcc reads them from a file or a variable, where only double quotes group."""
    import shlex

    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.quotes = True, "", '"'
    try:
        return list(lexer)
    except ValueError as problem:
        raise UsageError(f"the flags in {origin} cannot be read: {problem}") from None


def expand(options: Iterable[Option], files: list[str], depth: int = 0) -> Iterator[Option]:
    """Replace each options file by what it holds, and add its path to `files`."""
    for option in options:
        if option.flag != "-optf" or option.value is None:
            yield option
            continue
        if depth > _MAX_NESTING:
            raise UsageError(f"the options file {option.value} includes itself")
        try:
            with open(option.value, encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read()
        except OSError as problem:
            raise UsageError(f"the options file {option.value} cannot be read: {problem.strerror}") from None
        files.append(option.value)
        yield from expand(parse(_split(text, option.value)), files, depth + 1)


def from_variable(environ: Mapping[str, str], name: str, files: list[str]) -> list[Option]:
    return list(expand(parse(_split(environ[name], name)), files)) if environ.get(name) else []


def files_named(words: Iterable[str]) -> list[str]:
    """Files that reach a tool through its flags, such as ptxas's own options file."""
    paths = (part.removeprefix("@") for word in words for part in word.rpartition("=")[2].split(","))
    return [path for path in dict.fromkeys(paths) if not path.startswith("-") and os.path.isfile(path)]


def with_folders(arguments: Iterable[str], change: Callable[[str], str]) -> tuple[str, ...]:
    """The arguments, with `change` applied to each include folder."""
    changed = (
        Option(flag, change(value) if flag in FOLDER_FLAGS and value else value) for flag, value in parse(arguments)
    )
    return tuple(word for option in changed for word in option.words())


def with_absolute_paths(arguments: Iterable[str]) -> tuple[str, ...]:
    """The arguments, with what they name relative to the working directory made absolute."""

    def absolute(option: Option) -> Option:
        relative = option.flag in FOLDER_FLAGS or (option.flag in LIST_FLAGS and os.path.isfile(option.value or ""))
        return Option(option.flag, os.path.join(os.getcwd(), option.value or "")) if relative else option

    return tuple(word for option in parse(arguments) for word in absolute(option).words())


def user_folders(request: Request) -> list[str]:
    """The include folders that the request names, in the order of their roots `I0`, `I1`..."""
    from_options = [value for flag, value in parse(request.options) if flag in FOLDER_FLAGS and value]
    return [*from_options, *request.include_dirs]


def roots(request: Request, environ: Mapping[str, str]) -> dict[str, str]:
    found = {f"I{index}": folder.rstrip("/") or "/" for index, folder in enumerate(user_folders(request))}
    if request.path:
        found["source"] = os.path.dirname(request.path)
    for name in SEARCH_VARIABLES:
        if request.backend == "nvcc" and environ.get(name):
            folders = environ[name].split(os.pathsep)
            found.update(
                {
                    f"{name}{index}": os.path.normpath(f) if f in ("", "/") else f.rstrip("/")
                    for index, f in enumerate(folders)
                }
            )
    return found


def is_early(name: str) -> bool:
    """Whether a define is named like one that may configure a header, such as `NDEBUG`, and not like `T` or `real`."""
    name = name.partition("(")[0]
    return name.startswith("_") or (len(name) > 2 and name.isupper())


def portable(request: Request) -> tuple[list[str], list[str], list[str]]:
    """The request's flags, defines and kinds of include folder, in a form that is the same in another checkout.

    `-I` and plain `-D` options come out as `include_dirs` and `defines` do, so either spelling finds the other.
    """
    parsed = list(parse(request.options))
    folders = [flag for flag, _ in parsed if flag in FOLDER_FLAGS] + ["-I"] * len(request.include_dirs)
    if any(flag == "-optf" for flag, _ in parsed):  # It may name folders too, so where ours stand matters.
        folders += [f"@{index}" for index, (flag, _) in enumerate(parsed) if flag == "-optf"]
    parsed = [option for option in parsed if option.flag not in FOLDER_FLAGS]
    macros = [value or "" for flag, value in parsed if flag == "-D"]
    defines = [f"{name}={value}" for name, value in request.defines]
    names = [macro.partition("=")[0] for macro in (*macros, *defines)]
    order_matters = len(set(names)) < len(names) or any(flag in ("-U", "-optf", "-Xcompiler") for flag, _ in parsed)
    if (
        macros
        and not order_matters
        and all(re.fullmatch(r"\w+(=[\w.+-]*)?", macro) for macro in macros)
        and all(map(is_early, names[: len(macros)]))
    ):
        defines += [macro if "=" in macro else f"{macro}=1" for macro in macros]
        parsed = [option for option in parsed if option.flag != "-D"]
    return list(map(str, parsed)), sorted(defines), folders
