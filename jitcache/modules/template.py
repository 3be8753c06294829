"""`Template`: a kernel template that chooses its instance from the arguments of each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.cxx.type_names import numbers_in, split_commas
from jitcache.core.kernel import Kernel
from jitcache.errors import ArgumentError
from jitcache.runtime.launch import binding
from jitcache.runtime.launch.dispatch import COMPILED, Dispatcher
from jitcache.runtime.launch.function import KernelFunction
from jitcache.runtime.launch.keywords import own_keywords, positions_by_keyword


class Template(Dispatcher):
    """A kernel template, as `Module.get_function` returns it. It is called like a `Function`, and can be pickled.

    A call deduces the template's arguments from its own. Arrays decide first, then NumPy scalars, and then Python
    numbers. If that leaves one open, the call takes the instance that it fits among those that the module has built.

    `template[np.float32, 256]` gives the leading arguments, each as a dtype of NumPy, torch or JAX, an int, a bool, or
    C++ text. That is a `Function` if no parameter is left, and otherwise another `Template`. `bind` gives them by name.

    Args:
        module: The module that holds or builds the instances. It is kept as the attribute `module`.
        template: One of the module's `artifact.kernels.templates`.
        check: Whether calls check their array arguments.
        given: The C++ text of the leading arguments. One that is empty is still open.

    A call raises what a `Function` and `get_function` raise, and `ArgumentError` if no one instance follows from it.
    """

    #: For the compiled path: for each shape of call, where to look in it, and the instance for each thing seen there.
    _dispatch: Any = None

    def __init__(self, module: Any, template: KernelTemplate, check: bool = True, given: tuple[str, ...] = ()) -> None:
        self.module, self._template, self._check, self._given = module, template, bool(check), given
        self._instances: dict[tuple[str, ...], Any] = {}
        self._indexed: dict[object, Any] = {}
        self._dispatch = []
        #: These three are as for a `Function`.
        self._is_host, self._may_return_value = template.is_host, template.may_return_value
        self._identity = (module._identity, template.name, self._check, given)

    def _instance(self, arguments: tuple[str, ...], given: tuple[str, ...]) -> Any:
        """The instance with these arguments, of which all but those `given` were deduced."""
        if arguments not in self._instances or given != self._given:
            from jitcache.runtime.launch.deduction import built_instance

            name, kernels = f"{self._template.name}<{', '.join(arguments)}>", self.module._described.kernels
            if not kernels.matches(name):
                name = built_instance(self._template, arguments, given, kernels) or name
            function = self.module.get_function(name, self._check)
            return self._instances.setdefault(arguments, function) if given == self._given else function
        return self._instances[arguments]

    def __getitem__(self, arguments: Any) -> Any:
        items = arguments if isinstance(arguments, tuple) else (arguments,)
        key = (items, *map(type, items))  # True and 1 are equal, and are not the same argument.
        try:
            return self._indexed[key]
        except (KeyError, TypeError):
            found = self._with_leading(items)
        return self._indexed.setdefault(key, found)

    def _with_leading(self, items: tuple[Any, ...]) -> Any:
        from jitcache.runtime.launch.deduction import cxx_text

        # One text may hold several arguments, as in "float, 256".
        new = iter([part for text in map(cxx_text, items) for part in split_commas(text) or [text]])
        given = (*[text or next(new, "") for text in self._given], *new)
        parameters = self._template.parameters
        if parameters and len(given) > len(parameters) and not any(each.is_pack for each in parameters):
            raise ArgumentError(f"{self!r} has {len(parameters)} parameters, but it got {len(given)} arguments")
        return self._with_given(given)

    def _with_given(self, given: tuple[str, ...]) -> Any:
        if len(given) >= len(self._template.parameters) and all(given):
            return self._instance(given, given)
        return Template(self.module, self._template, self._check, given)

    def bind(self, /, **arguments: Any) -> Any:
        """Give some of the template's `arguments` by name, as in `bind(FLIP=True)`, in the forms that brackets take.

        Returns:
            A `Function` if no parameter is left. Otherwise a `Template`, whose calls decide the rest.

        Raises:
            ArgumentError: The template has no such parameter, that one has been given already, or a value is not valid.
            Error: Whatever `get_function` raises for the instance.
        """
        key = (*arguments.items(), *map(type, arguments.values()), None)
        try:
            return self._indexed[key]
        except (KeyError, TypeError):
            found = self._with_named(arguments)
        return self._indexed.setdefault(key, found)

    def _with_named(self, arguments: Mapping[str, Any]) -> Any:
        from jitcache.runtime.launch.deduction import cxx_text

        parameters = self._template.parameters
        names = [parameter.name for parameter in parameters]
        given = [*self._given, *[""] * (len(names) - len(self._given))]
        if not parameters:
            raise ArgumentError(
                f"the parameters of {self._template.name} are not known by name, since it is overloaded or was loaded "
                "without its source. Give them in brackets."
            )
        for name, value in arguments.items():
            if name not in names or given[at := names.index(name)]:
                left = ", ".join(each for each, text in zip(names, given, strict=False) if each and not text)
                raise ArgumentError(f"{self!r} has no open parameter named {name!r}. It has {left}.")
            given[at] = cxx_text(value).strip()
            if not given[at] or (len(split_commas(given[at])) > 1 and not parameters[at].is_pack):
                raise ArgumentError(f"{name} is one parameter of {self!r}, but it got {value!r}")
        while given and not given[-1]:
            given.pop()
        return self._with_given(tuple(given))

    def _built(self) -> list[Kernel]:
        from jitcache.runtime.launch.instances import built_instances

        found = built_instances(self._template, self._given, self.module._described.kernels)
        if found and self.module._is_partial:  # Only the whole binary has the parameters of them all.
            return built_instances(self._template, self._given, self.module.artifact.kernels)
        return found

    def _function_of(self, built: Kernel) -> Any:
        """The `Function` for one of the instances that `_built` gives."""
        if (key := (built.symbol, "")) not in self._instances:
            self._instances.setdefault(key, self.module.get_function(built.symbol, self._check))
        return self._instances[key]

    def _likely_left_out(self, args: Sequence[Any]) -> set[int]:
        """The parameters that are of a struct which was given, and would get an array or a number.

        Such a struct is probably empty. Only its instance can confirm that.
        """
        template, given, skipped = self._template, self._given, set[int]()
        for site in template.sites if len(args) < len(template.argument_names) else ():
            text, at = given[site.parameter] if site.parameter < len(given) else "", site.argument - len(skipped)
            is_struct = text and site.aspect == "value" and not site.path and not (numbers_in(text) or "*" in text)
            if is_struct and at < len(args) and not isinstance(args[at], (tuple, list, dict)):
                skipped.add(site.argument)
        return skipped

    def _deduce(self, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, binding.Sources]:
        """The instance whose arguments a call shows, and how the call's values fill its parameters."""
        from jitcache.runtime.launch.deduction import deduce

        template, given = self._template, self._given
        names = template.argument_names
        # Where the names are in doubt, the keywords take no part until there is an instance.
        keywords = [name if name in positions_by_keyword(names, self._is_host) else "stream" for name in options]
        skipped = self._likely_left_out(args)
        sources = binding.sources_by_name(template.name, names, args, keywords, skipped, self._is_host)
        for _ in range(2):  # Leaving out an empty parameter moves the later arguments.
            instance = self._instance(tuple(deduce(template, given, binding.placed(sources, args, options))), given)
            guess, sources = sources, binding.sources_of(instance.kernel, args, options)
            if sources == guess:
                break
        return instance, sources

    def instance_for(self, /, *args: Any, **options: Any) -> Any:
        """Return the `Function` that a call with `args` and the keywords `options` would launch. It may be built."""
        from jitcache.runtime.launch import deduction, instances

        template = self._template
        own = own_keywords(self._is_host)
        for name in options.keys() - template.argument_names - own.keys() if template.argument_names else ():
            if any(name == parameter.name for parameter in template.parameters):
                raise ArgumentError(f"{name} is a template parameter of {template.name}. Give it by bind({name}=...).")
        candidates: Sequence[Kernel] = ()
        try:
            instance, sources = self._deduce(args, options)
        except deduction.NotDeduced as error:
            if not (candidates := self._built()):
                raise ArgumentError(*error.args) from None
            kernel = instances.choose(self._template, candidates, args, options)
            instance, sources = self._function_of(kernel), binding.sources_of(kernel, args, options)
        if COMPILED and not any(each[:2] == (len(args), tuple(options)) for each in self._dispatch):
            from jitcache.runtime.launch.compiled_path import add_dispatch

            given = self._given
            sites = [site for site in self._template.sites if not any(given[site.parameter : site.parameter + 1])]
            deciding = instances.deciding_values(candidates, instance.kernel, binding.placed(sources, args, options))
            add_dispatch(self._dispatch, len(args), tuple(options), sources, sites, deciding, bool(candidates))
        return instance

    def _call(self, /, *args: Any, **options: Any) -> Any:
        return self.instance_for(*args, **options)(*args, **options)

    def benchmark(self, /, *args: Any, **options: Any) -> Any:
        """Time the instance for the arguments `args`. `options` and the result are those of `Function.benchmark`."""
        own = ("warmup", "repeat", "graph", "flush_cache", "restore")
        instance = self.instance_for(*args, **{name: value for name, value in options.items() if name not in own})
        return instance.benchmark(*args, **options)

    def __getattr__(self, name: str) -> Any:
        """The attributes are those of the instance with all the defaults, or else of the only one that is built."""
        if name.startswith("_") or not (name in ("kernel", "arg_format") or hasattr(KernelFunction, name)):
            raise AttributeError(f"'Template' object has no attribute {name!r}")
        parameters = self._template.parameters
        left = [each for at, each in enumerate(parameters) if not any(self._given[at : at + 1])]
        if left and all(parameter.default is not None for parameter in left):
            from jitcache.runtime.launch.deduction import deduce

            return getattr(self._instance(tuple(deduce(self._template, self._given, ())), self._given), name)
        if len(built := self._built()) != 1:
            raise AttributeError(f"{name} belongs to an instance of {self!r}. Choose one with [...] or instance_for().")
        return getattr(self._function_of(built[0]), name)

    __iter__ = None  # Or Python would iterate by building `name<0>`, `name<1>`...

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.module, self._template.name, self._check, self._given)

    def __repr__(self) -> str:
        names = [parameter.name or "_" for parameter in self._template.parameters]
        shown = [*(text or names[at] for at, text in enumerate(self._given)), *names[len(self._given) :]]
        return f"<Template {self._template.name}<{', '.join(shown) or '...'}>>"


def _unpickle(module: Any, name: str, check: bool, given: tuple[str, ...]) -> Template:
    """Pickles name this function, so it must keep its path."""
    return Template(module, module.artifact.kernels.find_template(name), check, given)
