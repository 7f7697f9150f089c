// llama.cpp's own quantizer, for the importer.
#pragma once

// Writes the GGUF file `source` to `target` as `file_type`, which is a llama_ftype.
bool sm_quantize(const char * source, const char * target, int file_type);
