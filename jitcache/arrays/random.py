"""Random numbers, from the generators of cuRAND's device API. Each thread has a generator of its own."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jitcache.arrays import curand, reductions
from jitcache.arrays.base import DType, as_array, current_device, new_array, new_result
from jitcache.arrays.creation import to_gpu
from jitcache.arrays.curand import direction_vector_set
from jitcache.arrays.dtypes import dtype_to_ctype
from jitcache.arrays.gpuarray import GPUArray
from jitcache.arrays.kernels.elementwise import elementwise_source
from jitcache.arrays.kernels.operation import contiguous, copy_into
from jitcache.errors import ArgumentError, UnsupportedError, UsageError
from jitcache.runtime.cuda.api import count_of
from jitcache.runtime.cuda.attributes import fixed_attribute
from jitcache.runtime.cuda.capture import refuse_in_graph
from jitcache.runtime.cuda.stream import handle_of, is_capturing
from jitcache.runtime.interop.layout import new_layout
from jitcache.runtime.memory.default_pool import default_pool

if TYPE_CHECKING:
    from jitcache.modules.function import Function

_BLOCK, _MOST_BLOCKS = 256, 8192
_INTEGERS = ("int32", "uint32")
# cuRAND's Poisson numbers have 32 bits. Those for this mean stay 75 standard deviations below 2**32.
_MOST_32_BIT_MEAN = 4.29e9
# The largest mean that NumPy takes is about this too.
_MOST_MEAN = 9.2e18


@functools.lru_cache(maxsize=256)
def _kernel(name: str, parameters: str, operation: str, before: str, after: str, device: int) -> Function:
    source = elementwise_source(name, parameters, operation, before=before, after=after)
    function: Function = curand.build_with_curand(source).get_function(name)
    return function


@functools.lru_cache(maxsize=256)  # A dtype's name is slow to read.
def _check_dtype(dtype: DType, what: str, allowed: tuple[str, ...]) -> None:
    if dtype.name not in allowed or not dtype.isnative:
        raise UnsupportedError(f"{what} can be of {', '.join(allowed)}, but not of {dtype}. Convert them with astype()")


@functools.cache
def _rand_kernel(dtype: DType, device: int) -> Function:
    _check_dtype(dtype, "random numbers", ("float32", "float64", *_INTEGERS))
    value = {
        "float32": "(curand(&state) >> 8) * 0x1p-24f",
        "float64": "[&] { double x = curand(&state); return (x + (curand(&state) >> 11) * 0x1p-21) * 0x1p-32; }()",
    }.get(dtype.name, "curand(&state)")
    start = "curandStatePhilox4_32_10_t state; curand_init(seed, i, 0, &state)"
    parameters = f"{dtype_to_ctype(dtype)} *data, size_t seed"
    return _kernel("curandom_rand", parameters, f"data[i] = {value}", start, "", device)


def rand(shape: Any, dtype: Any = np.float32, stream: Any = None) -> GPUArray:
    """Return a new array of `shape`, filled on `stream` by cuRAND's Philox. NumPy's global generator gives the seed.

    With the `dtype` float32 or float64, the numbers are uniform in [0, 1). With int32 or uint32, all bits are random.
    """
    refuse_in_graph(
        "rand", "Each replay would give the same numbers, so use a generator that was made before the block"
    )
    pool, layout = default_pool(), new_layout(shape, dtype)
    function = _rand_kernel(layout.dtype, pool.device)
    result: GPUArray = new_result(layout, None, pool, stream)
    result._write_on(stream)
    # Each thread has a sequence of its own, so the number of threads decides which numbers a seed gives.
    threads = min(-(-result.size // 4), _BLOCK * _MOST_BLOCKS)
    block = min(-(-threads // 32) * 32, _BLOCK) or 1
    seed = int(np.random.randint(1 << 63, dtype=np.int64))
    function(result, seed, result.size, block=block, threads=threads, stream=stream)
    return result


def _stateful_kernel(state_type: str, device: int, parameters: str, operation: str) -> Callable[..., None]:
    """What launches the kernel that runs `operation` for each `i`, with its thread's `state`."""
    before = f"auto &kept = (({state_type} *)states)[i]; auto state = kept"
    return _kernel("curandom", f"void *states, {parameters}", operation, before, "kept = state", device)._queue()


@functools.lru_cache(maxsize=256)
def _fill_kernel(
    state_type: str, device: int, dtype: DType, value: str, in_pairs: bool, *numbers: str
) -> Callable[..., None]:
    parameters = ", ".join([f"{dtype_to_ctype(dtype)} *data", *(f"double {name}" for name in numbers)])
    pair = f"auto pair = {value}; data[2 * i] = pair.x; data[2 * i + 1] = pair.y"
    return _stateful_kernel(state_type, device, parameters, pair if in_pairs else f"data[i] = {value}")


@functools.cache
def _uniform(dtype: DType, bits: int) -> str:
    """The C++ for a uniform number, from a generator of so many bits."""
    wide = ("int64", "uint64") if bits == 64 else ()
    _check_dtype(dtype, "uniform numbers", ("float32", "float64", *_INTEGERS, *wide))
    function = {"float32": "curand_uniform", "float64": "curand_uniform_double"}.get(dtype.name, "curand")
    shift = " >> 32" if wide and dtype.name in _INTEGERS else ""  # A Sobol number's low bits change last.
    return f"{function}(&state){shift}"


@functools.cache
def _normal(function: str, dtype: DType, in_pairs: bool, *numbers: str) -> str:
    """The C++ for a normal or log-normal number, or for a pair of them."""
    _check_dtype(dtype, "normal numbers", ("float32", "float64"))
    name = function + ("2" if in_pairs else "") + ("_double" if dtype == np.float64 else "")
    return f"{name}({', '.join(['&state', *numbers])})"


def seed_getter_uniform(n: int) -> GPUArray:
    """Return one random int32, repeated `n` times, as the seeds of a generator. `random.seed` makes it repeat."""
    return GPUArray(n, np.int32).fill(random.randrange(1 << 31))


def seed_getter_unique(n: int) -> GPUArray:
    """Return `n` random int32, as the seeds of a generator. `np.random.seed` makes them repeat."""
    return to_gpu(np.random.randint(0, (1 << 31) - 1, n).astype(np.int32))


class _Generator:
    """A state for each of `block_count * generators_per_block` threads. Thread `i % count` draws element `i`."""

    #: The name of cuRAND's type of state.
    state_type: ClassVar[str]
    generator_bits: ClassVar[int] = 32
    #: Whether normal numbers come in pairs.
    has_box_muller: ClassVar[bool] = False
    #: How many generators each multiprocessor has.
    generators_per_block = 1024

    def __init__(self) -> None:
        refuse_in_graph("making a generator", "Each replay would seed it again, so make it before the block")
        self._device = current_device()
        #: The number of multiprocessors.
        self.block_count = fixed_attribute(self._device, "MULTIPROCESSOR_COUNT")
        self._count = self.block_count * self.generators_per_block

    @property
    def state(self) -> Any:
        """The allocation that holds the states, which a kernel of your own can use."""
        return self._states.gpudata

    def _start(self, parameters: str, arguments: str, args: list[GPUArray], offset: int) -> None:
        """Allocate the states, and call `curand_init` for each with these `arguments` first."""
        source = elementwise_source(
            "curandom_init",
            f"{parameters}, size_t offset, void *states",
            f"State state; curand_init({arguments}, offset, &state); ((State *)states)[i] = state",
            preamble=f"using State = {self.state_type}; __device__ char state_size[sizeof(State)];",
        )
        module = curand.build_with_curand(source)
        self._states = GPUArray(self._count * module.get_global("state_size")[1], np.uint8)
        function = module.get_function("curandom_init")
        function(*args, count_of(offset, "offset"), self._states, self._count, block=_BLOCK, threads=self._count)

    def _run(self, launch: Callable[..., None], args: Sequence[Any], count: int, stream: Any) -> None:
        """Run a `_stateful_kernel` for `count` values of `i`."""
        if stream is not None:
            self._states._write_on(stream)
        launch(-(-min(count, self._count) // _BLOCK), _BLOCK, stream, self._states, *args, count)

    def _fill(self, data: Any, value: str, numbers: dict[str, float], stream: Any, in_pairs: bool = False) -> None:
        """Set each element of `data` to `value`, which may use the `numbers` by their names."""
        target = as_array(data, is_written=True)
        array, layout = contiguous(target, stream), target._layout
        function = _fill_kernel(self.state_type, self._device, layout.dtype, value, in_pairs, *numbers)
        if stream is not None:
            array._write_on(stream)
        self._run(function, (array, *numbers.values()), layout.size // 2 if in_pairs else layout.size, stream)
        if array is not target:
            copy_into(target, array, stream)

    def _fill_normal(self, data: Any, function: str, numbers: dict[str, float], stream: Any) -> None:
        layout = as_array(data)._layout
        in_pairs = self.has_box_muller and layout.size % 2 == 0
        self._fill(data, _normal(function, layout.dtype, in_pairs, *numbers), numbers, stream, in_pairs)

    def fill_uniform(self, data: Any, stream: Any = None) -> None:
        """Fill the device array `data` on `stream`: floats with numbers in (0, 1], and integers with random bits.

        Raises `UnsupportedError` unless it is of float32, float64, or integers of 32 bits or of the generator's bits.
        """
        self._fill(data, _uniform(as_array(data)._layout.dtype, self.generator_bits), {}, stream)

    def fill_normal(self, data: Any, stream: Any = None) -> None:
        """Fill `data`, a device array of float32 or float64, with standard normal numbers, on `stream`."""
        self._fill_normal(data, "curand_normal", {}, stream)

    def fill_log_normal(self, data: Any, mean: float, stddev: float, stream: Any = None) -> None:
        """Like `fill_normal(data, stream)`, but the numbers' logarithms are normal, with that `mean` and `stddev`."""
        self._fill_normal(data, "curand_log_normal", {"mean": mean, "stddev": stddev}, stream)

    def fill_poisson(self, data: Any, lambda_value: float | None = None, stream: Any = None) -> None:
        """Fill `data`, a device array of uint32, float32 or float64, with Poisson numbers, on `stream`.

        Their mean is `lambda_value`. If that is None, each element's own value is the mean of its replacement.
        Raises `UsageError` for a mean that is negative or above 9.2e18, or for uint32, above 4.29e9.
        """
        array = as_array(data)
        _check_dtype(array.dtype, "Poisson numbers", ("uint32", "float32", "float64"))
        mean, numbers = ("data[i]", {}) if lambda_value is None else ("mean", {"mean": lambda_value})
        value = f"curand_poisson(&state, {mean})"
        if lambda_value is None and array.dtype.kind == "u" and array.size and not is_capturing(handle_of(stream)):
            lambda_value = reductions.max(array, stream).item()
        if lambda_value is not None and not 0 <= lambda_value <= _MOST_MEAN:
            raise UsageError(f"a Poisson mean cannot be negative or above {_MOST_MEAN:g}, but it is {lambda_value}")
        is_large = lambda_value is not None and lambda_value > _MOST_32_BIT_MEAN
        if is_large and array.dtype.kind == "u":
            raise UsageError(f"Poisson numbers with a mean of {lambda_value:g} may not fit in uint32. Use float64")
        if is_large or (lambda_value is None and array.dtype.kind == "f"):
            # For such a mean, the skewness is below 2e-5, so this is the normal distribution. A bad mean gives NaN.
            normal = f"rint({mean} + sqrt((double){mean}) * curand_normal_double(&state))"
            value = f"{mean} >= 0 && {mean} <= {_MOST_32_BIT_MEAN} ? {value} : {normal}"
        self._fill(data, value, numbers, stream)

    def gen_uniform(self, shape: Any, dtype: Any, stream: Any = None) -> GPUArray:
        """Return a new array of `shape` and `dtype` that `fill_uniform` fills on `stream`."""
        return _filled(shape, dtype, self.fill_uniform, stream)

    def gen_normal(self, shape: Any, dtype: Any, stream: Any = None) -> GPUArray:
        """Return a new array of `shape` and `dtype` that `fill_normal` fills on `stream`."""
        return _filled(shape, dtype, self.fill_normal, stream)

    def gen_log_normal(self, shape: Any, dtype: Any, mean: float, stddev: float, stream: Any = None) -> GPUArray:
        """Return a new array of `shape` and `dtype` that `fill_log_normal` fills with `mean`, `stddev` and `stream`."""
        return _filled(shape, dtype, self.fill_log_normal, mean, stddev, stream)

    def gen_poisson(self, shape: Any, dtype: Any, lambda_value: float, stream: Any = None) -> GPUArray:
        """Return a new array of `shape` and `dtype` that `fill_poisson` fills with `lambda_value` on `stream`."""
        if lambda_value is None:
            raise ArgumentError("a new array holds no means, so lambda_value must be a number")
        return _filled(shape, dtype, self.fill_poisson, lambda_value, stream)

    def _skip(self, function: str, count: Any, stream: Any) -> None:
        cast = "(unsigned)" if self.generator_bits == 32 and not self.has_box_muller else "(unsigned long long)"
        if not isinstance(count, GPUArray):
            parameter, step, count = "size_t count", "count", count_of(count, "i")
        elif count.dtype.kind in "iu" and count.size == self._count:
            parameter, step, count = (
                f"const {dtype_to_ctype(count.dtype)} *counts",
                "counts[i]",
                contiguous(count, stream),
            )
        else:
            raise UsageError(f"i must hold {self._count:,} integers, but it holds {count.size:,} of {count.dtype}")
        kernel = _stateful_kernel(self.state_type, self._device, parameter, f"{function}({cast}{step}, &state)")
        self._run(kernel, (count,), self._count, stream)

    def call_skip_ahead(self, i: int, stream: Any = None) -> None:
        """Make every thread's generator skip `i` numbers, on `stream`."""
        self._skip("skipahead", i, stream)

    def call_skip_ahead_array(self, i: Any, stream: Any = None) -> None:
        """Like `call_skip_ahead` on `stream`, but `i` is a device array with an integer for each generator."""
        self._skip("skipahead", as_array(i), stream)

    def _checked(self, array: Any, what: str, dtype: str, *row: int) -> GPUArray:
        shape = (self._count, *row)
        if not (isinstance(array, GPUArray) and array.dtype == dtype and array.shape == shape):
            got = f"{array.shape} of {array.dtype}" if isinstance(array, GPUArray) else type(array).__name__
            raise ArgumentError(f"{what} must be a GPUArray of {dtype} with the shape {shape}, but it is {got}")
        checked: GPUArray = contiguous(array, order="C")
        return checked


def _filled(shape: Any, dtype: Any, fill: Callable[..., None], *args: Any) -> GPUArray:
    """A new array after `fill(array, *args)`. The last of `args` is the stream."""
    result: GPUArray = new_array(shape, dtype, stream=args[-1])
    fill(result, *args)
    return result


class _PseudorandomGenerator(_Generator):
    has_box_muller = True

    def __init__(self, seed_getter: Callable[[int], GPUArray] | None = None, offset: int = 0) -> None:
        super().__init__()
        seeds = self._checked((seed_getter or seed_getter_unique)(self._count), "the seeds", "int32")
        self._start("const unsigned *seeds", "seeds[i], i", [seeds], offset)

    def call_skip_ahead_sequence(self, i: int, stream: Any = None) -> None:
        """Make every thread's generator skip `i` of cuRAND's sequences, on `stream`."""
        self._skip("skipahead_sequence", i, stream)

    def call_skip_ahead_sequence_array(self, i: Any, stream: Any = None) -> None:
        """Like `call_skip_ahead_sequence` on `stream`, but `i` is a device array with an integer for each generator."""
        self._skip("skipahead_sequence", as_array(i), stream)


class XORWOWRandomNumberGenerator(_PseudorandomGenerator):
    """Pseudorandom numbers from cuRAND's XORWOW, in the current context.

    Args:
        seed_getter: Takes the number of generators, and returns a `GPUArray` with an int32 seed for each. The default
            is `seed_getter_unique`.
        offset: How many numbers each generator skips first.

    Raises:
        ToolchainError: cuRAND is not installed.
    """

    state_type = "curandStateXORWOW"


class MRG32k3aRandomNumberGenerator(_PseudorandomGenerator):
    """Pseudorandom numbers from cuRAND's MRG32k3a. The parameters are those of `XORWOWRandomNumberGenerator`."""

    state_type = "curandStateMRG32k3a"

    def call_skip_ahead_subsequence(self, i: int, stream: Any = None) -> None:
        """Make every thread's generator skip `i` of cuRAND's subsequences, on `stream`."""
        self._skip("skipahead_subsequence", i, stream)

    def call_skip_ahead_subsequence_array(self, i: Any, stream: Any = None) -> None:
        """Like `call_skip_ahead_subsequence` on `stream`, but `i` has an integer for each generator."""
        self._skip("skipahead_subsequence", as_array(i), stream)


class _SobolGenerator(_Generator):
    def __init__(self, dir_vector: GPUArray | None = None, offset: int = 0) -> None:
        super().__init__()
        bits, word = self.generator_bits, "unsigned long long" if self.generator_bits == 64 else "unsigned"
        scramble = self._scramble_constants()
        if dir_vector is None:
            kind = direction_vector_set[f"{'SCRAMBLED_' if scramble else ''}VECTOR_{bits}"]
            dir_vector = curand.generate_direction_vectors(self._count, kind)
        vectors = self._checked(dir_vector, "dir_vector", f"uint{bits}", bits)
        parameters, arguments = f"{word} *vectors", f"vectors + {bits} * i"
        if scramble:
            parameters, arguments = f"{parameters}, const {word} *scramble", f"{arguments}, scramble[i]"
        self._start(parameters, arguments, [vectors, *scramble], offset)

    def _scramble_constants(self) -> list[GPUArray]:
        return []


class _ScrambledSobolGenerator(_SobolGenerator):
    def __init__(
        self, dir_vector: GPUArray | None = None, scramble_vector: GPUArray | None = None, offset: int = 0
    ) -> None:
        self._scramble_vector = scramble_vector
        super().__init__(dir_vector, offset)

    def _scramble_constants(self) -> list[GPUArray]:
        constants, bits = self._scramble_vector, self.generator_bits
        if constants is None:
            constants = getattr(curand, f"generate_scramble_constants{bits}")(self._count)
        return [self._checked(constants, "scramble_vector", f"uint{bits}")]


class Sobol32RandomNumberGenerator(_SobolGenerator):
    """Quasirandom numbers from cuRAND's Sobol sequence of 32 bits. Each thread's generator is one dimension.

    Args:
        dir_vector: A `GPUArray` with a row of direction numbers for each generator. The default is cuRAND's.
        offset: How many points of the sequence to skip first.

    Raises:
        ToolchainError: cuRAND is not installed.
    """

    state_type = "curandStateSobol32"


class Sobol64RandomNumberGenerator(_SobolGenerator):
    """The Sobol sequence of 64 bits. The parameters are those of `Sobol32RandomNumberGenerator`."""

    state_type, generator_bits = "curandStateSobol64", 64


class ScrambledSobol32RandomNumberGenerator(_ScrambledSobolGenerator):
    """The scrambled Sobol sequence of 32 bits. `scramble_vector` has a constant for each generator, or is None.

    The other parameters are those of `Sobol32RandomNumberGenerator`.
    """

    state_type = "curandStateScrambledSobol32"


class ScrambledSobol64RandomNumberGenerator(_ScrambledSobolGenerator):
    """The scrambled sequence of 64 bits. The parameters are those of `ScrambledSobol32RandomNumberGenerator`."""

    state_type, generator_bits = "curandStateScrambledSobol64", 64
