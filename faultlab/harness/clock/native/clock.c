/* Joins the run's clock, shifts what the clocks read, and keeps WAKE_SIGNAL deliverable. */
#include "clock.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <sys/times.h>

volatile struct shared *shared;

void *find_real(const char *name) {
    /* On x86-64, dlsym may answer with the version for the condition variables or timers of before 2004. */
    const char *version = strcmp(name, "pthread_cond_timedwait") == 0 ? "GLIBC_2.3.2"
                          : strcmp(name, "timer_settime") == 0        ? "GLIBC_2.3.3"
                                                                      : NULL;
    void *found = version ? dlvsym(RTLD_NEXT, name, version) : NULL;
    return found ? found : dlsym(RTLD_NEXT, name);
}

long real_syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*found)(long, ...);
    if (!found)
        found = find_real("syscall");
    return found(number, a, b, c, d, e, f);
}

/* The kernel is asked for the id each time, since a cached one would be wrong after a raw clone. */
static volatile struct slot *slot_of(long id_call) {
    static struct slot unseen; /* The harness does not skip a wait that it cannot see. */
    long id = real_syscall(id_call, 0, 0, 0, 0, 0, 0);
    return id < shared->slot_count ? &shared->slots[id] : &unseen;
}

volatile struct slot *thread_slot(void) { return slot_of(SYS_gettid); }

volatile struct slot *process_slot(void) { return slot_of(SYS_getpid); }

/* Clocks */

nanos offset(void) { return shared ? shared->offset : 0; }

/* CPU time is not shifted. The clocks of other processes' CPU time have negative ids. */
bool is_virtual(clockid_t clock) {
    return shared && clock >= 0 && clock != CLOCK_PROCESS_CPUTIME_ID && clock != CLOCK_THREAD_CPUTIME_ID;
}

WRAPPER(int, clock_gettime, clockid_t clock, struct timespec *time) {
    int result = REAL(clock_gettime)(clock, time);
    if (result == 0 && is_virtual(clock))
        *time = to_timespec(from_timespec(time) + offset());
    return result;
}

nanos now(clockid_t clock) {
    struct timespec time = {0, 0};
    wrapped_clock_gettime(clock, &time);
    return from_timespec(&time);
}

/* A condition variable or a timer does not tell its clock, but dates and uptimes are decades apart. */
clockid_t clock_near(const struct timespec *time) {
    bool is_date = is_valid(time) && from_timespec(time) > now(CLOCK_REALTIME) / 2 + now(CLOCK_MONOTONIC) / 2;
    return is_date ? CLOCK_REALTIME : CLOCK_MONOTONIC;
}

WRAPPER(int, gettimeofday, struct timeval *time, void *zone) {
    int result = REAL(gettimeofday)(time, zone);
    if (result == 0 && time)
        *time = to_timeval(from_timeval(time) + offset());
    return result;
}

WRAPPER(time_t, time, time_t *copy) {
    time_t seconds = now(CLOCK_REALTIME) / SECOND;
    if (copy)
        *copy = seconds;
    return seconds;
}

WRAPPER(int, timespec_get, struct timespec *time, int base) {
    int result = REAL(timespec_get)(time, base);
    if (result == TIME_UTC)
        *time = to_timespec(from_timespec(time) + offset());
    return result;
}

/* The result counts the ticks since some moment in the past. The fields are CPU times. */
WRAPPER(clock_t, times, struct tms *used) {
    clock_t ticks = REAL(times)(used);
    return ticks == (clock_t)-1 ? ticks : ticks + offset() / (SECOND / sysconf(_SC_CLK_TCK));
}

WRAPPER(int, sysinfo, struct sysinfo *info) {
    int result = REAL(sysinfo)(info);
    if (result == 0)
        info->uptime += offset() / SECOND;
    return result;
}

/* The signal. Programs block or reset all signals at once, and that must leave this one out. */

const sigset_t *without_wake_signal(const sigset_t *set, sigset_t *copy) {
    if (!shared || !set)
        return set;
    *copy = *set;
    sigdelset(copy, WAKE_SIGNAL);
    return copy;
}

WRAPPER(int, pthread_sigmask, int how, const sigset_t *set, sigset_t *old) {
    sigset_t copy;
    return REAL(pthread_sigmask)(how, without_wake_signal(set, &copy), old);
}

WRAPPER(int, sigprocmask, int how, const sigset_t *set, sigset_t *old) {
    sigset_t copy;
    return REAL(sigprocmask)(how, without_wake_signal(set, &copy), old);
}

WRAPPER(int, sigaction, int number, const struct sigaction *action, struct sigaction *old) {
    if (!shared || number != WAKE_SIGNAL)
        return REAL(sigaction)(number, action, old);
    if (old)
        *old = (struct sigaction){.sa_handler = SIG_DFL};
    return 0;
}

WRAPPER(sighandler_t, signal, int number, sighandler_t handler) {
    return shared && number == WAKE_SIGNAL ? SIG_DFL : REAL(signal)(number, handler);
}

/* Start-up */

static struct shared *map_memory(const char *path) {
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return NULL;
    int64_t magic = 0;
    void *memory = MAP_FAILED;
    if (pread(fd, &magic, sizeof magic, 0) == sizeof magic && magic == MAGIC) {
        size_t size = lseek(fd, 0, SEEK_END);
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (memory != MAP_FAILED)
            madvise(memory, size, MADV_DONTDUMP);
    }
    close(fd);
    return memory == MAP_FAILED ? NULL : memory;
}

/* An earlier process may have had this id. */
static void clear_slot(void) { *process_slot() = (struct slot){0}; }

__attribute__((constructor)) static void join_clock(void) {
    int saved_errno = errno;
    struct shared *memory = map_memory(getenv(MEMORY_VARIABLE));
    if (memory) {
        struct sigaction action = {.sa_handler = on_wake, .sa_flags = SA_RESTART | SA_ONSTACK};
        sigset_t only_wake;
        sigemptyset(&only_wake);
        sigaddset(&only_wake, WAKE_SIGNAL);
        wrapped_sigaction(WAKE_SIGNAL, &action, NULL);
        wrapped_pthread_sigmask(SIG_UNBLOCK, &only_wake, NULL);
        now(CLOCK_MONOTONIC); /* The handler reads the clock, and must not be the first: dlsym takes a lock. */
        shared = memory;
        thread_slot()->deadline = 0; /* An exec ends all waits, but keeps the alarm. */
        pthread_atfork(NULL, NULL, clear_slot);
    }
    errno = saved_errno;
}
