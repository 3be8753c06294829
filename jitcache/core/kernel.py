"""The signatures of a binary's kernels."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jitcache.core.cxx.parameter import Field, Param
from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.cxx.types import INTEGERS
from jitcache.errors import LogicError

#: Raise this when a fix changes a binary or its signatures, and list what it changes in `compat.entries`. It is
#: stored as the version of an entry's details, with the one exception that `cache.storage.entry` gives.
ENTRY_REVISION = 6

_LONGEST_LABEL = 120

#: Some bytes of a parameter: its position, and the offsets at which they start and end.
Range = tuple[int, int, int]


class Writes(NamedTuple):
    """The parameters, or the parts of them, through which a kernel may store. It only reads through any other.

    Attributes:
        stored: The pointers, tensor maps, surfaces and integers that some instruction stores through.
        escaped: Those that could not be followed, as when one is put in memory or passed to unknown code.
        indirect: The pointers to memory from which the kernel takes an address or a tensor map to store through,
            and the tensor maps among which it picks one to store through.
        elsewhere: Whether it may store to a `__device__` variable, or to memory that one leads to.
        leaks_variable: Whether it may put the address of a variable in memory, or pass one to unknown code.
    """

    stored: tuple[Range, ...] = ()
    escaped: tuple[Range, ...] = ()
    indirect: tuple[Range, ...] = ()
    elsewhere: bool = False
    leaks_variable: bool = False

    def overlap(self, position: int, start: int, end: int) -> list[bool]:
        """For each of the first three fields, whether it has any of these bytes of a parameter."""
        return [any(at == position and low < end and start < high for at, low, high in ranges) for ranges in self[:3]]


class Default(NamedTuple):
    """The default argument of a kernel's parameter.

    Attributes:
        text: Its C++ text.
        data: Its bytes as the compiler gave them, or None if it is not a constant. They are empty for a host
            function, which computes its defaults at each call.
    """

    text: str
    data: bytes | None


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable that can change.

    Attributes:
        field: Its type, and its bounds if it is an array. None if the type is not known.
        size: Its bytes. It is None in a binary from before version 0.10, of which only the elements' type is known.
        is_constant: Whether it is `__constant__`.
        initial: A digest of its first value, which is empty for zeros. None if it has no initialiser.
        is_single: Whether a copy in another module could not stand in for it, as when a kernel may write it.
    """

    field: Field | None = None
    size: int | None = None
    is_constant: bool = False
    initial: str | None = None
    is_single: bool = True

    @property
    def element(self) -> str | None:
        """The C++ type of its elements, if they are numbers. An enum gives its integer."""
        param = self.field.param if self.field else Param(None, "?", 0)
        if numbers_in(param.type):
            return param.type
        return INTEGERS.get((param.size, param.kind == "signed")) if param.kind in ("signed", "unsigned") else None


class Kernel(NamedTuple):
    """One `__global__` function, or one host function of a library.

    Attributes:
        name: Its C++ name, with namespaces and template arguments.
        symbol: Its name in the binary.
        params: Its parameters.
        registers, shared_bytes, local_bytes, spill_bytes: The registers of each thread, the static shared memory, the
            stack frame in each thread's local memory, and the bytes that are spilled to it. Each is None where it is
            not known, as in PTX.
        writes: The bytes of its parameters through which it may store, as read from its PTX. None where that is not
            known, so that `const` must tell.
        defaults: The default of each parameter, or None for one that has none. It is empty if none has.
        variables: The symbols of the variables among `Kernels.variables` that it uses.
        result: The type that a host function returns, which may be `void`. None for a kernel. A host function's
            `params` lack its `cudaStream_t`, which is filled in.
        accesses: Where it loads and stores, in a private format, by which a launch that would overrun an array is
            refused. It has an item for each arch that differs, and is empty where nothing is known.
    """

    name: str
    symbol: str
    params: tuple[Param, ...]
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    local_bytes: int | None = None
    writes: Writes | None = None
    defaults: tuple[Default | None, ...] = ()
    variables: tuple[str, ...] = ()
    result: Param | None = None
    accesses: tuple[bytes, ...] = ()

    def __repr__(self) -> str:
        return f"Kernel({', '.join(f'{name}={value!r}' for name, value in zip(self._fields[:-1], self, strict=False))})"

    @property
    def returns_value(self) -> bool:
        """Whether a call gives Python a value. A returned `cudaError_t` is raised, or else is None."""
        return self.result is not None and self.result.type not in ("void", "cudaError_t")

    @property
    def label(self) -> str:
        """Its name for messages, without a template's arguments if those are very long."""
        return self.name if len(self.name) <= _LONGEST_LABEL else f"{self.name.partition('<')[0]}<...>"

    @property
    def signature(self) -> str:
        """The declaration, as in `saxpy(float a, const float* x, int n = 4)`."""
        defaults = (f" = {each.text}" if each else "" for each in self.defaults or (None,) * len(self.params))
        return f"{self.name}({', '.join(map('{}{}'.format, self.params, defaults))})"


class Library(NamedTuple):
    """What is known of a library's host code.

    Attributes:
        state: The variables of the user's host code that can change.
        needed: The shared libraries that the user had it linked with, by the names under which they are loaded.
        keeps_default_stream: Whether it may do work on the default stream that cannot be sent to another.
        reached: For each host function that uses some of `state`, by its symbol, the part that it uses.
        may_wait: Whether it may wait for the device or allocate memory, which a graph cannot capture.
    """

    state: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()
    keeps_default_stream: bool = False
    may_wait: bool = False
    reached: Mapping[str, tuple[str, ...]] = {}


def normalise_name(name: str) -> str:
    """A C++ name without needless spaces, a leading `&` or a leading `::`, so that spellings can be compared."""
    return re.sub(r" ?(\W) ?", r"\1", " ".join(name.split())).removeprefix("&").removeprefix("::")


def _with_types(kernel: Kernel) -> str:
    return f"{kernel.name}({', '.join(param.type for param in kernel.params)})"


class Kernels(Mapping[str, Kernel]):
    """A binary's kernels by C++ name. Overloads are listed with their types: `scale(float*)`.

    A lookup also takes a symbol, a name expression as it was given to the build, or a name without
    its namespaces where only one kernel has it. `aliases` gives the symbol of each name expression.
    """

    #: The kernel templates of the source. A binary that was loaded from its bare bytes has none.
    templates: tuple[KernelTemplate, ...]
    #: The `ENTRY_REVISION` of the release that compiled them, or 0 for version 0.1.
    revision: int
    #: The device variables that the user's files define and that can change, by their symbols.
    variables: Mapping[str, Variable]
    #: None unless the binary has host code.
    library: Library | None = None

    def __init__(
        self,
        kernels: Iterable[Kernel] = (),
        aliases: Mapping[str, str] | None = None,
        templates: Iterable[KernelTemplate] = (),
        variables: Mapping[str, Variable] | None = None,
        revision: int = ENTRY_REVISION,
        library: Library | None = None,
    ) -> None:
        self.revision, self.variables, self.library = revision, dict(variables or {}), library
        self.templates = tuple(templates)
        groups: dict[str, list[Kernel]] = {}
        for kernel in kernels:
            groups.setdefault(kernel.name, []).append(kernel)
        self._by_name: dict[str, Kernel] = {}
        for name, group in groups.items():
            for kernel in group:
                label = name if len(group) == 1 else _with_types(kernel)
                if label in self._by_name:
                    spellings = (alias for alias, symbol in (aliases or {}).items() if symbol == kernel.symbol)
                    label = next(spellings, kernel.symbol) if kernel.result else kernel.symbol
                self._by_name[label] = kernel
        self._aliases = dict(aliases or {})

    def matches(self, name: str) -> list[Kernel]:
        """Every kernel that `name` could mean."""
        if name in self._by_name:
            return [self._by_name[name]]
        wanted = normalise_name(name)
        symbols = {name} | {symbol for alias, symbol in self._aliases.items() if normalise_name(alias) == wanted}
        kernels = self._by_name.values()
        return (
            [k for k in kernels if k.symbol in symbols]
            or [k for k in kernels if wanted in (normalise_name(k.name), normalise_name(_with_types(k)))]
            or [k for k in kernels if normalise_name(k.name).endswith("::" + wanted)]
        )

    def find_template(self, name: str) -> KernelTemplate | None:
        """The one template that has this name, with or without its namespaces. Of some, only instances are known."""
        wanted, declared = normalise_name(name), {template.name for template in self.templates}
        instantiated = {name.partition("<")[0] for name in self._by_name if "<" in name}
        on_host = {name.partition("<")[0]: each.returns_value for name, each in self._by_name.items() if each.result}
        undeclared = (
            KernelTemplate(name, is_host=name in on_host, may_return_value=on_host.get(name, False))
            for name in instantiated - declared
        )
        templates = [*self.templates, *undeclared]
        found = [t for t in templates if t.name == wanted] or [t for t in templates if t.name.endswith("::" + wanted)]
        return found[0] if len(found) == 1 else None

    def find(self, name: str) -> Kernel:
        """The one kernel that `name` means. If there is none, or several, a `LogicError` lists the kernels."""
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        hint = (
            f"A template's instance must be built with its source: pass name_expressions=[{name!r}]."
            if "<" in name
            else f"A kernel needs __global__, and a template needs its arguments, as in get_function('{name}<float>')."
        )
        missing = f"no function is named {name!r}" if self.library else f"no kernel is named {name!r}"
        if self.library and "<" not in name:
            hint = f"A member cannot be called. For a header's inline function, pass name_expressions=[{name!r}]."
        elif "<" not in name:
            hint += " To call a host function, build the source with jitcache.HostModule."
        if not self._by_name:
            raise LogicError(f"{missing}: this module has no {'functions' if self.library else 'kernels'}. {hint}")
        listing = "".join(f"\n  {label}" for label, k in self._by_name.items() if not found or k in found)
        if found:
            raise LogicError(f"the kernel name {name!r} is ambiguous. Use one of:{listing}")
        raise LogicError(f"{missing}. This module has:{listing}\n{hint}")

    def __getitem__(self, name: str) -> Kernel:
        found = self.matches(name) if isinstance(name, str) else []
        if len(found) != 1:
            raise KeyError(name)
        return found[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"Kernels({[kernel.signature for kernel in self._by_name.values()]})"
