// Tells whether the files that hold a stage's weights have been written to.
//
// A file's size and time of writing change before its bytes do, so a look at them after a frame
// vouches for that frame. A worker has hundreds of files, so on Linux those that nobody has open for
// writing are passed over until the kernel tells of something being done to them.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <list>
#include <set>
#include <string>

namespace stagemesh {

// How often the kernel has told of something being done to a file.
struct Notices {
    uint64_t all = 0, writes = 0, attributes = 0;
};

class WatchedFiles {
  public:
    explicit WatchedFiles(const std::set<std::string> & paths);

    // Throws if one has been written to, and always does from then on.
    void check();

    // How often it has asked the file system about a file.
    uint64_t looks = 0;

  private:
    struct File {
        explicit File(const std::string & path);
        File(const File &) = delete;
        ~File();

        bool written();

        const std::string path;
        const int         descriptor;  // which follows it through a move or a replacement
        const Notices *   notices = nullptr;
        Notices           known;
        struct stat       seen;
        bool              quiet = false;  // a notice will come before anybody can write to it
    };

    std::list<File> files;
    uint64_t        known     = 0;
    bool            all_quiet = false;
    std::string     failure;
};

}  // namespace stagemesh
