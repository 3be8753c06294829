// Neighbouring elements that one instruction loads or stores.
#pragma once

namespace jitcache {

// A type that is loaded in one instruction.
template <int Bytes> struct Word { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// If N is more than 1, the N elements together must have 2, 4, 8 or 16 bytes.
template <class T, int N>
struct Pack {
    using Bits = typename Word<sizeof(T) * N>::type;
    T items[N];

    // Whether the elements at this address can go as one word.
    static __device__ bool fits(const T *address)
    {
        return sizeof(Bits) == sizeof(items) && (size_t)address % sizeof(Bits) == 0;
    }

    __device__ void load(const T *address)
    {
        Bits bits = *reinterpret_cast<const Bits *>(address);
        memcpy((void *)items, &bits, sizeof bits);
    }

    __device__ void store(T *address) const
    {
        Bits bits;
        memcpy(&bits, (const void *)items, sizeof bits);
        *reinterpret_cast<Bits *>(address) = bits;
    }
};

}  // namespace jitcache
