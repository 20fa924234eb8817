/* Sums over the ranks of a device group, through memory that their processes share. serving/span_axes.py maps it. */
#pragma once
#include "simd.h"

typedef struct Mailbox Mailbox;

typedef struct {
    Mailbox *mailboxes; /* There is one for each rank, and they start as zeros. */
    int64_t rank, size;
} Exchange;

/* y = add + the sum of every rank's x, with the same bits on all ranks. `add` may be null, and y may be x or `add`. */
EXPORT void sum_over_ranks(const Exchange *exchange, int64_t count, const float *x, const float *add, float *y);
