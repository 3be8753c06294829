"""The Python names that `%%cuda` gives to a module's kernels."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jitcache.core.attributes import old_names
from jitcache.core.fork import cached_property
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError
from jitcache.modules.function import Function
from jitcache.modules.module import Module
from jitcache.modules.template import Template
from jitcache.runtime.host_code.results import check_callable
from jitcache.toolchain.cxx import directives
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.declarations import Function as DeclaredFunction
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import clean


class KernelFamily:
    """A template or a set of overloads. Index it to choose a kernel: `scale["float"]`, `fill["int", 256]`.

    `plain` are the kernels of this name that are not templates. If there is just one, a call launches it. If there
    is none, a call deduces the template's arguments.
    """

    def __init__(self, module: Module, name: str, python_name: str, template: bool, plain: Sequence[Kernel]) -> None:
        self.module = module
        self._name, self._python_name, self._template = name, python_name, template
        self._only = module.get_function(plain[0].symbol) if len(plain) == 1 else None
        self._overloads = [] if self._only else plain
        self._chosen: dict[str, Function | Template] = {}

    @property
    def _identity(self) -> tuple[str, str]:
        """What tells this family from any other in a framework's graph."""
        return self.module._identity, self._name

    @property
    def _is_host(self) -> bool:
        return bool(self._default()._is_host)

    @cached_property
    def _deducing(self) -> Template | None:
        """The template of this name, if the compile has found it."""
        found = self.module.artifact.kernels.find_template(self._name) if self._template else None
        return found and Template(self.module, found)

    def __getitem__(self, arguments: Any) -> Function | Template:
        texts = tuple(map(_cxx_text, arguments if isinstance(arguments, tuple) else (arguments,)))
        spelled = ", ".join(texts)
        if spelled not in self._chosen:
            overload = f"{self._name}({spelled})"
            if not self._template or (self._overloads and self.module.artifact.kernels.matches(overload)):
                self._chosen[spelled] = self.module.get_function(overload)
            elif self._deducing:
                self._chosen[spelled] = self._deducing[texts]
            else:
                self._chosen[spelled] = self.module.get_function(f"{self._name}<{spelled}>")
        return self._chosen[spelled]

    def _advice(self) -> str:
        name, advice = self._python_name, []
        if self._template:
            how = (
                "give its arguments" if self._only or self._overloads else "a call deduces its arguments, or give them"
            )
            advice.append(f'{self._name} is a template: {how} in brackets, as in {name}["float"].')
        if self._only:
            advice.append(f"Without brackets, it is {self._only.kernel.signature}.")
        if choices := [", ".join(param.type for param in kernel.params) for kernel in self._overloads]:
            listing = " or ".join(f'{name}["{types}"]' for types in choices)
            advice.append(f"{self._name} is overloaded: choose {listing}.")
        return " ".join(advice)

    def _default(self) -> Function | Template:
        """What a call without brackets launches."""
        chosen = self._only or (None if self._overloads else self._deducing)
        if chosen is None:
            raise ArgumentError(self._advice())
        return chosen

    def bind(self, /, **arguments: Any) -> Any:
        """Give some of the template's `arguments` by name, as `Template.bind` does."""
        if self._deducing is None:
            raise ArgumentError(self._advice())
        return self._deducing.bind(**arguments)

    def instance_for(self, /, *args: Any, **options: Any) -> Any:
        """Return the `Function` that a call with `args` and the keywords `options` would launch. It may be built."""
        chosen = self._default()
        return chosen.instance_for(*args, **options) if isinstance(chosen, Template) else chosen

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._default()(*args, **options)

    __iter__ = None  # Or Python would iterate by building `name<0>`, `name<1>`...

    def __repr__(self) -> str:
        return self._advice()


__getattr__ = old_names(__name__, "Family")


def _cxx_text(argument: Any) -> str:
    """The C++ text of what a `Template` takes in brackets, or of any other integer, such as an array of rank 0."""
    from jitcache.runtime.launch.deduction import cxx_text

    try:
        return cxx_text(argument)
    except ArgumentError:
        if isinstance(argument, type) or not hasattr(argument, "__index__"):
            raise
        return str(argument)


def _unqualified(name: str) -> str:
    return name.rpartition("::")[2]


def _identifier(name: str) -> str:
    word = re.sub(r"\W+", "_", name).strip("_") if not name.isidentifier() else name
    return word + "_" if keyword.iskeyword(word) else word


def _host_function(item: Declaration) -> DeclaredFunction | None:
    return None if "__device__" in item.tokens else item.host_function()


def _is_callable(kernel: Kernel) -> bool:
    """Whether Python can pass a function's arguments. A cell's other host functions are its helpers."""
    try:
        if kernel.result:
            check_callable(kernel)
    except ArgumentError:
        return False
    return True


def _templates(source: str, with_host: bool) -> Iterator[str]:
    """The full names of the kernel templates that a source spells out, and `with_host`, of the host functions'."""
    lexed = Source(clean(source))
    for code in (directives.code_without(lexed, False), *(body for _, body in directives.macro_bodies(lexed))):
        for item in declarations(code + ";"):
            if "template" in item.tokens and (kernel := item.kernel() or (with_host and _host_function(item))):
                yield kernel.name


def bindings(module: Module, source: str) -> dict[str, Function | KernelFamily]:
    """The Python names for a cell's kernels.

    `ns::k` is bound to `k`, or to `ns_k` if another kernel is called `k` too. A Python keyword gains an underscore.
    """
    plain: dict[str, list[Kernel]] = {}
    templates = []
    for kernel in filter(_is_callable, module.artifact.kernels.values()):
        name, bracket, _ = kernel.name.partition("<")
        if bracket:
            templates.append(name)
        else:
            plain.setdefault(name, []).append(kernel)
    # A template with no instance is not in the binary. One that is may have a namespace that a macro opened.
    written = list(_templates(source, module.artifact.target == "library"))
    renamed = {_unqualified(name) for name in templates if name not in written}
    templates += [name for name in written if _unqualified(name) not in renamed]
    full = list(dict.fromkeys([*plain, *templates]))
    short = list(map(_unqualified, full))
    found: dict[str, Function | KernelFamily] = {}
    for word, name in zip(short, full, strict=True):
        bound, kernels = _identifier(word if short.count(word) == 1 else name), plain.get(name, [])
        if name in templates or len(kernels) > 1:
            found[bound] = KernelFamily(module, name, bound, name in templates, kernels)
        else:
            found[bound] = module.get_function(kernels[0].symbol)
    return found
