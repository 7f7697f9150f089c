# llama, common and mtmd are linked into our library, which uses their internals.
#
# Upstream's build writes their version files. We compile them ourselves, as one archive, without
# the command line, the downloader and the decoders of files.
set(BUILD_SHARED_LIBS OFF)
set(LLAMA_BUILD_COMMON ON)
set(LLAMA_BUILD_COMMIT ${pin_commit})
set(LLAMA_BUILD_NUMBER 0)
foreach(feature OPENSSL BUILD_UI USE_PREBUILT_UI SUBPROCESS ALL_WARNINGS)
  set(LLAMA_${feature} OFF)
endforeach()
add_subdirectory("${LLAMA_SOURCE}" "${CMAKE_BINARY_DIR}/llama" EXCLUDE_FROM_ALL)

set(src "${LLAMA_SOURCE}/src")
set(common "${LLAMA_SOURCE}/common")
set(mtmd "${LLAMA_SOURCE}/tools/mtmd")
find_package(Threads REQUIRED)
add_library(upstream STATIC "${CMAKE_BINARY_DIR}/llama/common/build-info.cpp")
target_include_directories(upstream
  PUBLIC "${common}" "${mtmd}" "${LLAMA_SOURCE}/include" "${LLAMA_SOURCE}/vendor"
  PRIVATE "${CMAKE_BINARY_DIR}/llama/src")
target_compile_features(upstream PUBLIC cxx_std_17)
target_compile_options(upstream PRIVATE -w)
target_link_libraries(upstream PUBLIC ggml Threads::Threads)

# Loops over cells, logits or pixels.
batch(upstream llama-frames -O3 "${src}" llama-batch llama-context llama-cparams llama-graph llama-hparams
  llama-impl llama-io llama-kv-cache llama-kv-cache-dsa* llama-kv-cache-iswa llama-kv-cache-msa llama-memory*
  llama-moe-cache llama-sampler)
batch(upstream mtmd-pixels -O3 "${mtmd}" mtmd-image)

# Text, for each request or token. DeepSeek's cache has a static name that llama-graph has too.
batch(upstream llama-tokens -O2 "${src}" llama-kv-cache-dsv4 llama-vocab unicode)
batch(upstream common-json -O2 "${common}" json)
batch(upstream common-text -O2 "${common}" jinja/lexer jinja/parser jinja/runtime jinja/string jinja/value
  chat chat-peg-parser json-schema peg-parser sampling trie unicode)

# Code that loads a model, that spends its time in ggml and the code above, or that we only link.
# GCC takes a quarter less time at -Og than at -O1.
batch(upstream llama-loading -Og "${src}" llama llama-adapter llama-arch llama-chat llama-grammar llama-mmap
  llama-model* llama-quant models/[g-l]*)
batch(upstream llama-models -Og "${src}" models/[a-fm-z]*)
batch(upstream common-rest -Og "${common}" chat-auto-parser-* chat-diff-analyzer common fit jinja/caps
  json-schema-to-grammar llguidance log ngram-* parsers/* reasoning-budget speculative chat-tts-norm)
batch(upstream mtmd-encoding -Og "${mtmd}" mtmd mtmd-subcontext)

# Tables, sound, and a projector's graph, which is built once for an image.
batch(upstream llama-tables -O0 "${src}" unicode-data)
batch(upstream mtmd-models -O0 "${mtmd}" mtmd-audio mtmd-graph mtmd-model models/*)
