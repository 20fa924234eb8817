/* A range of fused Llama blocks in one call. serving/cpu_span.py calls it. */
#include "attention.h"
#include "exchange.h"
#include "matrix.h"
#include "rows.h"

enum { TASK_TOKENS = 8 };

typedef struct {
    const Matrix *qkv, *out, *gate_up, *down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; /* These may be null. */
    double epsilon, scale;
    int64_t window;
} FusedBlock;

typedef struct {
    const float *cos, *sin; /* [rows, size] */
    const int64_t *rows;    /* It has each token's row. */
} Rope;

typedef struct {
    const Batch *batch;
    const AttentionPlan *plan;
    const FusedBlock *block;
    int64_t layer;
    Rope rope;
    float *qkv;
} Step;

/* Applies RoPE to some tokens' queries and keys, and stores their keys and values. */
static void rotate_and_store(const void *context, int64_t task) {
    const Step *step = context;
    const Batch *b = step->batch;
    for (int64_t token = task * TASK_TOKENS; token < least(b->tokens, (task + 1) * TASK_TOKENS); token++) {
        float *row = step->qkv + token * step->block->qkv->outputs;
        int64_t angles = step->rope.rows[token] * b->size;
        for (int64_t head = 0; head < b->heads + b->kv_heads; head++) {
            float *x = row + head * b->size;
            const float *norm = head < b->heads ? step->block->query_norm : step->block->key_norm;
            if (norm) normalize_row(x, b->size, norm, step->block->epsilon, x);
            rotate_head(x, b->size, step->rope.cos + angles, step->rope.sin + angles);
        }
        store_keys_and_values(step->plan, step->layer, token, row + b->heads * b->size);
    }
}

/* The slots after the blocks' hold the span's outputs, for the prefix cache. A rank has what falls on its heads. */
static void store_outputs(const Batch *b, const AttentionPlan *plan, int64_t layers, const float *hidden, int64_t width) {
    int64_t head = head_bytes(b) / sizeof(float); /* In an 8-bit pool too, the outputs stay in fp32. */
    int64_t own_half = b->kv_heads * head, whole_half = b->all_kv_heads * head;
    int64_t halves = 2 * divide_up(width, 2 * whole_half);
    for (int64_t token = 0; token < b->tokens; token++) {
        for (int64_t half = 0; half < halves; half++) {
            float *entry = (float *)cache_entry(plan, layers + half / 2, token) + half % 2 * own_half;
            int64_t start = least(width, half * whole_half + b->first_kv_head * head), count = least(own_half, width - start);
            memcpy(entry, hidden + token * width + start, count * sizeof(float));
            memset(entry + count, 0, (own_half - count) * sizeof(float)); /* Whole slots travel to other workers. */
        }
    }
}

/* y = add + the product. With an exchange, this rank's product is one term of it, for which `term` has room. */
static void add_product(Team team, Inputs inputs, const Exchange *exchange, float *term, const float *add, float *y) {
    if (!exchange) {
        multiply_inputs(team, inputs, add, y);
        return;
    }
    multiply_inputs(team, inputs, NULL, term);
    sum_over_ranks(exchange, inputs.rows * inputs.matrix->outputs, term, add, y);
}

/* Takes x through blocks [first, end) of a span of `layers` into `hidden`, which may be x. It returns whether it had
 * the memory. `exchange` is null unless the blocks are a rank's slices. */
EXPORT int run_blocks(const FusedBlock *blocks, int64_t first, int64_t end, int64_t layers, const Batch *b, const float *cos,
                      const float *sin, const int64_t *rope_rows, const float *x, float *hidden, const Exchange *exchange,
                      int64_t threads) {
    Team team = team_of(threads, OWN_THREADS);
    int64_t tokens = b->tokens, width = blocks->qkv->inputs, query_width = blocks->out->inputs;
    int64_t input_width = most(width, query_width), qkv_width = blocks->qkv->outputs;
    AttentionPlan *plan = plan_attention(b);
    int64_t working_width = input_width + most(qkv_width + query_width, blocks->down->inputs);
    float *inputs = allocate(tokens * (working_width + (exchange ? width : 0)) * sizeof(float));
    if (!plan || !inputs) {
        free(plan);
        free(inputs);
        return 0;
    }
    /* The MLP's activations take the place of the attention's. */
    float *qkv = inputs + tokens * input_width, *attended = qkv + tokens * qkv_width, *activated = qkv;
    float *term = inputs + tokens * working_width;
    for (int64_t layer = first; layer < end; layer++, x = hidden) {
        const FusedBlock *block = &blocks[layer];
        Inputs to_qkv = {block->qkv, tokens, inputs}, to_out = {block->out, tokens, inputs};
        Inputs to_gate_up = {block->gate_up, tokens, inputs}, to_down = {block->down, tokens, activated};
        Step step = {b, plan, block, layer, {cos, sin, rope_rows}, qkv};
        prepare_inputs(team, to_qkv, x, block->attention_norm, block->epsilon);
        multiply_inputs(team, to_qkv, NULL, qkv);
        parallel_for(team, divide_up(tokens, TASK_TOKENS), tokens * qkv_width / 4, rotate_and_store, &step);
        run_attention(team, plan, layer, qkv, block->scale, block->window, 0, attended);
        prepare_inputs(team, to_out, attended, NULL, 0);
        add_product(team, to_out, exchange, term, x, hidden);
        prepare_inputs(team, to_gate_up, hidden, block->mlp_norm, block->epsilon);
        multiply_gated(team, to_gate_up, to_down);
        add_product(team, to_down, exchange, term, hidden, hidden);
    }
    if (end == layers) store_outputs(b, plan, layers, hidden, width);
    free(plan);
    free(inputs);
    return 1;
}
