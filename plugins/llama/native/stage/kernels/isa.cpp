#include "isa.h"

#include <algorithm>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stagemesh::kernels {

#if defined(__x86_64__)

static constexpr Isa family[] = { Isa::none, Isa::avx2, Isa::avx_vnni, Isa::avx512, Isa::avx512_vnni };

static bool cpu_has(Isa isa) {
    __builtin_cpu_init();
    unsigned features = 0, other;
    switch (isa) {
        case Isa::avx2: return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
        case Isa::avx_vnni:  // older compilers have no name for it
            return cpu_has(Isa::avx2) && __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4;
        case Isa::avx512:
            return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl");
        case Isa::avx512_vnni: return cpu_has(Isa::avx512) && __builtin_cpu_supports("avx512vnni");
        default: return true;
    }
}

#elif defined(__aarch64__)

static constexpr Isa family[] = { Isa::none, Isa::neon };

static bool cpu_has([[maybe_unused]] Isa isa) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return isa == Isa::none || getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return isa == Isa::none;
#endif
}

#else

static constexpr Isa family[] = { Isa::none };

static bool cpu_has(Isa) {
    return true;
}

#endif

static Isa best_up_to(Isa cap) {
#ifdef BEST_ISA  // a build for one machine has no products for better CPUs
    cap = std::min(cap, Isa::BEST_ISA);
#endif
    return *std::find_if(std::rbegin(family), std::rend(family), [&](Isa isa) { return isa <= cap && cpu_has(isa); });
}

static Isa chosen = best_up_to(Isa::avx512_vnni);

Isa isa() {
    return chosen;
}

const char * name_of(Isa isa) {
    const char * const names[] = { "none", "neon", "avx2", "avx-vnni", "avx512", "avx512-vnni" };
    return names[(int) isa];
}

void cap_isa(std::string name) {
    const std::string given = name;
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return c == '_' ? '-' : tolower(c); });
    std::string known;
    for (Isa cap : family) {
        if (name == name_of(cap) || name.empty()) {
            chosen = best_up_to(name.empty() ? Isa::avx512_vnni : cap);
            return;
        }
        known += std::string(known.empty() ? "" : ", ") + name_of(cap);
    }
    throw std::runtime_error("STAGEMESH_ISA is '" + given + "', which this kind of CPU cannot have. Unset it, or use one of " +
                             known);
}

}  // namespace stagemesh::kernels
