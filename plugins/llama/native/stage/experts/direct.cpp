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

const char * DirectFile::read(size_t at, size_t bytes, char * buffer) const {
    size_t run   = std::upper_bound(starts.begin(), starts.end(), at) - starts.begin() - 1;
    char * first = buffer + (runs[run].first + at - starts[run]) % BLOCK;
    for (size_t done = 0; done < bytes; run++) {
        const size_t within = at + done - starts.at(run), offset = runs[run].first + within, lead = offset % BLOCK;
        const size_t length = std::min(bytes - done, runs[run].second - within);
        char *       to     = done ? buffer + GGML_PAD(first + done - buffer, BLOCK) : buffer;
        read_blocks(offset - lead, lead + length, to);
        if (done) {
            memmove(first + done, to + lead, length);
        }
        done += length;
    }
    return first;
}

}  // namespace stagemesh
