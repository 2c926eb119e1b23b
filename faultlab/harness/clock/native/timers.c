/* Timers that run while no thread waits for them. The harness keeps alarms. The kernel keeps the others,
 * and time does not jump while one of those may be running. */
#include "clock.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>

/* The harness learns of a new alarm within a few hundredths of a second, too late for a shorter one. */
#define SHORTEST_ALARM (100 * MILLISECOND)

static nanos running_until(nanos period, bool repeats) {
    if (!period)
        return 0;
    return repeats ? NEVER : now(CLOCK_MONOTONIC) + period + MILLISECOND;
}

WRAPPER(int, getitimer, int which, struct itimerval *value) {
    int result = REAL(getitimer)(which, value);
    if (result == 0 && shared && which == ITIMER_REAL && process_slot()->alarm)
        value->it_value = to_timeval(process_slot()->alarm - now(CLOCK_MONOTONIC));
    return result;
}

/* The harness sends SIGALRM itself. Were it raised in the handler of WAKE_SIGNAL, it would not interrupt
 * the call that the thread is blocked in. */
WRAPPER(int, setitimer, int which, const struct itimerval *value, struct itimerval *old) {
    if (!shared || which != ITIMER_REAL || !value)
        return REAL(setitimer)(which, value, old);
    nanos period = from_timeval(&value->it_value);
    bool repeats = timerisset(&value->it_interval);
    bool is_alarm = period >= SHORTEST_ALARM && !repeats;
    int result = REAL(setitimer)(which, is_alarm ? &(struct itimerval){{0, 0}, {0, 0}} : value, old);
    if (result != 0)
        return result;
    volatile struct slot *slot = process_slot();
    if (old && slot->alarm)
        old->it_value = to_timeval(slot->alarm - now(CLOCK_MONOTONIC));
    slot->alarm = is_alarm ? now(CLOCK_MONOTONIC) + period : 0;
    slot->itimer_until = is_alarm ? 0 : running_until(period, repeats);
    if (is_alarm)
        __atomic_add_fetch(&shared->alarms_set, 1, __ATOMIC_SEQ_CST);
    return 0;
}

WRAPPER(unsigned, alarm, unsigned seconds) {
    struct itimerval value = {.it_value = {seconds, 0}}, old = {{0, 0}, {0, 0}};
    wrapped_setitimer(ITIMER_REAL, &value, &old);
    nanos left = from_timeval(&old.it_value);
    return left && left < SECOND ? 1 : (left + SECOND / 2) / SECOND; /* as the kernel rounds */
}

/* Notes how long a timer will run, and returns its setting in real time. */
static const struct itimerspec *note_timer(const struct itimerspec *value, bool is_absolute,
                                           struct itimerspec *copy) {
    if (!shared || !value || !is_valid(&value->it_value) || !from_timespec(&value->it_value))
        return value;
    nanos period = from_timespec(&value->it_value);
    *copy = *value;
    if (is_absolute) {
        nanos real = period - offset();
        copy->it_value = to_timespec(real > 0 ? real : 1); /* Zero would stop the timer. */
        period -= now(clock_near(&value->it_value));
    }
    nanos until = running_until(period > 0 ? period : 1, from_timespec(&value->it_interval) != 0);
    volatile struct slot *slot = process_slot();
    nanos known = slot->timer_until;
    while (known < until && !__sync_bool_compare_and_swap(&slot->timer_until, known, until))
        known = slot->timer_until;
    return copy;
}

WRAPPER(int, timer_settime, timer_t timer, int flags, const struct itimerspec *value, struct itimerspec *old) {
    struct itimerspec copy;
    return REAL(timer_settime)(timer, flags, note_timer(value, flags & TIMER_ABSTIME, &copy), old);
}

WRAPPER(int, timerfd_settime, int fd, int flags, const struct itimerspec *value, struct itimerspec *old) {
    struct itimerspec copy;
    return REAL(timerfd_settime)(fd, flags, note_timer(value, flags & TFD_TIMER_ABSTIME, &copy), old);
}

/* A socket's timeout runs only while a thread is blocked on that socket, which the harness can see. */
WRAPPER(int, setsockopt, int fd, int level, int option, const void *value, socklen_t size) {
    int result = REAL(setsockopt)(fd, level, option, value, size);
    bool is_timeout = level == SOL_SOCKET && (option == SO_RCVTIMEO || option == SO_SNDTIMEO);
    struct stat status;
    if (result == 0 && shared && is_timeout && from_timeval(value) && fstat(fd, &status) == 0)
        shared->has_timeout[status.st_ino % SOCKET_FLAGS] = 1;
    return result;
}
