// Reads a tensor's bytes straight from its disk, so that the system's cache of files keeps what it has.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace stagemesh {

class DirectFile {
  public:
    using Runs = std::vector<std::pair<size_t, size_t>>;  // of bytes: each one's offset and length

    static constexpr size_t BLOCK = 4096;  // a direct read is of whole blocks, into aligned memory

    DirectFile(const std::string & path, const Runs & runs);
    DirectFile(const DirectFile &) = delete;
    ~DirectFile();

    // So many bytes of the runs, joined, from `at` on. It throws the cause if it fails.
    void read(size_t at, size_t bytes, char * buffer) const;

    // What that buffer must hold, and how far into it the bytes start.
    size_t buffer_bytes(size_t bytes) const;
    size_t lead(size_t at) const;

  private:
    size_t run_of(size_t at) const;
    void   read_blocks(size_t offset, size_t bytes, char * to) const;

    const std::string   path;
    const Runs          runs;
    std::vector<size_t> starts;  // of each run, among those joined
    int                 descriptor;
    bool                cached = false;  // its file system has no direct reads
};

}  // namespace stagemesh
