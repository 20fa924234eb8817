/* The kernels' own threads. The caller works too, and waits only for helpers that are in the middle of a task.
 *
 * Each thread starts on a consecutive share of the tasks, so that it reads memory in order, and then takes what is left
 * of the others' shares. So a helper that is asleep or has no core delays nothing.
 */
#define _GNU_SOURCE
#include "team.h"

#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_THREADS = 256,
    MIN_SHARE_NANOSECONDS = 1500, /* Less work than this is not worth handing to a thread. */
    SPIN_NANOSECONDS = 150000,    /* A helper sleeps after this long without work. */
    PAUSES = 64,                  /* After this many, an idle helper offers its core to others. */
};
/* The pool's state counts the helpers that are inside the loop, says whether more may enter, and numbers the loop. */
enum { INSIDE = 0x1ff, OPEN = 0x200, NEXT_LOOP = 0x400 };

typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} Share;

typedef struct {
    Task *task;
    const void *context;
    int threads;
    Share shares[MAX_THREADS];
} Loop;

static struct {
    _Alignas(64) _Atomic uint32_t state;
    _Atomic int sleepers;
    Loop *loop;
    _Alignas(64) atomic_flag is_taken;
    int helpers, avoided_core;
    pthread_t threads[MAX_THREADS];
} pool = {.avoided_core = -1};

static _Thread_local int latest_kind = OWN_THREADS;

Team team_of(int64_t threads, int64_t kind) {
    if (kind != LATEST_THREADS) latest_kind = kind;
    return (Team){least(threads, MAX_THREADS), latest_kind};
}

static void work(Loop *loop, int thread) {
    for (int turn = 0; turn < loop->threads; turn++) {
        Share *share = &loop->shares[(thread + turn) % loop->threads];
        while (share->next < share->end) {
            int64_t index = share->next++;
            if (index < share->end) loop->task(loop->context, index);
        }
    }
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Returns the number of a loop after `last` once this helper is inside it. */
static uint32_t enter_loop(uint32_t last) {
    int64_t deadline = now() + SPIN_NANOSECONDS;
    for (int64_t attempt = 1;; attempt++) {
        uint32_t state = pool.state;
        if (state & OPEN && state / NEXT_LOOP != last) {
            if (atomic_compare_exchange_weak(&pool.state, &state, state + 1)) return state / NEXT_LOOP;
        } else if (attempt % PAUSES) {
            _mm_pause();
        } else if (now() < deadline) {
            sched_yield();
        } else {
            pool.sleepers++;
            syscall(SYS_futex, &pool.state, FUTEX_WAIT_PRIVATE, state, NULL);
            pool.sleepers--;
            deadline = now() + SPIN_NANOSECONDS;
        }
    }
}

static void *help(void *argument) {
    int thread = (intptr_t)argument;
    for (uint32_t last = UINT32_MAX;;) {
        last = enter_loop(last);
        if (thread < pool.loop->threads) work(pool.loop, thread);
        pool.state--;
    }
    return NULL;
}

static void forget_helpers(void) {
    pool.state = pool.sleepers = pool.helpers = 0;
    atomic_flag_clear(&pool.is_taken);
}

__attribute__((constructor)) static void handle_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

/* If a thread cannot be started, the others do its share. */
static void start_helpers(int count) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool.helpers < count && !pthread_create(&pool.threads[pool.helpers], NULL, help, (void *)(intptr_t)(pool.helpers + 1)))
        pthread_setname_np(pool.threads[pool.helpers++], "swarm-kernels");
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pool.avoided_core = -1;
}

/* While every core is busy for a moment, Linux may wake a helper on the caller's core, and leave it there for long. */
static void keep_helpers_off_this_core(void) {
    int core = sched_getcpu();
    cpu_set_t cores;
    if (core == pool.avoided_core) return;
    pool.avoided_core = core;
    if (core < 0 || sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
    CPU_CLR(core, &cores);
    for (int helper = 0; helper < pool.helpers; helper++) pthread_setaffinity_np(pool.threads[helper], sizeof cores, &cores);
}

/* The caller keeps its core at first. If it offered that at once, other work would take it in every loop. */
static void wait_for_helpers(void) {
    int64_t deadline = 0;
    for (int64_t attempt = 1; pool.state & INSIDE; attempt++) {
        if (attempt % PAUSES) _mm_pause();
        else if (!deadline) deadline = now() + SPIN_NANOSECONDS;
        else if (now() > deadline) sched_yield();
    }
}

static void run_with_helpers(Loop *loop) {
    if (pool.helpers < loop->threads - 1) start_helpers(loop->threads - 1);
    keep_helpers_off_this_core();
    pool.loop = loop;
    pool.state += NEXT_LOOP + OPEN;
    if (pool.sleepers) syscall(SYS_futex, &pool.state, FUTEX_WAKE_PRIVATE, INT_MAX);
    work(loop, 0);
    pool.state -= OPEN;
    wait_for_helpers();
}

void parallel_for(Team team, int64_t count, int64_t nanoseconds, Task *task, const void *context) {
    int threads = least(least(team.threads, count), nanoseconds / MIN_SHARE_NANOSECONDS);
    /* While another caller has the helpers, this one works alone. */
    if (threads < 2 || (team.kind == OWN_THREADS && atomic_flag_test_and_set(&pool.is_taken))) {
        for (int64_t index = 0; index < count; index++) task(context, index);
        return;
    }
    Loop loop;
    loop.task = task;
    loop.context = context;
    loop.threads = threads;
    for (int thread = 0; thread < threads; thread++) {
        atomic_init(&loop.shares[thread].next, count * thread / threads);
        loop.shares[thread].end = count * (thread + 1) / threads;
    }
    if (team.kind == OWN_THREADS) {
        run_with_helpers(&loop);
        atomic_flag_clear(&pool.is_taken);
    } else {
        /* OpenMP ends the threads that a smaller team leaves out, so the team keeps its size. */
#pragma omp parallel num_threads(team.threads)
        work(&loop, omp_get_thread_num());
    }
}
