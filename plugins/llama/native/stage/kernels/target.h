// The library is built for any CPU of its family, so vector code stands between BEGIN_TARGET and
// END_TARGET, and runs only after a check of the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED PRAGMA(GCC unroll 16)

namespace stagemesh::kernels {

constexpr size_t cache_line = 64;

INLINE char * line_aligned(void * address) {
    return (char *) address + -(uintptr_t) address % cache_line;
}

}  // namespace stagemesh::kernels
