// The kernels run a plan: an array of 64-bit words that `planner.py` writes from a checked program.
// No program's text or number reaches them in any other way.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t word;

// An address is an offset from one of a run's bases. Each thread has its own SCRATCH.
enum { NOWHERE = -1, ABSOLUTE, ARENA, SCRATCH };
typedef struct {
    word base, offset;
} Address;

typedef struct {
    const word *plan;
    const word *bases;
    word scratch_bytes, threads;
} Run;

INLINE void *resolve(const Run *run, Address address, word thread) {
    word own = address.base == SCRATCH ? thread * run->scratch_bytes : 0;
    return (void *)(run->bases[address.base] + address.offset + own);
}

// A step is cut into tasks, which any of its threads may take in any order.
typedef void Task(const Run *run, const void *step, word task, word thread);
void share_tasks(const Run *run, const void *step, Task *task, word tasks, word threads);

void run_loop(const Run *run, const void *step);
void run_product(const Run *run, const void *step);
void run_pack(const Run *run, const void *step);
void run_sort(const Run *run, const void *step);
