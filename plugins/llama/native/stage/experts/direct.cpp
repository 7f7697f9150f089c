#include "direct.h"

#include "ggml.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace stagemesh {

DirectFile::DirectFile(const std::string & path, const Runs & runs) :
    path(path), runs(runs), descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor < 0) {
        throw std::system_error(errno, std::generic_category(), "cannot open " + path);
    }
#ifdef __APPLE__
    fcntl(descriptor, F_NOCACHE, 1);
#else
    cached = fcntl(descriptor, F_SETFL, O_DIRECT) != 0;
#endif
    size_t start = 0;
    for (const auto & [offset, bytes] : runs) {
        starts.push_back(start);
        start += bytes;
    }
}

DirectFile::~DirectFile() {
    close(descriptor);
}

// The last block may be cut short by the file's end.
void DirectFile::read_blocks(size_t offset, size_t bytes, char * to) const {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = pread(descriptor, to + done, GGML_PAD(bytes, BLOCK) - done, offset + done);
        if (got < 0 && errno != EINTR) {
            throw std::system_error(errno, std::generic_category(), "cannot read " + path);
        }
        done += std::max<ssize_t>(got, 0);
        if (got == 0 || (!cached && done < bytes && done % 512 != 0)) {
            throw std::runtime_error(path + " has been cut short, at byte " + std::to_string(offset + done));
        }
    }
#ifndef __APPLE__
    if (cached) {
        posix_fadvise(descriptor, offset, GGML_PAD(bytes, BLOCK), POSIX_FADV_DONTNEED);
    }
#endif
}

size_t DirectFile::run_of(size_t at) const {
    return std::upper_bound(starts.begin(), starts.end(), at) - starts.begin() - 1;
}

size_t DirectFile::lead(size_t at) const {
    return (runs[run_of(at)].first + at - starts[run_of(at)]) % BLOCK;
}

size_t DirectFile::buffer_bytes(size_t bytes) const {
    return GGML_PAD(bytes, BLOCK) + (runs[0].second < bytes ? 3 : 1) * BLOCK;
}

void DirectFile::read(size_t at, size_t bytes, char * buffer) const {
    size_t run   = run_of(at);
    char * first = buffer + lead(at);
    for (size_t done = 0; done < bytes; run++) {
        const size_t within = at + done - starts.at(run), offset = runs[run].first + within, skip = offset % BLOCK;
        const size_t length = std::min(bytes - done, runs[run].second - within);
        char *       to     = done ? buffer + GGML_PAD(first + done - buffer, BLOCK) : buffer;
        read_blocks(offset - skip, skip + length, to);
        if (done) {
            memmove(first + done, to + skip, length);
        }
        done += length;
    }
}

}  // namespace stagemesh
