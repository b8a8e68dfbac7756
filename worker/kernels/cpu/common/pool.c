// The threads, and the loop that runs a list of recorded kernel calls.
//
// Each thread starts on its own share of the tasks. It then meets the same rows in one kernel after
// another, and reads the weights as one stream, so both are found in its core's cache.
//
// A thread that has done its share helps with the others, and the caller waits only for tasks that
// are already taken. So when Redis or Celery borrows a core, the rest do not wait at a barrier.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "vector.h"

// Long enough to span the Python between two steps. An idle engine then sleeps.
#define SPIN_NANOSECONDS 1000000
#define MAX_THREADS 1024

static struct {
    _Alignas(64) _Atomic int64_t round;
    Task task;
    const void *args;
    int64_t count;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) _Atomic int sleepers;
} work;

static struct { _Alignas(64) _Atomic int64_t untaken; } shares[MAX_THREADS];
static _Atomic int threads = 1;  // The caller is thread 0.

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

static int64_t share_start(int owner) { return CEIL_DIV(work.count * owner, threads); }

static void take_share(int owner) {
    int64_t done = 0;
    for (int64_t left; (left = shares[owner].untaken);) {
        if (!atomic_compare_exchange_weak(&shares[owner].untaken, &left, left - 1)) continue;
        // Holding an unfinished task keeps the caller from replacing these fields.
        work.task(work.args, share_start(owner + 1) - left);
        done++;
    }
    if (done) work.unfinished -= done;
}

static void take_tasks(int thread) {
    for (int turn = 0; turn < threads; turn++) take_share((thread + turn) % threads);
}

static void relax(unsigned spins) {
    if (spins % 256 == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void await_round_after(int64_t round) {
    int64_t spin_until = now() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; work.round == round; spins++) {
        relax(spins);
        if (spins % 256 || now() < spin_until) continue;
        pthread_mutex_lock(&sleep_lock);
        work.sleepers++;
        if (work.round == round) pthread_cond_wait(&wake_up, &sleep_lock);
        work.sleepers--;
        pthread_mutex_unlock(&sleep_lock);
        return;
    }
}

static void *serve(void *thread) {
    for (;;) {
        int64_t round = work.round;
        take_tasks((intptr_t)thread);
        await_round_after(round);
    }
    return NULL;
}

void parallel(Task task, const void *args, int64_t count) {
    if (count == 1) return task(args, 0);
    work.task = task, work.args = args, work.count = count;
    work.unfinished = count;
    for (int owner = 0; owner < threads; owner++)
        shares[owner].untaken = share_start(owner + 1) - share_start(owner);
    work.round++;
    if (work.sleepers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_lock);
    }
    take_tasks(0);
    for (unsigned spins = 1; work.unfinished; spins++) relax(spins);
}

void *scratch(enum Scratch which, size_t bytes) {
    static _Thread_local struct { void *start; size_t size; } buffers[2];
    if (bytes > buffers[which].size) {
        free(buffers[which].start);
        buffers[which].size = (2 * bytes + 63) / 64 * 64;
        buffers[which].start = aligned_alloc(64, buffers[which].size);
        if (!buffers[which].start) abort();
    }
    return buffers[which].start;
}

// Grow the pool to `wanted` threads, the caller's included.
void start_threads(int wanted) {
    pthread_mutex_lock(&caller);
    for (pthread_t id; threads < MIN(wanted, MAX_THREADS); threads++)
        if (pthread_create(&id, NULL, serve, (void *)(intptr_t)threads)) break;
    pthread_mutex_unlock(&caller);
}

// A call is 8-byte words: the kernel, the number of its arguments, then the arguments.
void run(const int64_t *calls, size_t bytes) {
    pthread_mutex_lock(&caller);
    for (const int64_t *call = calls; call < calls + bytes / 8; call += 2 + call[1])
        ((void (*)(const void *))call[0])(call + 2);
    pthread_mutex_unlock(&caller);
}
