// Runs one op on the CPU, so that tests can compare the window kernels with upstream's.
#pragma once

// Contiguous, with the innermost dimension first. An optional one is absent when `data` is NULL.
typedef struct {
    int32_t type;
    int64_t shape[4];
    void * data;
} sm_tensor;

// The instruction set that the kernels use.
const char * sm_isa(void);

// With `experts`, each token is multiplied by the matrices that it names. With `packed`, the weights
// are packed first, as a stage's are at load; their type must have a format.
bool sm_multiply(sm_tensor weights, sm_tensor input, sm_tensor experts, bool packed, int32_t threads, float * output);

// The shape of `q`, `k` and `v` is head size, heads, tokens or cells, slices.
bool sm_attend(sm_tensor q, sm_tensor k, sm_tensor v, sm_tensor mask, sm_tensor cells, sm_tensor sinks,
               float scale, float max_bias, float softcap, int32_t threads, float * output);

// One of the other ops that have a kernel, by ggml's name for it. The sources are in ggml's order.
// MUL_MAT is a Hadamard rotation, GLU is gpt-oss's, and TOP_K chooses a quarter of each row.
// ARGSORT descends, unless it is given a second source.
bool sm_apply(const char * name, const sm_tensor * sources, int32_t threads, float * output);
