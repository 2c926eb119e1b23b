/* The library behind `clock: virtual`. It is preloaded into every process of a run.
 *
 * Every clock reads as the real one plus an offset, which lies in memory shared with the harness. A thread
 * that begins a timed wait publishes its deadline there. When all threads sleep, the harness raises the
 * offset to the first deadline, and sends that thread WAKE_SIGNAL.
 */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

typedef int64_t nanos;

#define SECOND ((nanos)1000000000)
#define MILLISECOND ((nanos)1000000)

/* memory.py repeats what follows, up to `struct shared`. Deadlines are on the virtual CLOCK_MONOTONIC. */
#define MEMORY_VARIABLE "FAULTLAB_CLOCK"
#define MAGIC 0x6b636f6c63746c66
#define WAKE_SIGNAL (SIGRTMAX - 4)
#define NEVER ((nanos)1 << 62)
#define MOST_JUMPS (1 << 20)
#define SOCKET_FLAGS (1 << 20)

struct slot {
    /* Of the thread with this id. */
    nanos deadline; /* 0 outside a wait */
    nanos period;   /* how long the wait was to be */
    int64_t caller; /* the address that it returns to, for the calls that native code polls with */
    int64_t wakes;  /* how many waits on an epoll descriptor have ended before their deadline */
    /* Of the process with this id. */
    nanos alarm;        /* when the harness is to send SIGALRM */
    nanos itimer_until; /* the kernel keeps ITIMER_REAL until then, so time must not jump */
    nanos timer_until;  /* likewise for timer_create and timerfd */
    int64_t unused;
};

struct jump {
    nanos file_time; /* what the kernel has dated this or later was written after the jump */
    nanos offset;
};

struct shared {
    int64_t magic;
    int64_t slot_count;
    nanos offset;
    int64_t jump_count;
    int64_t alarms_set;
    int64_t unused[3];
    struct jump jumps[MOST_JUMPS];
    uint8_t has_timeout[SOCKET_FLAGS]; /* by a socket's inode, modulo the size */
    struct slot slots[];
};

/* NULL outside a run, where every wrapper only passes its call on. */
extern volatile struct shared *shared;

/* Defines the function that programs get in place of libc's. The C name differs from the symbol, because
 * libc's headers define some of these names as macros or inline functions. */
#define WRAPPER(type, name, ...)                                                              \
    __attribute__((visibility("default"))) type wrapped_##name(__VA_ARGS__) __asm__(#name); \
    type wrapped_##name(__VA_ARGS__)

/* libc's own function, for use inside or below its wrapper. */
#define REAL(name)                                  \
    ({                                              \
        static __typeof__(wrapped_##name) *found;   \
        found ? found : (found = find_real(#name)); \
    })

void *find_real(const char *name);
long real_syscall(long number, long a, long b, long c, long d, long e, long f);

nanos offset(void);
nanos now(clockid_t clock);
bool is_virtual(clockid_t clock);
clockid_t clock_near(const struct timespec *time);
volatile struct slot *thread_slot(void);
volatile struct slot *process_slot(void);
void on_wake(int number);
const sigset_t *without_wake_signal(const sigset_t *set, sigset_t *copy);

static inline bool is_valid(const struct timespec *time) {
    return time && time->tv_sec >= 0 && time->tv_nsec >= 0 && time->tv_nsec < SECOND;
}

static inline nanos from_timespec(const struct timespec *time) {
    return time->tv_sec >= NEVER / SECOND ? NEVER : time->tv_sec * SECOND + time->tv_nsec;
}

static inline nanos from_timeval(const struct timeval *time) {
    return from_timespec(&(struct timespec){time->tv_sec, time->tv_usec * 1000});
}

static inline struct timespec to_timespec(nanos time) {
    return time < 0 ? (struct timespec){0, 0} : (struct timespec){time / SECOND, time % SECOND};
}

static inline struct timeval to_timeval(nanos time) {
    struct timespec exact = to_timespec(time);
    return (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
}
