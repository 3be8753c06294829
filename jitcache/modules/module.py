"""`Module`: a loaded artifact, as users see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from jitcache.building.artifact import Artifact, result_of, warn_if_outdated
from jitcache.core import config, hooks
from jitcache.core.attributes import old_names
from jitcache.core.kernel import Kernel
from jitcache.core.unsupported import NO_TEXTURE_REFERENCES
from jitcache.errors import ArgumentError, LogicError, UnsupportedError, UsageError
from jitcache.modules import identity
from jitcache.modules.function import Function
from jitcache.modules.template import Template
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.toolchain.options import split_linking

if TYPE_CHECKING:
    from jitcache.building.listings import Listing
    from jitcache.modules.variables import Variables


def _required_block(image: bytes, symbol: str, loaded: tuple[int, int]) -> tuple[tuple[int, ...], bool] | None:
    """Import the reader of binaries only for the few modules that need it."""
    from jitcache.toolchain.binary.binaries import required_block

    return required_block(image, symbol, loaded)


def _loader_for(artifact: Artifact) -> ModuleLoader:
    binary, job = result_of(artifact).binary, artifact._job
    if binary.target != "library":
        return ModuleLoader(binary, _required_block)
    from jitcache.runtime.host_code.library import LibraryLoader

    def folders() -> Iterable[str]:
        from jitcache.toolchain import shared_libraries

        return shared_libraries.load_folders(job.request.nvcc if job else None, config.settings().environ)

    return LibraryLoader(binary, _required_block, split_linking(job.request.options)[2] if job else [], folders)


class VariableOwner:
    """The module whose variables an instance or a config follows. Modules that are pickled together keep sharing it.

    Pickles name this class, so it must keep its path. They hold the last `values` that were assigned.
    """

    def __init__(self, artifact: Artifact, values: Mapping[str, bytes] | None = None) -> None:
        self.artifact, self.loader = artifact, _loader_for(artifact)
        self.loader.assignments.latest.update(values or ())

    def __reduce__(self) -> tuple[Any, ...]:
        assignments = self.loader.assignments
        if addressed := {name for name, _ in assignments.by_context} - assignments.latest.keys():
            raise UsageError(
                f"this module cannot be pickled, since its variable {min(addressed)} holds an address in this "
                "process. Pickle its artifact, and set the variable where that is loaded."
            )
        return VariableOwner, (self.artifact, assignments.latest)


class Module:
    """The kernels and device variables of an artifact.

    It is loaded into a context on first use there, and unloaded when it and its functions are gone. It can be pickled.

    Args:
        artifact: A cubin, PTX, fatbin or library.
    """

    _variables: Variables | None = None
    #: Whether it was built on demand for another module, whose variables it follows.
    _is_instance = False
    #: Whether its whole binary has yet to be compiled.
    _is_partial: Any = False

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact

    @property
    def artifact(self) -> Artifact:
        """The binary, with its signatures. Assigning another affects the functions that are looked up afterwards."""
        return self._artifact

    @artifact.setter
    def artifact(self, artifact: Artifact) -> None:
        warn_if_outdated(result_of(artifact), "this module")
        self._variable_owner = VariableOwner(artifact)
        self._artifact, self._module_loader = artifact, self._variable_owner.loader
        self._describe_by(artifact)

    @property
    def _described(self) -> Artifact:
        """The artifact, or what stands for it until it is compiled. That has its key and the names of its kernels."""
        return self.artifact

    def _holder_of(self, kernel: Kernel) -> Module:
        """The module whose binary has the code of one of this module's kernels."""
        return self

    def _describe_by(self, artifact: Artifact) -> None:
        """Forget what was looked up, and become known as the module of this artifact."""
        #: What each name that `get_function` was given has meant. The module is None if it is this one.
        self._found: dict[str, tuple[Module | None, Kernel]] = {}
        #: The modules of the template instances that were built on demand, by normalised name.
        self._instances: dict[str, Module] = {}
        #: The value of each expression that `evaluate` was given.
        self._values: dict[str, bool | int | float] = {}
        self._variables = None
        self._is_debugged = config.settings().debug
        self._register(artifact)
        for listener in hooks.module_created:
            listener()

    def _register(self, artifact: Artifact) -> None:
        """Name this module for frameworks' graphs. The name is unique if it has, or may have, variables."""
        has_state = artifact.state or (artifact.kernels.library and artifact.kernels.library.state)
        is_unique = bool(has_state) or artifact.recipe is None or result_of(artifact).is_partial
        self._identity = identity.register(self, artifact.key, is_unique)

    def load(self) -> None:
        """Load into the current context now, and not on first use. Raises `Error` if the driver refuses the binary."""
        self._module_loader.load()

    def get_function(self, name: str, check: bool = True) -> Function | Any:
        """Look up a kernel or a kernel template.

        Args:
            name: Its C++ name, its symbol, or a name expression that it was built with. An overload needs its
                parameter types, as in `"scale(float*)"`.
            check: Whether calls check their array arguments.

        Returns:
            A `Function`, or for a template's bare name, a `Template`. Calling either launches the kernel. For
            a library's host function it is a `HostFunction`.

        Raises:
            LogicError: No kernel has this name, or several have. The message lists the kernels.
            ArgumentError: `name` is not a str, or a host function has a type that Python cannot pass.
        """
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name must be a str, but it is {name!r}")
        kernels, found = self._described.kernels, self._found.get(name)
        if found is None:
            if "<" not in name and not kernels.matches(name) and (template := kernels.find_template(name)):
                return Template(self, template, check)
            module, kernel = self._find_kernel(name)
            if self._is_instance and module is self and (own := self._module_loader.single_variables(kernel)):
                raise LogicError(
                    f"this is the module of an instance, in which {name} has its own copy of {', '.join(own)}. "
                    "Get the kernel from the module that you built."
                )
            found = self._found[name] = (None if module is self else module, kernel)
        if found[1].result:
            from jitcache.modules.host_function import HostFunction

            return HostFunction(found[0] or self, found[1], check)
        return Function(found[0] or self, found[1], check)

    def _find_kernel(self, name: str) -> tuple[Module, Kernel]:
        """The kernel that a name means, and the module that holds it."""
        if not self.artifact.kernels and self.artifact.target == "fatbin":
            return self, self._module_loader.describe_kernel(name)
        return self, self.artifact.kernels.find(name)

    @property
    def variables(self) -> Variables:
        """The `__constant__` and `__device__` variables, to read and to set by name: `module.variables["n"] = 4`."""
        loader = self._module_loader
        if self._variables is None:
            from jitcache.modules.variables import Variables

            self._variables = Variables(loader)
        return self._variables

    def evaluate(self, expression: str) -> bool | int | float:
        """Have the compiler compute a constant expression, as if it stood at the end of the source.

        A `SourceModule` compiles once for each expression, and caches that like a build. Any module can answer for one
        that it was built with, as by `name_expressions=["constexpr(TILE / 2)"]`.

        Args:
            expression: C++, such as `"TILE / 2"` or `"sizeof(Storage)"`. It may use macros.

        Returns:
            Its value. An enum, or a class that converts to a number at compile time, gives that number.

        Raises:
            CompileError: It does not compile, or is not a constant number.
            ArgumentError: It is not a str, or not one expression.
            LogicError: This module has no source, and was not built with it.
            UsageError: A header or the compiler has changed since this module was built.
        """
        if not isinstance(expression, str):
            raise ArgumentError(f"an expression must be C++ text, but it is {expression!r}")
        artifact = self._described
        if expression not in self._values:
            from jitcache.toolchain.cxx import constants

            name = constants.name_of(expression)
            own = (symbol for each, symbol in artifact.names.items() if constants.is_same(each, name))
            self._values[expression] = constants.value_in(next(own, None) or self._symbol_of_value(name))
        return self._values[expression]

    def _symbol_of_value(self, name: str) -> str:
        raise LogicError(f"this module has no source to compile. Build it with name_expressions=[{name!r}].")

    def get_global(self, name: str) -> tuple[int, int]:
        """Look up a `__device__` or `__constant__` variable.

        Args:
            name: Its C++ name or its symbol. Its namespaces may be left out where no other variable has that name.

        Returns:
            Its address in the current context, and its size in bytes. A copy or a fill at that address, or inside the
            variable, raises `LogicError` if it would run past the variable's end. Whatever is written there
            reaches the instances of templates too, which then copy the variable before each launch.

        Raises:
            LogicError: There is no such variable.
        """
        return self._module_loader.get_global(name)

    def get_texref(self, name: str) -> NoReturn:
        """Raise `UnsupportedError` for any `name`, since CUDA 12 removed texture and surface references."""
        raise UnsupportedError(NO_TEXTURE_REFERENCES)

    get_surfref = get_texref

    @property
    def ptx(self) -> Listing:
        """The artifact's PTX listing."""
        return self.artifact.ptx

    @property
    def sass(self) -> Listing:
        """The artifact's machine code listing."""
        return self.artifact.sass

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced(Module, self.artifact)

    def _reduced(self, make: Callable[..., Module], *arguments: Any) -> tuple[Any, ...]:
        """What pickles a module that `make(*arguments)` restores, together with the owner of its variables."""
        if not self.artifact.state:
            return make, arguments
        return _with_variables, (make, arguments, self._variable_owner, self._module_loader.owner is not None)

    def _follow_variables(self, owner: VariableOwner) -> None:
        """Make this new module's variables copies of another's."""
        self._variable_owner = owner
        self._module_loader.copy_variables_of(owner.loader)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._described.arch}: {', '.join(self._described.kernels)}>"

    def _repr_html_(self) -> str | None:
        return None if self._is_partial else self.artifact._repr_html_()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        if self._is_partial:
            printer.text(repr(self))
        else:
            self.artifact._repr_pretty_(printer, cycle)


def _with_variables(
    make: Callable[..., Module], arguments: tuple[Any, ...], owner: VariableOwner, is_copy: bool
) -> Module:
    """Pickles name this function, so it must keep its path."""
    module = make(*arguments)
    if is_copy:
        module._follow_variables(owner)
        module._is_instance = True
    else:
        module._variable_owner, module._module_loader = owner, owner.loader
    return module


__getattr__ = old_names(__name__, "load module_from_buffer module_from_file")
