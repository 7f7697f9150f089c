// What can be learnt of a model and a machine without loading any weights. Results are JSON.
#pragma once

#include <stddef.h>

// Reads the headers of a model's files, given as a JSON list. Writes them to `header_path` as one
// header, and returns where each tensor lies.
const char * sm_index(const char * paths, const char * header_path);

// Builds the model's graph from its header alone, and reports its layers, cuts and memory.
const char * sm_survey(const char * header_path, const char * options);

// How many bytes of weights this process's stages have read. Any thread may ask during a load.
size_t sm_weights_read(void);
