#include "watched_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <mutex>
#include <system_error>

#ifdef __linux__
#include <sys/inotify.h>
#endif

#ifdef __APPLE__
#define st_atim st_atimespec
#define st_mtim st_mtimespec
#endif

namespace stagemesh {

static std::mutex checking;

#ifdef __linux__

// One for the process: a user may have few, and closing one is slow.
static int inbox() {
    static const int descriptor = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    return descriptor;
}

static std::map<int, Notices> by_watch;

// The notice of a write follows it, so opening counts too.
static const Notices * subscribe(int file) {
    const std::string path  = "/proc/self/fd/" + std::to_string(file);
    const int         watch = inotify_add_watch(inbox(), path.c_str(), IN_OPEN | IN_MODIFY | IN_ATTRIB);
    return watch < 0 ? nullptr : &by_watch[watch];
}

// Returns how many notices have ever come.
static uint64_t take_notices() {
    static uint64_t count = 0;
    inotify_event   events[256];  // those of a file have no name, and so one size
    for (ssize_t bytes; (bytes = read(inbox(), events, sizeof events)) > 0;) {
        for (const inotify_event * event = events; event < events + bytes / sizeof *event; event++, count++) {
            if (event->mask & IN_Q_OVERFLOW) {
                for (auto & [watch, notices] : by_watch) {
                    notices.all++;
                }
                continue;
            }
            Notices & notices = by_watch[event->wd];
            notices.all++;
            notices.writes += bool(event->mask & IN_MODIFY);
            notices.attributes += bool(event->mask & IN_ATTRIB);
        }
    }
    return count;
}

// A read lease is granted only then. It is also refused for another user's file, and by NFS if it cannot tell.
static bool has_no_writer(int file) {
    fcntl(file, F_SETSIG, SIGURG);  // a writer that came just now would send SIGIO, which kills
    return fcntl(file, F_SETLEASE, F_RDLCK) == 0 && fcntl(file, F_SETLEASE, F_UNLCK) == 0;
}

#else

static const Notices * subscribe(int) {
    return nullptr;
}

static uint64_t take_notices() {
    return 0;
}

static bool has_no_writer(int) {
    return false;
}

#endif

static bool same(const timespec & one, const timespec & other) {
    return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

WatchedFiles::File::File(const std::string & file) : path(file), descriptor(open(file.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor < 0 || fstat(descriptor, &seen) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot open " + path);
    }
    if ((notices = subscribe(descriptor))) {
        take_notices();
        known = *notices;
    }
}

WatchedFiles::File::~File() {
    close(descriptor);
}

bool WatchedFiles::File::written() {
    const Notices before = known;
    known                = notices ? *notices : known;
    quiet                = notices && has_no_writer(descriptor);
    struct stat now;
    if (fstat(descriptor, &now) != 0 || now.st_size != seen.st_size || known.writes != before.writes) {
        return true;
    }
    // `touch` sets both times to one. A write through a mapping, which brings no notice, sets one.
    const bool touched = quiet && known.attributes != before.attributes && same(now.st_atim, now.st_mtim);
    if (!touched && !same(now.st_mtim, seen.st_mtim)) {
        return true;
    }
    seen = now;
    return false;
}

WatchedFiles::WatchedFiles(const std::set<std::string> & paths) {
    const std::lock_guard lock(checking);
    for (const std::string & path : paths) {
        files.emplace_back(path);
    }
}

void WatchedFiles::check() {
    const std::lock_guard lock(checking);
    if (const uint64_t count = take_notices(); failure.empty() && (count != known || !all_quiet)) {
        known     = count;
        all_quiet = true;
        for (File & file : files) {
            if (file.quiet && file.notices->all == file.known.all) {
                continue;
            }
            looks++;
            if (file.written()) {
                failure = file.path + " was written to while it was in use";
            }
            all_quiet &= file.quiet;
        }
    }
    if (!failure.empty()) {
        throw std::runtime_error(failure);
    }
}

}  // namespace stagemesh
