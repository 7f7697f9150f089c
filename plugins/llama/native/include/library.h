// The flat C interface is the headers of this folder. cffi reads them as they are, in name order,
// less their preprocessor lines.
//
// No exception crosses it. A function that fails returns false or NULL, and sm_error says why.
// A returned string stays valid until the same thread's next call.
#pragma once

const char * sm_error(void);

// Loads ggml's backends from this folder. Call it once, before anything else.
bool sm_init(const char * folder);

const char * sm_commit(void);

// Turns the window kernels off or on for the whole process, to compare them with upstream's.
bool sm_use_kernels(bool on);
