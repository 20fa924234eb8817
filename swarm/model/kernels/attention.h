/* Causal attention over pages, for a ragged batch. serving/cpu_batch.py lays the batch out. */
#pragma once
#include "team.h"

enum { PAGE = 16, MAX_HEAD = 256, SCALE_BYTES = 4 };

/* The new tokens of the sequences follow each other, and so do their pages. */
typedef struct {
    char *pool;             /* [slots, PAGE, 2, kv_heads, size] */
    const int64_t *tables;  /* [layers, pages] of slots */
    const int64_t *counts;  /* It has each sequence's new tokens. */
    const int64_t *lengths; /* It has each sequence's tokens, the new ones included. */
    const uint8_t *visible; /* [pages * PAGE], or null if no token is masked */
    int64_t sequences, tokens, pages, heads, kv_heads, size;
    int64_t first_kv_head, all_kv_heads; /* On a rank of a device group, the pool has only some of the heads. */
    int64_t is_int8;                     /* A head in the pool is then as ops/int8_kv.py has it, and not in fp32. */
} Batch;

INLINE int64_t head_bytes(const Batch *b) { return b->is_int8 ? b->size + SCALE_BYTES : b->size * (int64_t)sizeof(float); }

/* How a batch's attention is cut into tasks, which is the same in each layer. Release it with `free`. */
typedef struct AttentionPlan AttentionPlan;

/* It returns null if there is no memory. */
AttentionPlan *plan_attention(const Batch *batch);

/* The place in the pool for the keys and values of the batch's token with this index. */
void *cache_entry(const AttentionPlan *plan, int64_t layer, int64_t token);

void store_keys_and_values(const AttentionPlan *plan, int64_t layer, int64_t token, const float *heads);

/* Each row of qkv has a token's queries, keys and values. The keys and values are already in the pool. */
void run_attention(Team team, const AttentionPlan *plan, int64_t layer, const float *qkv, float scale, int64_t window,
                   float cap, float *y);
