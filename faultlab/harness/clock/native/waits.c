/* Timed waits. Each still gives the kernel its timeout, so that it ends on time if there is no jump. */
#include "clock.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <mqueue.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/select.h>

struct wait {
    nanos deadline; /* as in `struct slot` */
    nanos period;
    void *caller;
    nanos until; /* the deadline on the wait's own clock */
    /* The same in real time. After a signal, glibc hands this very struct to the kernel again. So the
     * handler can end a wait that never returns EINTR, as on a condition variable, by rewriting it. */
    struct timespec for_kernel;
};

/* It is not on the stack, where the handler would write to a dead frame after a longjmp out of a wait. */
static __thread struct wait current __attribute__((tls_model("initial-exec")));

static bool is_due(void) { return current.deadline && now(CLOCK_MONOTONIC) >= current.deadline; }

static void publish(nanos deadline) {
    volatile struct slot *slot = thread_slot();
    current.for_kernel = to_timespec(current.until - offset());
    slot->period = current.period;
    slot->caller = (int64_t)current.caller;
    slot->deadline = deadline;
}

/* A wait that is due is withdrawn here, as its thread may stay asleep: for a condition's mutex, say. */
void on_wake(int number) {
    (void)number;
    int saved_errno = errno;
    publish(is_due() ? 0 : current.deadline);
    errno = saved_errno;
}

/* Each `begin` returns the wait that this one interrupts, from a signal handler, for `end` to restore. */
static struct wait begin(nanos deadline, nanos period, nanos until, void *caller) {
    struct wait outer = current;
    current = (struct wait){deadline < NEVER ? deadline : NEVER, period, caller, until, {0, 0}};
    publish(current.deadline);
    return outer;
}

static struct wait begin_for(nanos period, void *caller) {
    nanos deadline = now(CLOCK_MONOTONIC) + period;
    return begin(deadline, period, deadline, caller);
}

static struct wait begin_until(clockid_t clock, const struct timespec *time, void *caller) {
    nanos until = from_timespec(time), before, own, after;
    int tries = 3; /* A thread that loses its core between the readings would publish a late deadline. */
    do {
        before = now(CLOCK_MONOTONIC);
        own = now(clock);
        after = now(CLOCK_MONOTONIC);
    } while (after - before > MILLISECOND / 10 && --tries);
    nanos period = until > own ? until - own : 0;
    return begin(until == NEVER ? NEVER : after + period, period, until, caller);
}

/* Returns how much of the wait was left. */
static nanos end(struct wait outer) {
    int saved_errno = errno;
    nanos left = current.deadline - now(CLOCK_MONOTONIC);
    current = outer;
    publish(current.deadline);
    errno = saved_errno;
    return left > 0 ? left : 0;
}

/* Ends the wait, and says whether a signal has interrupted it in place of its timeout. */
static bool end_timed_out(struct wait outer, long result) {
    return end(outer) == 0 && result < 0 && errno == EINTR;
}

/* Waits until a time, which go on after a signal */

#define WAIT_UNTIL(clock, caller, name, ...)                          \
    if (!is_virtual(clock) || !is_valid(time))                        \
        return REAL(name)(__VA_ARGS__, time);                         \
    struct wait outer = begin_until(clock, time, caller);             \
    __auto_type result = REAL(name)(__VA_ARGS__, &current.for_kernel); \
    end(outer);                                                       \
    return result

/* A wrong guess of the clock cannot end the wait early: `for_kernel` is right on either. */
WRAPPER(int, pthread_cond_timedwait, void *condition, void *mutex, const struct timespec *time) {
    clockid_t clock = clock_near(time);
    WAIT_UNTIL(clock, __builtin_return_address(0), pthread_cond_timedwait, condition, mutex);
}

WRAPPER(int, pthread_cond_clockwait, void *condition, void *mutex, clockid_t clock, const struct timespec *time) {
    WAIT_UNTIL(clock, NULL, pthread_cond_clockwait, condition, mutex, clock);
}

WRAPPER(int, cnd_timedwait, void *condition, void *mutex, const struct timespec *time) {
    WAIT_UNTIL(CLOCK_REALTIME, NULL, cnd_timedwait, condition, mutex);
}

WRAPPER(int, pthread_timedjoin_np, pthread_t thread, void **value, const struct timespec *time) {
    WAIT_UNTIL(CLOCK_REALTIME, NULL, pthread_timedjoin_np, thread, value);
}

WRAPPER(int, pthread_clockjoin_np, pthread_t thread, void **value, clockid_t clock, const struct timespec *time) {
    WAIT_UNTIL(clock, NULL, pthread_clockjoin_np, thread, value, clock);
}

#define TIMED_LOCK(name)                                          \
    WRAPPER(int, name, void *lock, const struct timespec *time) { \
        WAIT_UNTIL(CLOCK_REALTIME, NULL, name, lock);             \
    }
#define CLOCK_LOCK(name)                                                           \
    WRAPPER(int, name, void *lock, clockid_t clock, const struct timespec *time) { \
        WAIT_UNTIL(clock, NULL, name, lock, clock);                                \
    }

TIMED_LOCK(mtx_timedlock)
TIMED_LOCK(pthread_mutex_timedlock)
TIMED_LOCK(pthread_rwlock_timedrdlock)
TIMED_LOCK(pthread_rwlock_timedwrlock)
CLOCK_LOCK(pthread_mutex_clocklock)
CLOCK_LOCK(pthread_rwlock_clockrdlock)
CLOCK_LOCK(pthread_rwlock_clockwrlock)

/* Waits until a time, which fail with EINTR or ETIMEDOUT */

#define FAIL_AT(clock, name, ...)                                      \
    if (!is_virtual(clock) || !is_valid(time))                         \
        return REAL(name)(__VA_ARGS__, time);                          \
    struct wait outer = begin_until(clock, time, NULL);                \
    __auto_type result = REAL(name)(__VA_ARGS__, &current.for_kernel); \
    if (end_timed_out(outer, result))                                  \
        errno = ETIMEDOUT;                                             \
    return result

WRAPPER(int, sem_timedwait, sem_t *semaphore, const struct timespec *time) {
    FAIL_AT(CLOCK_REALTIME, sem_timedwait, semaphore);
}

WRAPPER(int, sem_clockwait, sem_t *semaphore, clockid_t clock, const struct timespec *time) {
    FAIL_AT(clock, sem_clockwait, semaphore, clock);
}

WRAPPER(int, mq_timedsend, mqd_t queue, const char *data, size_t size, unsigned priority,
        const struct timespec *time) {
    FAIL_AT(CLOCK_REALTIME, mq_timedsend, queue, data, size, priority);
}

WRAPPER(ssize_t, mq_timedreceive, mqd_t queue, char *data, size_t size, unsigned *priority,
        const struct timespec *time) {
    FAIL_AT(CLOCK_REALTIME, mq_timedreceive, queue, data, size, priority);
}

/* Sleeps */

int wrapped_clock_nanosleep(clockid_t, int, const struct timespec *, struct timespec *) __asm__("clock_nanosleep");

static int sleep_on(clockid_t clock, int flags, const struct timespec *time, struct timespec *rest, void *caller) {
    if (!is_virtual(clock) || !is_valid(time))
        return REAL(clock_nanosleep)(clock, flags, time, rest);
    bool is_absolute = flags & TIMER_ABSTIME;
    struct wait outer = is_absolute ? begin_until(clock, time, caller) : begin_for(from_timespec(time), caller);
    int error = REAL(clock_nanosleep)(clock, flags, is_absolute ? &current.for_kernel : time, NULL);
    nanos left = end(outer);
    if (error == EINTR && !left)
        return 0;
    if (error == EINTR && !is_absolute && rest)
        *rest = to_timespec(left);
    return error;
}

static int sleep_for(const struct timespec *time, struct timespec *rest, void *caller) {
    int error = sleep_on(CLOCK_MONOTONIC, 0, time, rest, caller);
    if (error)
        errno = error;
    return error ? -1 : 0;
}

WRAPPER(int, clock_nanosleep, clockid_t clock, int flags, const struct timespec *time, struct timespec *rest) {
    return sleep_on(clock, flags, time, rest, NULL);
}

WRAPPER(int, nanosleep, const struct timespec *time, struct timespec *rest) {
    return sleep_for(time, rest, __builtin_return_address(0));
}

WRAPPER(int, usleep, useconds_t microseconds) {
    struct timespec time = to_timespec((nanos)microseconds * 1000);
    return sleep_for(&time, NULL, NULL);
}

WRAPPER(unsigned, sleep, unsigned seconds) {
    struct timespec time = {seconds, 0}, rest = {0, 0};
    sleep_for(&time, &rest, NULL);
    return rest.tv_sec;
}

/* Waits for descriptors and signals */

static const struct timespec NO_TIME = {0, 0};

/* A wait without a timeout is published too. After SIGSTOP and SIGCONT, /proc no longer shows it as one. */
static nanos from_milliseconds(int timeout) { return timeout < 0 ? NEVER : timeout * MILLISECOND; }

WRAPPER(int, poll, struct pollfd *fds, nfds_t count, int timeout) {
    if (!shared || !timeout)
        return REAL(poll)(fds, count, timeout);
    struct wait outer = begin_for(from_milliseconds(timeout), NULL);
    int result = REAL(poll)(fds, count, timeout);
    return end_timed_out(outer, result) ? REAL(poll)(fds, count, 0) : result;
}

/* What _FORTIFY_SOURCE turns `poll` into. libc's is left to report an overflow. */
WRAPPER(int, __poll_chk, struct pollfd *fds, nfds_t count, int timeout, size_t size) {
    if (size / sizeof *fds < count)
        return REAL(__poll_chk)(fds, count, timeout, size);
    return wrapped_poll(fds, count, timeout);
}

WRAPPER(int, ppoll, struct pollfd *fds, nfds_t count, const struct timespec *time, const sigset_t *mask) {
    if (!shared || !is_valid(time))
        return REAL(ppoll)(fds, count, time, mask);
    sigset_t copy;
    struct wait outer = begin_for(from_timespec(time), NULL);
    int result = REAL(ppoll)(fds, count, time, without_wake_signal(mask, &copy));
    return end_timed_out(outer, result) ? REAL(ppoll)(fds, count, &NO_TIME, mask) : result;
}

WRAPPER(int, select, int count, fd_set *reads, fd_set *writes, fd_set *errors, struct timeval *time) {
    if (!shared || !time || time->tv_sec < 0 || time->tv_usec < 0)
        return REAL(select)(count, reads, writes, errors, time);
    struct wait outer = begin_for(from_timeval(time), NULL);
    int result = REAL(select)(count, reads, writes, errors, time);
    nanos left = end(outer);
    *time = to_timeval(left);
    return result < 0 && errno == EINTR && !left ? REAL(select)(count, reads, writes, errors, time) : result;
}

WRAPPER(int, pselect, int count, fd_set *reads, fd_set *writes, fd_set *errors, const struct timespec *time,
        const sigset_t *mask) {
    if (!shared || !is_valid(time))
        return REAL(pselect)(count, reads, writes, errors, time, mask);
    sigset_t copy;
    struct wait outer = begin_for(from_timespec(time), NULL);
    int result = REAL(pselect)(count, reads, writes, errors, time, without_wake_signal(mask, &copy));
    return end_timed_out(outer, result) ? REAL(pselect)(count, reads, writes, errors, &NO_TIME, mask) : result;
}

WRAPPER(int, epoll_pwait, int fd, struct epoll_event *events, int most, int timeout, const sigset_t *mask) {
    if (!shared || !timeout)
        return REAL(epoll_pwait)(fd, events, most, timeout, mask);
    sigset_t copy;
    struct wait outer = begin_for(from_milliseconds(timeout), NULL);
    int result = REAL(epoll_pwait)(fd, events, most, timeout, without_wake_signal(mask, &copy));
    if (end_timed_out(outer, result))
        result = REAL(epoll_pwait)(fd, events, most, 0, mask);
    if (result > 0)
        thread_slot()->wakes++;
    return result;
}

/* The harness knows gloo's loop by its thread's name, which older releases of torch do not set. */
static void name_gloo_loop(void *caller) {
    static const char gloo_loop[] = "gloo_tcp_loop";
    static __thread bool is_checked __attribute__((tls_model("initial-exec")));
    if (is_checked)
        return;
    is_checked = true;
    char name[16] = "";
    Dl_info found;
    prctl(PR_GET_NAME, name);
    if (strcmp(name, gloo_loop) && dladdr(caller, &found) && strstr(found.dli_fname, "libtorch_cpu"))
        prctl(PR_SET_NAME, gloo_loop);
}

WRAPPER(int, epoll_wait, int fd, struct epoll_event *events, int most, int timeout) {
    if (shared && most == 64 && timeout == 10) /* as gloo calls it */
        name_gloo_loop(__builtin_return_address(0));
    return wrapped_epoll_pwait(fd, events, most, timeout, NULL);
}

WRAPPER(int, sigtimedwait, const sigset_t *set, siginfo_t *info, const struct timespec *time) {
    if (!shared || !is_valid(time))
        return REAL(sigtimedwait)(set, info, time);
    sigset_t copy;
    struct wait outer = begin_for(from_timespec(time), NULL);
    int result = REAL(sigtimedwait)(without_wake_signal(set, &copy), info, time);
    if (end_timed_out(outer, result))
        errno = EAGAIN;
    return result;
}

/* Rust, Abseil and libstdc++ wait on a futex through `syscall`. */

static long futex(long address, long operation, long value, const struct timespec *time, long other, long bits) {
    long command = operation & FUTEX_CMD_MASK;
    if ((command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) || !is_valid(time))
        return real_syscall(SYS_futex, address, operation, value, (long)time, other, bits);
    struct wait outer;
    if (command == FUTEX_WAIT) {
        outer = begin_for(from_timespec(time), NULL);
    } else {
        outer = begin_until(operation & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC, time, NULL);
        time = &current.for_kernel;
    }
    long result = real_syscall(SYS_futex, address, operation, value, (long)time, other, bits);
    if (end_timed_out(outer, result))
        errno = ETIMEDOUT;
    return result;
}

WRAPPER(long, syscall, long number, ...) {
    long word[6];
    va_list words;
    va_start(words, number);
    for (int i = 0; i < 6; i++)
        word[i] = va_arg(words, long);
    va_end(words);
    if (shared && number == SYS_futex)
        return futex(word[0], (int)word[1], word[2], (struct timespec *)word[3], word[4], word[5]);
    if (shared && number == SYS_clock_gettime)
        return clock_gettime(word[0], (struct timespec *)word[1]);
    return real_syscall(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
