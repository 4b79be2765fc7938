/* Preloaded, this delays every open and read of the files under SLOW_INPUT and SLOW_OUTPUT by SLOW_MICROSECONDS.
 * At exit it appends to SLOW_LOG how many calls it delayed, and how many bytes they read. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

static atomic_long calls, bytes;

static int is_under(const char *path, const char *variable) {
    const char *folder = getenv(variable);
    return folder && !strncmp(path, folder, strlen(folder));
}

static void delay(int descriptor, long count) {
    char link[32], path[4096] = "";
    int error = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && (is_under(path, "SLOW_INPUT") || is_under(path, "SLOW_OUTPUT"))) {
        usleep(atoi(getenv("SLOW_MICROSECONDS")));
        calls += 1;
        bytes += count > 0 ? count : 0;
    }
    errno = error;
}

#define REAL(name)            \
    static typeof(name) *real; \
    if (!real) real = dlsym(RTLD_NEXT, #name)

#define READ(name, parameters, arguments) \
    ssize_t name parameters {             \
        REAL(name);                       \
        ssize_t count = real arguments;   \
        delay(descriptor, count);         \
        return count;                     \
    }

READ(read, (int descriptor, void *data, size_t size), (descriptor, data, size))
READ(pread64, (int descriptor, void *data, size_t size, off64_t at), (descriptor, data, size, at))
READ(readv, (int descriptor, const struct iovec *parts, int n), (descriptor, parts, n))
READ(preadv64, (int descriptor, const struct iovec *parts, int n, off64_t at), (descriptor, parts, n, at))
READ(preadv64v2, (int descriptor, const struct iovec *parts, int n, off64_t at, int flags),
     (descriptor, parts, n, at, flags))

int open64(const char *path, int flags, ...) {
    REAL(open64);
    va_list rest;
    va_start(rest, flags);
    int descriptor = real(path, flags, (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0);
    va_end(rest);
    delay(descriptor, 0);
    return descriptor;
}

__attribute__((destructor)) static void report(void) {
    FILE *log = calls ? fopen(getenv("SLOW_LOG"), "a") : NULL;
    if (log) {
        fprintf(log, "%ld %ld\n", calls, bytes);
        fclose(log);
    }
}
