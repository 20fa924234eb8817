/* Loops whose tasks are shared among threads. */
#pragma once
#include "simd.h"

/* Two sets of spinning threads would take cores from each other. So a kernel that runs between PyTorch's operations
 * borrows its OpenMP threads, a span of fused blocks has the kernels' own, and what follows either uses the same. */
enum { OPENMP_THREADS, OWN_THREADS, LATEST_THREADS };

typedef struct {
    int threads, kind;
} Team;

typedef void Task(const void *context, int64_t index);

Team team_of(int64_t threads, int64_t kind);

/* Runs tasks [0, count). `nanoseconds` is roughly what they take on one thread, which is all that little work gets. */
void parallel_for(Team team, int64_t count, int64_t nanoseconds, Task *task, const void *context);
