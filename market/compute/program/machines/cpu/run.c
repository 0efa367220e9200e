// Take a plan's steps in turn, and share each step's tasks among a pool of threads.
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "kernels.h"

enum { LOOP, PRODUCT, PACK, SORT, CLEAR };
enum { STACK_BYTES = 1 << 20, SPINS = 4000 };

typedef struct {
    Address at;
    word bytes;
} Clear;

// The caller works too, and waits only for threads that have joined. So a thread that the system
// is slow to wake costs nothing.
static struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    word started;
    const Run *run;
    const void *step;
    Task *task;
    word tasks, threads, serial;
    _Alignas(64) atomic_long open;  // The serial number of the step that may be joined, or 0.
    _Alignas(64) atomic_long next;
    _Alignas(64) atomic_long joined;
    atomic_long sleeping;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void take_tasks(word thread) {
    for (word task; (task = atomic_fetch_add(&pool.next, 1)) < pool.tasks;)
        pool.task(pool.run, pool.step, task, thread);
}

static word await_step(word last, word spins) {
    word serial;
    for (; spins > 0; spins--, relax())
        if ((serial = atomic_load(&pool.open)) && serial != last) return serial;
    pthread_mutex_lock(&pool.lock);
    atomic_fetch_add(&pool.sleeping, 1);
    while (!(serial = atomic_load(&pool.open)) || serial == last)
        pthread_cond_wait(&pool.wake, &pool.lock);
    atomic_fetch_sub(&pool.sleeping, 1);
    pthread_mutex_unlock(&pool.lock);
    return serial;
}

static void *serve(void *number) {
    word thread = (word)number, serial = 0, spins = 0;
    fesetenv(FE_DFL_ENV);
    for (;;) {
        serial = await_step(serial, spins);
        atomic_fetch_add(&pool.joined, 1);
        if (atomic_load(&pool.open) == serial) {
            // A thread that this run may not use goes back to sleep, and does not spin.
            spins = thread < pool.run->threads ? SPINS : 0;
            if (thread < pool.threads) take_tasks(thread);
        }
        atomic_fetch_sub(&pool.joined, 1);
    }
    return NULL;
}

void share_tasks(const Run *run, const void *step, Task *task, word tasks, word threads) {
    if (MIN(tasks, threads) <= 1) {
        for (word number = 0; number < tasks; number++) task(run, step, number, 0);
        return;
    }
    pool.run = run, pool.step = step, pool.task = task, pool.tasks = tasks, pool.threads = threads;
    atomic_store(&pool.next, 0);
    atomic_store(&pool.open, ++pool.serial);
    if (atomic_load(&pool.sleeping)) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    take_tasks(0);
    atomic_store(&pool.open, 0);
    for (word spin = 0; atomic_load(&pool.joined); spin++)
        spin < SPINS ? relax() : (void)sched_yield();
}

// Grow the pool to `threads`, counting the caller, as far as the system lets it. Return its size.
EXPORTED word start_threads(word threads) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (pthread_t thread; pool.started + 1 < threads; pool.started++)
        if (pthread_create(&thread, &attributes, serve, (void *)(pool.started + 1))) break;
    pthread_attr_destroy(&attributes);
    return pool.started + 1;
}

// `steps` has a kind and a position in the plan for each step. Only one call may run at a time.
EXPORTED void run_plan(const Run *run, const word *steps, word count) {
    // Another library may have made this thread flush subnormal numbers, or round another way.
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    for (word number = 0; number < count; number++) {
        const void *step = run->plan + steps[2 * number + 1];
        const Clear *clear = step;
        switch (steps[2 * number]) {
        case LOOP: run_loop(run, step); break;
        case PRODUCT: run_product(run, step); break;
        case PACK: run_pack(run, step); break;
        case SORT: run_sort(run, step); break;
        case CLEAR: memset(resolve(run, clear->at, 0), 0, clear->bytes); break;
        }
    }
    fesetenv(&callers);
}

// Name the builds of these kernels that this processor can run, the fastest first.
EXPORTED const char *runnable_builds(void) {
#if defined(__x86_64__)
    int has_avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx512) return "avx512 avx2 plain";
    if (__builtin_cpu_supports("avx2")) return "avx2 plain";
#endif
    return "plain";
}
