// A wired link for a node on loopback, as a library to preload. See cable.py.
//
// The kernel notes when each TCP segment was delivered, which on loopback is when it was sent. A read is held until
// its last byte would have crossed a cable, so what crossed while the reader computed is not waited for.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The file that CABLE names. A node and its stages' processes all map it, since a machine has one cable.
static struct {
    double          flight_ns, byte_ns;
    _Atomic int64_t reads, busy_until;
} * cable;

__attribute__((constructor)) static void plug_in(void) {
    const char * path = getenv("CABLE");
    const int    file = path ? open(path, O_RDWR) : -1;
    cable             = mmap(NULL, sizeof *cable, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (cable == MAP_FAILED) {
        perror("cannot map the file that CABLE names");
        _exit(1);
    }
    close(file);
}

static int64_t in_ns(const struct timespec * time) {
    return time->tv_sec * INT64_C(1000000000) + time->tv_nsec;
}

static void carry(int64_t sent, size_t bytes) {
    int64_t before = cable->busy_until, after;
    do {
        after = (sent > before ? sent : before) + (int64_t) (bytes * cable->byte_ns);
    } while (!atomic_compare_exchange_weak(&cable->busy_until, &before, after));
    cable->reads++;

    // A sleep would overshoot by about as much as the whole delay.
    const int64_t due = after + (int64_t) cable->flight_ns;
    for (struct timespec now; timespec_get(&now, TIME_UTC) && in_ns(&now) < due;) {
        sched_yield();
    }
}

// A connection that is accepted, or handed to a stage's process, keeps the option.
int socket(int family, int type, int protocol) {
    const int made = syscall(SYS_socket, family, type, protocol);
    if (made >= 0 && family == AF_INET) {
        setsockopt(made, SOL_SOCKET, SO_TIMESTAMPNS, &(int){ 1 }, sizeof(int));
    }
    return made;
}

ssize_t recv(int from, void * data, size_t most, int flags) {
    union {
        struct cmsghdr header;
        char           room[CMSG_SPACE(sizeof(struct timespec))];
    } note = { 0 };
    struct msghdr message = {
        .msg_iov = &(struct iovec){ data, most }, .msg_iovlen = 1, .msg_control = &note, .msg_controllen = sizeof note
    };
    const ssize_t got = recvmsg(from, &message, flags);
    if (got > 0 && note.header.cmsg_type == SCM_TIMESTAMPNS && !(flags & MSG_PEEK)) {
        struct timespec sent;
        memcpy(&sent, CMSG_DATA(&note.header), sizeof sent);
        carry(in_ns(&sent), got);
    }
    return got;
}

// OpenSSL and libuv read sockets as files.
ssize_t read(int from, void * data, size_t most) {
    const int     earlier = errno;
    const ssize_t got     = recv(from, data, most, 0);
    if (got >= 0 || errno != ENOTSOCK) {
        return got;
    }
    errno = earlier;
    return syscall(SYS_read, from, data, most);
}
