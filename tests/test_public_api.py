"""The public names and signatures are those in `public_api.txt`, and each is documented.

A released line may only gain optional parameters. After adding to the API, run this file as a script to write the list again.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest
import standin

LIST = Path(__file__).with_name("public_api.txt")
MODULES = ("", ".compiler", ".driver", ".gpuarray", ".tools", ".errors", ".notebook", ".elementwise", ".reduction",
           ".scan", ".cumath", ".curandom", ".characterize")  # fmt: skip
#: Public names that `import *` leaves out, since they would hide builtins.
UNSTARRED = ("MemoryError", "RuntimeError", "all", "any", "max", "min", "sum")


def public_objects():
    """Each public name with its object, and each public member of a class under the first name of that class."""
    seen = set()
    for suffix in MODULES:
        module = importlib.import_module("jitcache" + suffix)
        for name in sorted({*module.__all__, *(name for name in UNSTARRED if hasattr(module, name))}):
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            yield path, item
            if is_our_class(item) and item.__name__ == name and item not in seen:
                seen.add(item)
                ours = {member for base in item.__mro__ if is_our_class(base) for member in vars(base)}
                for member in sorted(name for name in ours if not name.startswith("_")):
                    yield f"{path}.{member}", inspect.getattr_static(item, member)


def is_our_class(item):
    """The members of the enums are those of the installed cuda.bindings."""
    return isinstance(item, type) and item.__module__.startswith("jitcache") and not issubclass(item, enum.Enum)


def parameters(item):
    """The parameters of a function or a class without `self`, or None if it has none that Python can show."""
    item = item.__init__ if is_our_class(item) else getattr(item, "__func__", item)
    if not inspect.isfunction(item):
        return None
    return [p for name, p in inspect.signature(item).parameters.items() if name not in ("self", "cls")]


def line(path, item):
    found = None if path.endswith(("prepared_call", "prepared_async_call")) else parameters(item)  # These can be C.
    if found is None:
        return path
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in found]))
    return path + re.sub(r"<function (\w+) at \w+>", r"\1", text)


def listing():
    return "".join(f"{line(path, item)}\n" for path, item in public_objects())


@standin.isolated
def test_the_public_api_is_the_stored_one():
    now, stored = set(listing().splitlines()), set(LIST.read_text().splitlines())
    assert not stored - now, f"released API was changed or removed: {sorted(stored - now)}"
    assert not now - stored, f"new API is not in {LIST.name}: {sorted(now - stored)}"


@standin.isolated
def test_each_public_function_and_class_documents_its_parameters():
    missing = []
    for path, item in public_objects():
        if is_our_class(item) or isinstance(item, property) or parameters(item) is not None:
            text = getattr(item, "__func__", item).__doc__ or ""
            names = [p.name for p in parameters(item) or () if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            names = [name for name in names if not re.search(rf"\b{name}\b", text)]
            # A docstring may send the reader to another for the parameters that they share.
            if not text or (names and not re.search(r"parameters[^.]*(those of|its attributes)|same parameters", text)):
                missing.append((path, names))
    assert not missing, missing


@pytest.mark.parametrize("suffix", MODULES)
def test_import_star_hides_no_builtin_error(suffix):
    namespace = {}
    exec(f"from jitcache{suffix} import *", namespace)
    assert not set(UNSTARRED) & set(namespace)


if __name__ == "__main__":
    LIST.write_text(listing())
