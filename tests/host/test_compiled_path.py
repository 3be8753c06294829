"""Host functions on the stand-in, where a second call takes the compiled path."""

import standin

SOURCE = """
#include <dlfcn.h>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>
using All = std::tuple<size_t, std::string, std::vector<std::vector<short>>, std::optional<double>>;
All echo(const float* x, std::string text, std::vector<std::vector<short>> rows, std::optional<double> block = 0.5) {
    if (text == "throw") throw std::runtime_error("asked for");
    return {(size_t)x, text, rows, block};
}
size_t stream_of(cudaStream_t stream) { return (size_t)stream; }
int device_of(const float*) {
    int device = -1;
    ((int (*)(int*))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetDevice"))(&device);
    return device;
}
"""
PROGRAM = """
import os, sys, numpy as np, pytest, jitcache
os.environ.pop("LD_PRELOAD", None)  # nvcc's tools crash under the sanitizer of `make sanitize`.
from jitcache import HostFunction, driver, gpuarray
module = jitcache.HostModule(sys.argv[1])
echo, stream_of, device_of = map(module.get_function, ("echo", "stream_of", "device_of"))
x, stream, slow = gpuarray.zeros(4, np.float32), driver.Stream(), []
python_path = HostFunction._call
HostFunction._call = lambda *args, **named: slow.append(1) or python_path(*args, **named)
for is_first in (True, False):
    slow.clear()
    assert echo(x, "é", [[1, -2], ()]) == (x.ptr, "é", [[1, -2], []], 0.5)
    assert echo(None, "", [], None) == (0, "", [], None)
    assert echo(x, block=2, rows=[], text="a")[1:] == ("a", [], 2.0)
    assert (stream_of(), stream_of(stream=stream)) == (0, stream.handle)
    with pytest.raises(jitcache.HostError, match="asked for"):
        echo(x, "throw", [])
    assert bool(slow) == is_first
for size in range(225, 260):  # Round the most that the compiled path has room for.
    assert echo(x, "a" * size, [[7] * (size // 2)])[1:3] == ("a" * size, [[7] * (size // 2)])
for args, named in [((x, "", [[1 << 15]]), {}), ((x, 1, []), {}), ((x, "", [], None), {"grid": 1})]:
    with pytest.raises(jitcache.ArgumentError):
        echo(*args, **named)

other = driver.Device(1).retain_primary_context()
other.push()
y = gpuarray.zeros(4, np.float32)
other.pop()
assert [device_of(each) for each in (x, y, y, x)] == [0, 1, 1, 0]
"""


def test_both_paths_agree_and_a_call_runs_on_its_arrays_device():
    done = standin.run(PROGRAM, SOURCE, STANDIN_DEVICES="2")
    assert done.returncode == 0, done.stderr
