#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void (*Task)(const void *args, int64_t index);

// Run task(args, 0) to task(args, count - 1) on the pool and on the calling thread.
void parallel(Task task, const void *args, int64_t count);

// Whose task `index` is, when each of `count` owners has those from its entry of `first_tasks` on.
static inline int64_t owner_of(int64_t index, const int64_t *first_tasks, int64_t count) {
    int64_t low = 0, high = count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (first_tasks[middle] <= index) low = middle;
        else high = middle;
    }
    return low;
}

// This thread's own buffer, valid until it asks for the same one again.
enum Scratch { CALL_SCRATCH, TASK_SCRATCH };
void *scratch(enum Scratch which, size_t bytes);
