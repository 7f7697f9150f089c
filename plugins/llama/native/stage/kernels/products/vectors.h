// The vector types, for `lanes` rows. Like formats.h and the other headers that build on it, this is
// included once for each instruction set, inside that one's target and an unnamed namespace.
#pragma once

using Longs = uint64_t __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Floats = float __attribute__((vector_size(4 * lanes)));
using Shorts = int16_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(4 * lanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * lanes)));

// An instruction set has either the first of these or the other two, as its `dots` says.
INLINE Words add_dot(Words sum, Words weights, Words x);
INLINE Shorts byte_products(Words weights, Words x);
INLINE Words short_products(Words a, Words b);

// Only AVX-512 has this. The table's size is 64 times a power of two.
template <int size> INLINE Halves look_up_halves(const uint16_t * table, Halves indices);

template <typename Value> INLINE Value load(const void * address) {
    Value value;
    memcpy(&value, address, sizeof value);
    return value;
}

INLINE Words splat(uint32_t value) {
    return value - Words{};
}

INLINE Floats splat_float(float value) {
    return value - Floats{};
}

INLINE Floats to_floats(Words signed_values) {
    return __builtin_convertvector((Ints) signed_values, Floats);
}
