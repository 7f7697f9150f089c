// This machine's devices. Results are JSON.
#pragma once

// Lists them, and starts none.
const char * sm_devices(void);

// Its free and total bytes.
const char * sm_device_memory(const char * name);

// Bytes of weights a second, on a matrix too large for any cache. With `lean`, on one of few bits
// that is small enough for the cache, so that only unpacking is timed.
const char * sm_device_speed(const char * name, int threads, bool lean);

// The names of the types of a model's matrices or, for NULL, of all that a file can have.
const char * sm_weight_types(const char * header_path);

// Writes a small random model of that type to `path`, and computes it on the device and with
// llama.cpp's own kernels on the CPU. Gives the largest relative error of the logits, or null.
const char * sm_device_test(const char * name, const char * type, const char * path);
