/* The kernel dates files in real time. Here each date gets the offset that held when it was given, so that
 * a heartbeat kept in a file is as old as the program's clock says. */
#include "clock.h"

#include <fcntl.h>
#include <sys/stat.h>

static nanos offset_at(nanos file_time) {
    int64_t low = 0, high = shared->jump_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (shared->jumps[middle].file_time <= file_time)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? shared->jumps[low - 1].offset : 0;
}

/* A date after the file's last change was set by the program, from its own clock, and is left alone. */
static struct timespec shifted(struct timespec date, struct timespec changed) {
    if (date.tv_sec < 0 || from_timespec(&date) > from_timespec(&changed))
        return date;
    return to_timespec(from_timespec(&date) + offset_at(from_timespec(&date)));
}

static int shift_dates(long result, struct stat *status) {
    if (result == 0 && offset()) {
        status->st_mtim = shifted(status->st_mtim, status->st_ctim);
        status->st_atim = shifted(status->st_atim, status->st_ctim);
        status->st_ctim = shifted(status->st_ctim, status->st_ctim);
    }
    return result;
}

/* These go straight to the kernel. Which of the names libc has depends on its version. */

static int stat_at(int folder, const char *path, struct stat *status, int flags) {
    return shift_dates(real_syscall(SYS_newfstatat, folder, (long)path, (long)status, flags, 0, 0), status);
}

static int stat_open(int fd, struct stat *status) {
    return shift_dates(real_syscall(SYS_fstat, fd, (long)status, 0, 0, 0, 0), status);
}

/* Each call has a second name with 64, and programs built for glibc before 2.33 use two more. */
#define STAT_CALL(name, old_name, call, ...)                                                       \
    WRAPPER(int, name, __VA_ARGS__) { return call; }                                               \
    WRAPPER(int, name##64, __VA_ARGS__) { return call; }                                           \
    WRAPPER(int, old_name, __attribute__((unused)) int version, __VA_ARGS__) { return call; }      \
    WRAPPER(int, old_name##64, __attribute__((unused)) int version, __VA_ARGS__) { return call; }

STAT_CALL(stat, __xstat, stat_at(AT_FDCWD, path, status, 0), const char *path, struct stat *status)
STAT_CALL(lstat, __lxstat, stat_at(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW), const char *path,
          struct stat *status)
STAT_CALL(fstat, __fxstat, stat_open(fd, status), int fd, struct stat *status)
STAT_CALL(fstatat, __fxstatat, stat_at(folder, path, status, flags), int folder, const char *path,
          struct stat *status, int flags)

static void shift_timestamp(struct statx_timestamp *stamp, struct statx_timestamp changed) {
    struct timespec date = shifted((struct timespec){stamp->tv_sec, stamp->tv_nsec},
                                   (struct timespec){changed.tv_sec, changed.tv_nsec});
    stamp->tv_sec = date.tv_sec;
    stamp->tv_nsec = date.tv_nsec;
}

WRAPPER(int, statx, int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    int result = REAL(statx)(folder, path, flags, mask, status);
    if (result == 0 && offset()) {
        shift_timestamp(&status->stx_mtime, status->stx_ctime);
        shift_timestamp(&status->stx_atime, status->stx_ctime);
        shift_timestamp(&status->stx_btime, status->stx_ctime);
        shift_timestamp(&status->stx_ctime, status->stx_ctime);
    }
    return result;
}
