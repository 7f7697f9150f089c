// Which instruction set the kernels use. Products have the same bits on all of them.
#pragma once

#include <string>

namespace stagemesh::kernels {

// Within a family, from worst to best.
enum class Isa { none, neon, avx2, avx_vnni, avx512, avx512_vnni };

// The best that this CPU has, up to the cap.
Isa isa();

const char * name_of(Isa isa);

// An empty name lifts the cap. Throws for one that is not of this CPU's family.
void cap_isa(std::string name);

}  // namespace stagemesh::kernels
