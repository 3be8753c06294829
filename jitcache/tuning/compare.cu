// Compares a kernel's outputs with the right ones, on the device. comparison.py launches these.

constexpr int MAX_RANK = 16;
enum Kind { UNSIGNED, SIGNED, IEEE, BFLOAT };

// Some numbers in memory. The strides are in bytes.
struct Numbers {
    char* data;
    long long shape[MAX_RANK], strides[MAX_RANK];
    int rank, kind, size;

    __device__ char* address(long long index) const {
        char* at = data;
        for (int axis = rank - 1; axis > 0; axis--) {
            at += index % shape[axis] * strides[axis];
            index /= shape[axis];
        }
        return at + index * strides[0];
    }

    __device__ unsigned long long bits(long long index) const {
        const char* at = address(index);
        if (size == 4 && (size_t)at % 4 == 0) return *(const unsigned*)at;
        unsigned long long found = 0;  // A field of a packed struct need not be aligned.
        for (int i = 0; i < size; i++) found |= (unsigned long long)(unsigned char)at[i] << 8 * i;
        return found;
    }

    __device__ double value(unsigned long long bits) const {
        if (kind == UNSIGNED) return bits;
        if (kind == SIGNED) return (long long)(bits << (64 - 8 * size)) >> (64 - 8 * size);
        if (size == 8) return __longlong_as_double(bits);
        if (size == 4 || kind == BFLOAT) return __uint_as_float(bits << (32 - 8 * size));
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)bits));
        return wide;
    }
};

// Adds the number of mismatches to found[0], and raises found[1] to `count` less the index of the first.
__global__ void compare(Numbers got, Numbers wanted, long long count, double rtol, double atol,
                        unsigned long long* found) {
    unsigned long long mismatches = 0, first = 0;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        unsigned long long got_bits = got.bits(i), wanted_bits = wanted.bits(i);
        if (got_bits == wanted_bits) continue;
        double a = got.value(got_bits), b = got.value(wanted_bits);
        bool is_close = isfinite(a) && isfinite(b) && fabs(a - b) <= atol + rtol * fabs(b);
        if (got.kind >= IEEE && (is_close || (isnan(a) && isnan(b)))) continue;
        if (!mismatches++) first = count - i;
    }
    if (mismatches) {
        atomicAdd(found, mismatches);
        atomicMax(found + 1, first);
    }
}

// Reads the numbers at some indexes.
__global__ void gather(Numbers numbers, const long long* indexes, double* values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) values[i] = numbers.value(numbers.bits(indexes[i]));
}

__global__ void clear(Numbers numbers, long long count) {
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        for (int byte = 0; byte < numbers.size; byte++) numbers.address(i)[byte] = 0;
}
