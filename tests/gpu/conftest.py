import gc

import pytest


@pytest.fixture
def torch():
    gc.collect()  # Another library's object that an earlier test left would end a capture in which it is collected.
    return pytest.importorskip("torch")


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["python", "compiled"])
def kernel(request):
    """Looks up a kernel in the test file's `module()`, as a callable that takes one of the two launch paths."""

    def find(name):
        function = request.module.module().get_function(name)
        # A kernel's first call always goes through Python. With an empty grid, it launches nothing.
        zeros = [bytes(param.size) if param.kind == "struct" else 0 for param in function.kernel.params]
        function(*zeros, block=1, grid=0)
        return function._call if request.param == "python" else function

    return find
