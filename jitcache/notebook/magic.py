"""The `%%cuda` cell magic."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re
import shlex
import sys
import warnings
import weakref
from typing import Any, NoReturn

from jitcache.building import arguments, gpu
from jitcache.building.options import Job
from jitcache.core import config
from jitcache.core.request import SOURCE_NAME
from jitcache.errors import CompileError, CompilerWarning, Error, UsageError
from jitcache.modules.function import Function
from jitcache.modules.host import HostModule
from jitcache.modules.module import Module
from jitcache.modules.source import SourceModule
from jitcache.notebook import names, tracebacks
from jitcache.runtime.cuda.loading import is_for_another_gpu

_FILE = re.escape(SOURCE_NAME)
# With line information, the compiler is given a lasting copy of the source, in a folder named by its digest.
_COPY = re.compile(rf'(?<![^\s"])/[^\n"]*?/[0-9a-f]{{32}}/{_FILE}')
_LOCATION = re.compile(rf"^(In file included from | +from )?{_FILE}(?:\((\d+)\)|:(\d+)(?::\d+)?)", re.MULTILINE)
_NAME_EXPRESSION = re.compile(r"""name_expressions=\[(['"])(.*?)\1\]""")
# Advice that names an argument of `build`, in the magic's own terms.
_ADVICE = {
    SOURCE_NAME: "this cell",
    'Pass arch="sm_90"': "Write %%cuda --arch sm_90",
    "include_dirs=['.']": "-I .",
    "its folder in include_dirs=, or its text in headers=": "its folder with -I",
    'backend="nvrtc"': "--backend nvrtc",
    "build the source with jitcache.HostModule": "write %%cuda --host",
    "libraries=": "this cell's -l options",
}


class CellModule(SourceModule):
    """A cell's module. Where it cannot run, it is still built, and its kernels raise when they are called."""

    _is_lazy = False  # A cell defines a name for each of its kernels.

    def _load_after_build(self, job: Job) -> None:
        try:
            gpu.device_arch()
        except Error:
            return
        try:
            super()._load_after_build(job)
        except Error as refusal:
            if not is_for_another_gpu(refusal):
                raise

    def get_function(self, name: str, check: bool = True) -> Function:
        try:
            return super().get_function(name, check)
        except Error as error:
            _reword(error)
            raise


class HostCellModule(CellModule, HostModule):
    """The module of a cell that is built with its host code."""


def _usage_error(problem: str) -> NoReturn:
    raise UsageError(f"%%cuda: {problem}. %%cuda? lists the options.")


def _parse(line: str) -> tuple[str | None, dict[str, Any]]:
    """The module's name, and the arguments of its build. argparse would misread the compiler's flags."""
    try:
        words = iter(shlex.split(line))
    except ValueError as problem:
        _usage_error(f"its line cannot be split into words ({problem})")
    build: dict[str, Any] = {"include_dirs": [], "defines": {}, "name_expressions": []}
    flags = []
    for word in words:
        match = re.fullmatch(r"(--(?:arch|backend|name|name-expression)(?==|$)|-[ID])=?(.*)", word)
        if word == "--host":
            build["host"] = True
            continue
        if match is None:
            passes_next_on = word.startswith("-X") and "=" not in word  # As in `-Xcompiler -DNAME`.
            flags += [word, *itertools.islice(words, passes_next_on)]
            continue
        option, value = match[1], match[2] or next(words, "")
        if not value or value.startswith("-"):
            _usage_error(f"{option} needs a value after it")
        if option == "-I":
            build["include_dirs"].append(value)
        elif option == "--name-expression":
            build["name_expressions"].append(value)
        elif option == "-D":  # As a flag, nvcc would split the value at its commas.
            macro, equals, text = value.partition("=")
            build["defines"][macro] = text if equals else None
        else:
            build[option[2:]] = value
    if flags and not flags[0].startswith("-"):
        _usage_error(f"{flags[0]!r} is not an option. To name the module, write --name {flags[0]}")
    if "host" in build and build.pop("backend", "nvcc") != "nvcc":
        _usage_error("NVRTC cannot compile host code, so leave out --backend")
    name = build.pop("name", None)
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        _usage_error(f"--name needs a Python name, and {name!r} is not one")
    return name, {**build, "options": [*arguments.default_options(config.settings()), *flags]}


def _by_cell_line(log: str) -> str:
    """A compiler's messages, with the source's locations written as `line N`."""
    log = _COPY.sub(SOURCE_NAME, log)
    log = _LOCATION.sub(lambda match: f"{match[1] or ''}line {match[2] or match[3]}", log)
    return re.sub(rf'(?m)^(\d+ [a-z ]*errors? detected) in the compilation of "{_FILE}"', r"\1", log)


def _reword(error: Error) -> None:
    """Change an error's message to speak of the cell and of the magic's options."""
    message = error.msg if isinstance(error, CompileError) else str(error)
    for theirs, ours in _ADVICE.items():
        message = re.sub(rf"(?<![\w/]){re.escape(theirs)}(?!\w)", ours, message)
    message = _NAME_EXPRESSION.sub(r'%%cuda --name-expression "\2"', message)
    error.args = (message, *error.args[1:])
    if isinstance(error, CompileError):
        error.msg, error.stderr = message, _by_cell_line(error.stderr)


class CellMagic:
    """The magic of one shell. It remembers which names each cell bound."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: Any = None
        # By the front end's id of each cell: the module that it last made, and the names that it bound.
        self._bound: dict[str, tuple[weakref.ref[Module], list[str]]] = {}

    def register(self) -> None:
        self._shell.events.register("pre_run_cell", self._note_cell)
        self._shell.register_magic_function(self.cuda, "cell", "cuda")

    def _note_cell(self, info: Any) -> None:
        self._cell = info

    def cuda(self, line: str, cell: str) -> None:
        """Build this cell as CUDA C++, and bind each kernel to its name.

        %%cuda [--arch ARCH] [--backend nvcc|nvrtc] [--name VAR] [--name-expression EXPR]
               [-I FOLDER] [-D NAME=VALUE] [--host [-lLIBRARY]] [compiler flags]

        --arch     sm_90, say, or several joined by commas. With it, no GPU is needed to build.
        --backend  the compiler.
        --name     also bind the module to VAR, for .ptx, .sass and get_global().
        --host     build the host code too, and bind each host function to its name.
        --name-expression  build this instance of a template, such as "scale<float>", into the module. Repeatable.

        All else goes to the compiler. `{expression}` on this line is replaced by its Python value.
        A template is bound too, and takes its arguments in brackets: scale["float"].
        """
        name, options = _parse(line)
        source = "\n" * self._lines_above() + cell
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CompilerWarning)  # The cell shows them itself, every time.
                module = (HostCellModule if options.pop("host", False) else CellModule)(source, **options)
        except Error as error:
            _reword(error)
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the build was stopped") from None
        values: dict[str, object] = {**names.bindings(module, cell)}
        if name:
            if name in values:
                _usage_error(f"--name {name} would hide the kernel of that name, so choose another")
            values[name] = module
        self._bind(module, values)
        for hidden in filter(vars(builtins).__contains__, values):
            print(
                f"warning: {hidden} now hides Python's builtin {hidden}. Choose another name, or run `del {hidden}` "
                f"to get the builtin back.",
                file=sys.stderr,
            )
        if module.artifact.log:
            print(tracebacks.coloured(_by_cell_line(module.artifact.log)), file=sys.stderr)
        # Were the module returned, IPython's `Out` would keep it loaded.
        self._shell.display_pub.publish(*self._shell.display_formatter.format(module))
        for value in values.values():
            if isinstance(value, names.KernelFamily):
                print(value)

    def _lines_above(self) -> int:
        """The magic's own line, and the blank ones before it, which IPython drops."""
        above = re.match(r"(\s*)%%cuda", getattr(self._cell, "raw_cell", None) or "")
        return 1 + (above[1].count("\n") if above else 0)

    def _bind(self, module: Module, values: dict[str, object]) -> None:
        """Bind the new names. Those that this cell no longer defines go, since each would keep its module loaded."""
        namespace, cell_id = self._shell.user_ns, getattr(self._cell, "cell_id", None)
        if cell_id in self._bound:
            reference, bound = self._bound[cell_id]
            if earlier := reference():
                for name in bound:
                    value = namespace.get(name)
                    if value is earlier or (
                        isinstance(value, Function | names.KernelFamily) and value.module is earlier
                    ):
                        del namespace[name]
        if cell_id:
            self._bound[cell_id] = (weakref.ref(module), list(values))
        self._shell.push(values)
