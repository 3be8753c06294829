"""A function's digest follows all that the function depends on, and nothing else."""

import functools

import numpy as np
import pytest
from support import python, write

from jitcache.tuning.digests import digest

#: Each defines `f`, which depends on the value at {}.
PROGRAMS = [
    "def f(x): return x * {}",
    "def f(x): return x in {{0, {}}}",
    "def f(x, k={}): return x * k",
    "def f(x, *, k={}): return x * k",
    "f = (lambda k: lambda x: x * k)({})",
    "K = {{'scale': [{}]}}\ndef f(x): return [x * k for k in K['scale']]",
    "def inner(x): return x * {}\ndef outer(x): return inner(x) + outer(x)\ndef f(x): return outer(x)",
    "import functools\n@functools.cache\ndef inner(): return {}\ndef f(x): return inner()",
    "import functools\nf = functools.partial(lambda x, k: x, k=({},))",
    "class F:\n def __call__(self, x): return x * {}\nf = F()",
    "class B:\n @property\n def k(self): return {}\nclass F(B):\n def __call__(self, x): return self.k\nf = F()",
    "class F:\n __slots__ = 'k'\n def run(self, x): return self.k\no = F()\no.k = {}\nf = o.run",
    "class F:\n @staticmethod\n def k(): return {}\ndef f(x): return F.k()",
    "import numpy as np\ntable = np.full(10000, {})\ndef f(x): return table[x]",
    "import numpy as np\nop = [0, np.sin, np.cos][{}]\ndef f(x): return op(x)",
    "import argparse\noptions = argparse.Namespace(k={})\ndef f(x): return options.k",
    "import collections\nks = collections.deque([{}])\ndef f(x): return ks[0]",
    "import types\nm = types.ModuleType('m')\nm.k = {}\ndef f(x): return m.k",
    "import contextlib\n@contextlib.contextmanager\ndef g(): yield {}\ndef f(x): return g()",
    "import logging\nconfig = logging.makeLogRecord(dict(k={}))\ndef f(x): return config.k",
    "import logging\nclass F:\n def __call__(self): return self.c.k\nf = F()\nf.c = logging.makeLogRecord(dict(k={}))",
    "import functools\nclass F:\n k = functools.cached_property(lambda self: {})\ndef f(x): return F().k",
    "import types\nks = types.MappingProxyType(dict(k={}))\ndef f(x): return ks['k']",
    "import array\nks = array.array('i', [{}])\ndef f(x): return ks[0]",
    "ks = bytearray([{}])\ndef f(x): return ks[0]",
    "import numpy as np\nks = np.array([{}], object)\ndef f(x): return ks[0]",
    "class F(dict):\n def __call__(self, x): return {}\nf = F(a=0)",
    "import contextlib, functools\nf = contextlib.contextmanager(functools.partial(max, {}))",
    "import weakref\ngone = weakref.proxy(set())\ndef f(x): return {} or gone",
]


def digest_of(program):
    exec(program, scope := {"__name__": "__main__"})
    return digest(scope["f"])


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_change_changes_the_digest(program):
    first, again, changed = (digest_of(program.format(value)) for value in (1, 1, 2))
    assert first == again != changed


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_small_arrays_on_the_host_count(library):
    asarray = pytest.importorskip(library).asarray
    first, again, changed = (digest(functools.partial(max, asarray([value]))) for value in (1.0, 1.0, 2.0))
    assert first == again != changed


def test_library_functions_differ():
    functions = [np.sin, np.cos, np.sum, np.mean, functools.partial(np.add, 1), functools.partial(np.add, 2), None]
    assert len(set(map(digest, functions))) == len(functions)


PROGRAM = """
import logging, os, random, threading, numpy as np
from jitcache.tuning.digests import digest
log, lock, names, size = logging.getLogger("mine"), threading.Lock(), {"a", "b", "c"}, random.random()
def f(x, marker=object()):
    from mine import helper
    with lock:
        log.info("%s", os.getpid())
    return np.sum(helper(x.size)), names
print(digest(f))
"""


def test_another_process_has_the_same_digest_until_an_imported_function_changes(tmp_path):
    found = []
    for seed, factor in enumerate((1, 1, 22)):
        write(tmp_path / "mine.py", "from tools import inner\nhelper = inner.helper\n")
        write(tmp_path / "tools/__init__.py", "")
        write(tmp_path / "tools/inner.py", f"def helper(x): return {factor} * x\n")
        found.append(python(PROGRAM, cwd=tmp_path, PYTHONHASHSEED=str(seed)).stdout)
    assert found[0] == found[1] != found[2]
