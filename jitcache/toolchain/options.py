"""The one table of compiler options, and the parser that reads it. Options that are not in it pass through unread.

Every cache hit imports this module, so it imports nothing heavy and compiles no pattern when it loads.
"""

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

# The traits of an option, which are combined with `|`. They are plain integers, since an enum is slower to build.
#: It takes a value, after `=` or as the next argument. `parse` reports such an option by its first name.
TAKES_VALUE = 1 << 0
#: The value may also follow the first name directly, as in `-DN=4`.
ATTACHED_VALUE = 1 << 1
#: The value is a list of paths, separated by commas.
PATH_LIST = 1 << 2
#: The value is an include folder.
FOLDER = 1 << 3
#: It selects an arch.
ARCH = 1 << 4
#: It puts file names and line numbers into the binary.
DEBUG = 1 << 5
#: It asks for relocatable device code, or with the value `false` for none.
RELOCATABLE = 1 << 6
#: It asks for link-time optimisation.
LTO = 1 << 7
#: It asks for ptxas's report of registers and memory. NVRTC gets `-Xptxas=-v` in its place.
RESOURCE_REPORT = 1 << 8
#: nvcc gets it only when it preprocesses.
PREPROCESSOR_ONLY = 1 << 9
#: nvcc's result key leaves it out, since its whole effect shows in the preprocessed text or in the dry run.
NOT_IN_KEY = 1 << 10
#: nvcc never gets it, since jitcache decides what is kept, what is printed and what runs side by side.
NVCC_DROPS = 1 << 11
#: It chooses nvcc's output, so it is refused unless it agrees with the target. The number of dashes does not matter.
CHOOSES_OUTPUT = 1 << 12
#: It cannot change device code, so NVRTC does not get it.
NVRTC_IGNORES = 1 << 13
#: Its value may be the next argument, which `parse` leaves apart and the NVRTC backend joins to it.
NVRTC_JOINS_VALUE = 1 << 14
#: It turns on NVRTC's precompiled headers, and is refused because jitcache manages them.
PRECOMPILES = 1 << 15


class OptionSpec:
    """A row of the table. This is a plain class because defining a named tuple would slow every cache hit."""

    def __init__(self, names: str, traits: int, ignored_suffix: str = "") -> None:
        #: The option's spellings. Without TAKES_VALUE, a row may list several options.
        self.names = names.split()
        self.traits = traits
        #: With NVRTC_IGNORES: a regular expression for what must follow the name for the option to be ignored.
        self.ignored_suffix = ignored_suffix


TABLE = (
    # Preprocessing.
    OptionSpec("-I --include-path", TAKES_VALUE | ATTACHED_VALUE | PATH_LIST | FOLDER),
    OptionSpec("-isystem --system-include", TAKES_VALUE | PATH_LIST | FOLDER),
    OptionSpec("-include --pre-include", TAKES_VALUE | PATH_LIST | PREPROCESSOR_ONLY | NOT_IN_KEY),
    OptionSpec("-D --define-macro", TAKES_VALUE | ATTACHED_VALUE | PREPROCESSOR_ONLY | NOT_IN_KEY),
    OptionSpec("-U --undefine-macro", TAKES_VALUE | ATTACHED_VALUE | PREPROCESSOR_ONLY | NOT_IN_KEY),
    OptionSpec("-pch --pch", PRECOMPILES),
    # The language. With `-default-device`, NVRTC always allows what the `--expt` options allow.
    OptionSpec("-x --x", TAKES_VALUE | NVRTC_IGNORES, "=cu"),
    OptionSpec("-std --std", TAKES_VALUE),
    OptionSpec("-expt-relaxed-constexpr --expt-relaxed-constexpr", NVRTC_IGNORES),
    OptionSpec("-relaxed-constexpr --relaxed-constexpr", NVRTC_IGNORES),
    OptionSpec("-expt-extended-lambda --expt-extended-lambda -extended-lambda --extended-lambda", NVRTC_IGNORES),
    # Device code.
    OptionSpec("-arch --gpu-architecture", TAKES_VALUE | ARCH),
    OptionSpec("-code --gpu-code", TAKES_VALUE | ARCH),
    OptionSpec("-gencode --generate-code", TAKES_VALUE | ARCH),
    OptionSpec("-G --device-debug -lineinfo --generate-line-info", DEBUG),
    OptionSpec("-rdc --relocatable-device-code", TAKES_VALUE | RELOCATABLE),
    OptionSpec("-dc --device-c", RELOCATABLE),
    OptionSpec("-dlto --dlto -lto --lto -dlink-time-opt --dlink-time-opt", LTO),
    OptionSpec("-res-usage --resource-usage", RESOURCE_REPORT),
    # Options that nvcc forwards to its tools.
    OptionSpec("-Xcompiler --compiler-options", TAKES_VALUE | NOT_IN_KEY),
    OptionSpec("-Xptxas --ptxas-options", TAKES_VALUE),
    OptionSpec("-Xcicc --cicc-options", TAKES_VALUE),
    OptionSpec("-Xcudafe --cudafe-options", TAKES_VALUE),
    OptionSpec("-Xnvlink --nvlink-options", TAKES_VALUE),
    OptionSpec("-Xfatbin --fatbin-options", TAKES_VALUE | NVRTC_IGNORES, "=.*"),
    OptionSpec("-Xlinker --linker-options", TAKES_VALUE | NVRTC_IGNORES, "=.*"),
    # Host code and host linking.
    OptionSpec("-ccbin --compiler-bindir", TAKES_VALUE | NOT_IN_KEY | NVRTC_IGNORES, "=.*"),
    OptionSpec("-O", NVRTC_IGNORES | NVRTC_JOINS_VALUE, "(?:=?[0-3])?"),
    OptionSpec("--optimize", NVRTC_IGNORES | NVRTC_JOINS_VALUE, "=[0-3]"),
    OptionSpec("-g --debug -pg --profile -shared --shared -fPIC -pthread -m64", NVRTC_IGNORES),
    OptionSpec("--machine", NVRTC_IGNORES, "=64"),
    OptionSpec("-L", NVRTC_IGNORES | NVRTC_JOINS_VALUE, ".+"),
    OptionSpec("-l", NVRTC_IGNORES | NVRTC_JOINS_VALUE, "(?!to$|toir$|ineinfo$).+"),  # Not -lto, -ltoir or -lineinfo.
    OptionSpec("-cudart --cudart", NVRTC_IGNORES | NVRTC_JOINS_VALUE, r"=\w+"),
    OptionSpec("-Wall -Wextra -Wreorder --Wreorder", NVRTC_IGNORES),
    OptionSpec("-Wno-deprecated-declarations --Wno-deprecated-declarations", NVRTC_IGNORES),
    # How nvcc itself runs.
    OptionSpec("-optf --options-file", TAKES_VALUE | PATH_LIST | CHOOSES_OUTPUT),
    OptionSpec("-t --threads", TAKES_VALUE | NVCC_DROPS | NVRTC_IGNORES, r"=?\d+"),
    OptionSpec("-Wno-deprecated-gpu-targets --Wno-deprecated-gpu-targets", NVRTC_IGNORES),
    OptionSpec("-allow-unsupported-compiler --allow-unsupported-compiler", NVRTC_IGNORES),
    OptionSpec("-use-local-env --use-local-env -forward-unknown-opts --forward-unknown-opts", NVRTC_IGNORES),
    OptionSpec("-forward-unknown-to-host-compiler --forward-unknown-to-host-compiler", NVRTC_IGNORES),
    OptionSpec("-forward-unknown-to-host-linker --forward-unknown-to-host-linker", NVRTC_IGNORES),
    OptionSpec("-v --verbose", NVCC_DROPS | NVRTC_IGNORES),
    OptionSpec("-keep --keep -save-temps --save-temps", NVCC_DROPS),
    # What nvcc writes.
    OptionSpec("-o --output-file", TAKES_VALUE | CHOOSES_OUTPUT),
    OptionSpec("-cubin -ptx -fatbin -ltoir -optix-ir -cuda -c --compile -lib -dlink --device-link", CHOOSES_OUTPUT),
    OptionSpec("-E --preprocess -M -MM -MD -MMD -dryrun -run -keep-dir -V --version -h --help", CHOOSES_OUTPUT),
)
_SPECS = {name: spec for spec in TABLE for name in spec.names}


def has_trait(flag: str, trait: int) -> bool:
    """Whether the option that is spelled `flag`, without its value, has `trait`."""
    return flag in _SPECS and bool(_SPECS[flag].traits & trait)


def without_traits(flags: Iterable[str], traits: int) -> list[str]:
    """The flags but those that have one of `traits`. None of those may take a value."""
    return [flag for flag in flags if not has_trait(flag, traits)]


def flags_with(trait: int) -> tuple[str, ...]:
    """The names under which `parse` reports the options that have `trait`."""
    specs = (spec for spec in TABLE if spec.traits & trait)
    return tuple(name for spec in specs for name in spec.names[: 1 if spec.traits & TAKES_VALUE else None])


ARCH_FLAGS = flags_with(ARCH)
_ATTACHED_FLAGS = flags_with(ATTACHED_VALUE)
_MAX_NESTING = 15


class Option(NamedTuple):
    """An option that takes a value, under its first name, or any other argument with the value None."""

    flag: str
    value: str | None = None

    def __str__(self) -> str:
        if self.value is None:
            return self.flag
        return self.flag + self.value if self.has(ATTACHED_VALUE) else f"{self.flag}={self.value}"

    def has(self, trait: int) -> bool:
        """Whether the table gives this option `trait`."""
        return has_trait(self.flag, trait)

    def words(self) -> list[str]:
        """The arguments that `parse` reads back as this option."""
        if self.value is None:
            return [self.flag]
        return [self.flag, f'"{self.value}"' if "," in self.value and self.has(PATH_LIST) else self.value]


def parse(arguments: Iterable[str]) -> Iterator[Option]:
    """Split arguments into options, with one for each path in a list. Raises `UsageError` if a value is missing."""
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if has_trait(name, TAKES_VALUE):
            flag = _SPECS[name].names[0]
            if not equals and (value := next(rest, "\0")) == "\0":
                raise UsageError(f"the option {name} needs a value after it")
        elif argument.startswith(_ATTACHED_FLAGS):
            flag, value = argument[:2], argument[2:]
        else:
            yield Option(argument)
            continue
        if not has_trait(flag, PATH_LIST):
            yield Option(flag, value)
        elif len(value) > 1 and value[0] == value[-1] == '"':
            yield Option(flag, value[1:-1])
        elif "," in value and not os.path.exists(value):
            yield from (Option(flag, part.replace("\\,", ",")) for part in re.split(r"(?<!\\),", value) if part)
        else:
            yield Option(flag, value)


def mentions(arguments: Iterable[str], trait: int) -> bool:
    """Whether any option in `arguments` has `trait`, whatever its value."""
    return any(option.has(trait) for option in parse(arguments))


def is_relocatable(arguments: Iterable[str]) -> bool:
    """Whether any option in `arguments` turns relocatable device code on. Options files are not read."""
    return any(option.has(RELOCATABLE) and option.value in (None, "true") for option in parse(arguments))


def host_compiler_choice(arguments: Iterable[str]) -> list[str]:
    """Those of the arguments that choose the host compiler."""
    return [word for option in parse(arguments) if option.flag == "-ccbin" for word in option.words()]


def split_linking(arguments: Iterable[str]) -> tuple[list[str], list[str], list[str], list[str]]:
    """The arguments that are not only for the host's linker, and its libraries, its folders and its other arguments."""
    rest: list[str] = []
    named: dict[str, list[str]] = {"-l": [], "-L": []}
    others: list[str] = []
    parsed = parse(arguments)
    for option in parsed:
        found = re.fullmatch(r"(-L|-l(?!to$|toir$|ineinfo$|ib$)|--library-path|--library)=?(.*)", option.flag)
        if found:
            value = found[2] or str(next(parsed, ""))
            named["-l" if found[1] in ("-l", "--library") else "-L"] += filter(None, value.split(","))
        elif option.flag == "-Xlinker":
            others += option.words()
        elif option.flag not in ("-shared", "--shared"):
            rest += option.words()
    return rest, named["-l"], named["-L"], others


def _split(text: str, origin: str) -> list[str]:
    """Split the text of an options file or a variable into arguments. For nvcc, only double quotes group words."""
    import shlex

    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.quotes = True, "", '"'
    try:
        return list(lexer)
    except ValueError as problem:
        raise UsageError(f"the flags in {origin} cannot be read: {problem}") from None


def expand(options: Iterable[Option], files: list[str], depth: int = 0) -> Iterator[Option]:
    """Replace each options file by the options in it, and append its path to `files`."""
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
    """The options in the environment variable `name`. Options files are expanded as by `expand`."""
    return list(expand(parse(_split(environ[name], name)), files)) if environ.get(name) else []


def files_named(words: Iterable[str]) -> list[str]:
    """The existing files that these arguments name, such as an options file for ptxas."""
    paths = (part.removeprefix("@") for word in words for part in word.rpartition("=")[2].split(","))
    return [path for path in dict.fromkeys(paths) if not path.startswith("-") and os.path.isfile(path)]


def with_folders(arguments: Iterable[str], change: Callable[[str], str]) -> tuple[str, ...]:
    """The arguments, with `change` applied to each include folder."""
    changed = (
        Option(flag, change(value) if value and has_trait(flag, FOLDER) else value) for flag, value in parse(arguments)
    )
    return tuple(word for option in changed for word in option.words())


def with_absolute_paths(arguments: Iterable[str]) -> tuple[str, ...]:
    """The arguments, with each folder and file that is relative to the working directory made absolute."""

    def absolute(option: Option) -> Option:
        relative = option.has(FOLDER) or (option.has(PATH_LIST) and os.path.isfile(option.value or ""))
        return Option(option.flag, os.path.join(os.getcwd(), option.value or "")) if relative else option

    return tuple(word for option in parse(arguments) for word in absolute(option).words())


def user_folders(request: Request) -> list[str]:
    """The include folders that the request names, in the order of their roots `I0`, `I1` and so on."""
    from_options = [value for flag, value in parse(request.options) if value and has_trait(flag, FOLDER)]
    return [*from_options, *request.include_dirs]


def roots(request: Request, environ: Mapping[str, str]) -> dict[str, str]:
    """The folders that a manifest's paths are relative to, by name. See `core.dependencies.Roots`."""
    found = {f"I{index}": folder.rstrip("/") or "/" for index, folder in enumerate(user_folders(request))}
    if request.path:
        found["source"] = os.path.dirname(request.path)
    for name in SEARCH_VARIABLES:
        if request.backend == "nvcc" and environ.get(name):
            for index, folder in enumerate(environ[name].split(os.pathsep)):
                found[f"{name}{index}"] = os.path.normpath(folder) if folder in ("", "/") else folder.rstrip("/")
    return found


def defined_name(definition: str) -> str:
    """The name of the macro in a definition such as `N`, `N=4` or `SQUARE(x)=x*x`."""
    return definition.partition("=")[0].partition("(")[0]


def is_early(name: str) -> bool:
    """Whether a define is named like a macro that may configure a header: like `NDEBUG`, and not like `T` or `real`."""
    name = defined_name(name)
    return name.startswith("_") or (len(name) > 2 and name.isupper())


def without_paths(request: Request) -> tuple[list[str], list[str], list[str]]:
    """The request's flags, its defines and the kind of each include folder, without the folders' paths.

    The result is the same in another checkout of a project. `-I` and simple `-D` options come out just as
    `include_dirs` and `defines` do, so a request in either spelling finds the manifest of the other.
    """
    parsed = list(parse(request.options))
    folders = [option.flag for option in parsed if option.has(FOLDER)] + ["-I"] * len(request.include_dirs)
    if any(flag == "-optf" for flag, _ in parsed):  # An options file may name folders too, so its position matters.
        folders += [f"@{index}" for index, (flag, _) in enumerate(parsed) if flag == "-optf"]
    parsed = [option for option in parsed if not option.has(FOLDER)]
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
