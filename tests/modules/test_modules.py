"""Where builds meet the driver, against the stand-in for it."""

import os
import pickle
import struct

import numpy as np
import pytest
import standin
from support import ARCH, SAXPY, fresh, store, write

import jitcache
from jitcache import CompileError, DynamicModule, LinkError, LogicError, SourceModule, UsageError, build, driver, load
from jitcache.cache import memory

TEMPLATE = "typedef float real; template <class T> __global__ void put(T *x, T value) { *x = value; }"
backends = pytest.mark.parametrize("backend", ["nvcc", "nvrtc"])


@standin.isolated
def test_the_arch_is_the_devices():
    standin.configure(capability=(8, 6))
    assert SourceModule(SAXPY).artifact.arch == build(SAXPY).arch == "sm_86"


@backends
@standin.isolated
def test_a_gpu_newer_than_the_toolkit_gets_ptx(backend):
    standin.configure(capability=(99, 0))
    for origin in ("compiled", "memory"):
        artifact = SourceModule(SAXPY + "//", backend=backend).artifact
        assert (artifact.target, artifact.arch[:9], artifact.origin) == ("ptx", "compute_1", origin)
    with pytest.raises(jitcache.ToolchainError, match="does not support sm_990"):
        build(SAXPY + "//", arch="sm_990", backend=backend)


@standin.isolated
def test_an_arch_newer_than_the_gpu_gets_a_warning():
    standin.configure(capability=(8, 0))
    with pytest.warns(UserWarning, match=r"sm_90, which is newer than the GPU \(sm_80\)"):
        SourceModule(SAXPY, arch=ARCH)


@standin.isolated
def test_a_rejected_cached_image_is_rebuilt_once(cache):
    build(store(1))
    standin.configure(refuse=200, refuse_times=1)
    assert SourceModule(store(1)).artifact.miss_reason == "the driver rejected the cached binary"
    standin.configure(refuse_times=1000)
    for source, tries in ((store(1), 2), (store(2), 1)):
        standin.calls()
        with pytest.raises(jitcache.Error) as caught:
            SourceModule(source)
        assert (caught.value.code, len(standin.calls("refuse"))) == (200, tries)


@backends
@standin.isolated
def test_templates_are_built_on_demand(backend, cache):
    module = pickle.loads(pickle.dumps(SourceModule(TEMPLATE, backend=backend, name_expressions=["put<float>"])))
    module.get_function("put<double>")(None, 3, block=1)
    assert standin.calls("launch")[0]["params"] == [bytes(8), struct.pack("d", 3)]
    assert module.get_function("put< double >").module is module.get_function("put<double>").module is not module
    assert module.get_function("put<real>").module is module
    memory.results.clear()
    assert SourceModule(TEMPLATE, backend=backend).get_function("put<double>").module.artifact.origin == "disk"
    with pytest.raises(CompileError, match=r"pot<int> is not among this module's kernels \(put<float>\)"):
        module.get_function("pot<int>")


@backends
@pytest.mark.parametrize(
    "variable",
    [
        "__device__ int count; __global__ void bump() { count++; }",
        "__device__ int count; __device__ int *where = &count;",
        "__device__ int counts[20000];\n#define count counts[1]",
        "template <class T> __device__ T cell;\n#define count cell<T>",
    ],
)
@standin.isolated
def test_an_instance_may_not_split_the_modules_state(variable, backend):
    source = variable + "\ntemplate <class T> __global__ void get(T *x) { *x = count; }"
    with pytest.raises(LogicError, match=r"its own copy of c.*name_expressions=\['get<int>'\]"):
        SourceModule(source, backend=backend, options="-w").get_function("get<int>")
    assert SourceModule(source, backend=backend, name_expressions=["get<int>"]).get_function("get<int>")


@standin.isolated
def test_cubs_constants_are_no_state():
    source = "#include <cub/block/block_reduce.cuh>\n__device__ const int table[] = {1, 2};\ntemplate <class T> __global__ void get(T *x) { *x = table[threadIdx.x]; }"
    assert SourceModule(source, backend="nvrtc").get_function("get<int>").kernel.name == "get<int>"


@standin.isolated
def test_load(tmp_path):
    image = fresh(SAXPY)
    for binary in (
        image,
        bytearray(image),
        write(tmp_path / "k.cubin", image),
        build(SAXPY, no_extern_c=True),
        fresh(SAXPY, phase="-ptx").decode(),
    ):
        load(binary).get_function("saxpy")(2, None, None, 5, block=1)
        assert standin.calls("launch")[0]["params"] == [struct.pack("f", 2), bytes(8), bytes(8), struct.pack("Q", 5)]
    for binary, message in (
        (image[:-100], "cut short"),
        (SAXPY.encode(), "SourceModule"),
        (build(SAXPY, target="ltoir"), r"link\(\)"),
    ):
        with pytest.raises(UsageError, match=message):
            load(binary)


@standin.isolated
def test_dynamic_modules(tmp_path):
    messages = []
    module = DynamicModule(
        link_options=[(driver.jit_option.MAX_REGISTERS, 32)],
        log_verbose=True,
        message_handler=lambda *m: messages.append(m),
    )
    module.add_source("__device__ int f(); __global__ void k(int *x, short n) { *x = f(); }")
    with pytest.raises(LogicError, match=r"call link\(\)"):
        module.get_function("k")
    with pytest.raises(LinkError, match="no input defines f"):
        module.link()
    ptx = write(
        tmp_path / "f.ptx", jitcache.compile("__device__ int f() { return 1; }", options="-rdc=true", target="ptx")
    )
    with pytest.raises(LinkError, match="added as cubin, but is ptx"):
        module.add_file(ptx, driver.jit_input_type.CUBIN)
    pickle.loads(pickle.dumps(module.add_file(ptx, driver.jit_input_type.PTX).link())).get_function("k")(
        None, 7, block=1
    )
    assert standin.calls("launch")[0]["params"] == [bytes(8), np.int16(7).tobytes()]
    assert [(ok, "registers" in info, "Undefined" in errors) for ok, info, errors in messages] == [
        (False, False, True),
        (True, True, False),
    ]


@backends
@standin.isolated
def test_cudadevrt_is_found(backend, tmp_path):
    source = "__global__ void child() {} __global__ void parent(int n) { child<<<1, n>>>(); }"
    assert (
        jitcache.DynamicSourceModule(source, backend=backend).get_function("parent").kernel.signature == "parent(int n)"
    )
    with pytest.raises(jitcache.ToolchainError, match=r"libcudadevrt\.a was not found in"):
        jitcache.DynamicSourceModule(source, backend=backend, cuda_libdir=tmp_path)


@standin.isolated
def test_a_dynamic_module_links_once():
    module = DynamicModule().add_source("__global__ void k() {}")
    assert (repr(module), module._repr_html_()) == ("<DynamicModule, not linked yet>", None)
    standin.configure(refuse=209)
    with pytest.raises(jitcache.ToolchainError):
        module.link()
    standin.configure(refuse=0)
    kernel = module.link().get_function("k")
    kernel(block=1)
    for action in (module.link, lambda: module.add_source(SAXPY), lambda: module.add_data(module.artifact, 0)):
        with pytest.raises(LogicError, match="linked already"):
            action()
    kernel(block=1)
    assert [call["call"] for call in standin.calls("launch", "unload")] == ["launch"] * 2


@backends
@standin.isolated
def test_an_instance_may_not_use_newer_headers(backend, tmp_path):
    write(tmp_path / "item.h", "struct Item { int a; };")
    source = '#include "item.h"\ntemplate <class T> __global__ void put(T *x, Item item) { *x = item.a; }'
    module = SourceModule(source, backend=backend, include_dirs=[tmp_path])
    assert module.get_function("put<int>").kernel.params[1].size == 4
    write(tmp_path / "item.h", "struct Item { int a, b; };")
    with pytest.raises(UsageError, match=r"put<float> would be built from other code.*Build the module again"):
        module.get_function("put<float>")
    assert module.get_function("put<int>")


@standin.isolated
def test_a_cached_instance_needs_no_compiler(cache, tmp_path):
    pickled = pickle.dumps(SourceModule(TEMPLATE))
    os.environ["JITCACHE_CACHE_DIR"] = str(tmp_path / "elsewhere")
    build(TEMPLATE, name_expressions=["put<int>"])
    os.environ["JITCACHE_REQUIRE_HIT"] = "1"
    with pytest.raises(jitcache.CacheMissError):
        build(TEMPLATE)
    assert pickle.loads(pickled).get_function("put<int>").kernel.name == "put<int>"


@standin.isolated
def test_a_missing_kernel_gets_a_hint_about_templates():
    with pytest.raises(LogicError, match=r"get_function\('pat<float>'\)"):
        SourceModule(TEMPLATE + SAXPY).get_function("pat")
    with pytest.raises(LogicError, match=r"name_expressions=\['put<float>'\]"):
        jitcache.DynamicSourceModule(TEMPLATE + SAXPY).get_function("put<float>")
    assert jitcache.DynamicSourceModule(TEMPLATE, name_expressions=["put<float>"]).get_function("put<float>")


def test_an_unlinked_module_says_so_and_hasattr_answers():
    module = DynamicModule(arch=ARCH)
    assert {name for name in dir(module) if not hasattr(module, name)} == {
        "_artifact",
        "_described",
        "artifact",
        "_module_loader",
        "ptx",
        "sass",
        "variables",
    }
    for use in (lambda: module.ptx, lambda: module.get_function("k"), module.load, lambda: pickle.dumps(module)):
        with pytest.raises(LogicError, match="not linked yet"):
            use()
    with pytest.raises(jitcache.ArgumentError, match="no keyword 'define'"):
        DynamicModule(define={"N": 1}).add_source(SAXPY)


def test_link_options_have_the_drivers_values():
    from cuda.bindings.driver import CUjit_option, CUjitInputType

    from jitcache.building.linking.jit_options import JitOption, to_flags
    from jitcache.modules import dynamic

    assert all(option == int(getattr(CUjit_option, f"CU_JIT_{option.name}")) for option in JitOption)
    options = {0: 40, 3: None, 7: 0, 9: 90, 11: 0, 13: 1, 14: 2}
    assert to_flags(options) == (["-maxrregcount=40", "-O0", "-lineinfo", "-Xptxas=-dlcm=ca"], 90)
    names = ("CUBIN", "PTX", "FATBINARY", "OBJECT", "LIBRARY", "NVVM")
    kinds = [dynamic._INPUT_KINDS[int(getattr(CUjitInputType, f"CU_JIT_INPUT_{name}"))] for name in names]
    assert kinds == ["cubin", "ptx", "fatbin", "object", "library", "ltoir"]


@standin.isolated
def test_a_subclass_sees_its_module_load_and_can_swap_its_artifact():
    class Counting(SourceModule):
        loads = 0

        def load(self):
            super().load()
            self.loads += 1

    module = Counting(store(1))
    assert module.loads == 1
    module.artifact = build(SAXPY)
    standin.calls()
    module.get_function("saxpy")(1.0, None, None, 0, block=1)
    assert [call["call"] for call in standin.calls("load", "launch")] == ["load", "launch"]


@standin.isolated
def test_any_spelling_of_lto_makes_a_source_take_part():
    module = DynamicModule().add_source(store(1), ["--dlink-time-opt"])
    assert module._inputs[0].target == "ltoir" and list(module.link().artifact.kernels) == ["k"]
