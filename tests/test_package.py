"""What holds for the package as a whole. import-linter checks the layers, and this file what it cannot see."""

import pickle
import re

import pytest
import standin
from support import ROOT, python

import jitcache
from jitcache import errors

PACKAGE = ROOT / "jitcache"


@pytest.mark.parametrize("name", [name for name in vars(errors) if name.endswith("Error")])
def test_errors_are_one_picklable_tree(name):
    error = getattr(jitcache, name)("message")
    error.code = 700
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, jitcache.Error) and (type(copy), str(copy), copy.code) == (type(error), "message", 700)


def test_importing_everything_loads_no_driver():
    program = "from jitcache import *; import jitcache.compiler, jitcache.driver, jitcache.gpuarray, jitcache.tools; print('libcuda' in open('/proc/self/maps').read())"
    assert standin.run(program).stdout == "False\n"
    assert (
        python("import sys, jitcache; print([m for m in sys.modules if m.startswith('jitcache.')])").stdout
        == "['jitcache.core', 'jitcache.core.fork']\n"
    )


@pytest.mark.parametrize("module", ["jitcache", "jitcache.driver", "jitcache.errors"])
@pytest.mark.parametrize("name", ["RuntimeError", "MemoryError"])
def test_after_import_star_except_catches_the_builtin_and_ours(module, name):
    program = f"""if True:
        from {module} import *
        import builtins, {module} as ours
        for error in (builtins.{name}, ours.{name}):
            try:
                raise error("raised")
            except {name}:
                print("caught")"""
    assert python(program).stdout == "caught\ncaught\n"


def test_no_layer_reaches_another_through_a_string():
    by_name = re.compile(r"import_module|__import__|sys\.modules.*jitcache")
    found = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if by_name.search(path.read_text())}
    assert found == {"__init__.py", "compat/moved.py"}  # Both are above every layer.


def test_hasattr_answers_though_a_setting_is_wrong():
    program = "import jitcache; print(hasattr(jitcache, 'compiler')); import jitcache.compiler"
    done = python(program, check=False, JITCACHE_MAX_SIZE="much")
    assert done.stdout == "False\n" and "UsageError: JITCACHE_MAX_SIZE='much' is not valid" in done.stderr
