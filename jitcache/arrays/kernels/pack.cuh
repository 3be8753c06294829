// Neighbouring elements that one instruction loads or stores.
//
// No name in these headers is in capitals, since a user's options can define any such name as a macro.
#pragma once

namespace jitcache {

// A type that is loaded in one instruction.
template <int Bytes> struct Word { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// If Width is more than 1, the Width elements together must have 2, 4, 8 or 16 bytes.
template <class Item, int Width>
struct Pack {
    using Bits = typename Word<sizeof(Item) * Width>::type;
    Item items[Width];

    // Whether the elements at this address can go as one word.
    static __device__ bool fits(const Item *address)
    {
        return sizeof(Bits) == sizeof(items) && (size_t)address % sizeof(Bits) == 0;
    }

    __device__ void load(const Item *address)
    {
        Bits bits = *reinterpret_cast<const Bits *>(address);
        memcpy((void *)items, &bits, sizeof bits);
    }

    __device__ void store(Item *address) const
    {
        Bits bits;
        memcpy(&bits, (const void *)items, sizeof bits);
        *reinterpret_cast<Bits *>(address) = bits;
    }
};

}  // namespace jitcache
