#include "kernels.h"

namespace stagemesh::kernels {

void install(bool) {}

bool multiplies(ggml_type) { return false; }

bool attends() { return false; }

}  // namespace stagemesh::kernels
