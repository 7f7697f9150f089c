// What the kernels on floats need before a target is chosen.
//
// They are written once, over vectors of `lanes` floats, and compiled for each instruction set by a
// floats_*.cpp, which defines the vectors. No sum runs across lanes in an order that depends on how
// many there are, so every instruction set gives the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>

#include "ggml.h"
#include "ops.h"
#include "target.h"
