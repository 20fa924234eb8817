/* Flash attention over pages, for decoding and prefill alike.
 *
 * A task takes queries that share a key head through the keys, a block at a time. Blocks and segments start at fixed
 * places in the sequence, so a token's result is the same to the bit however its sequence is cut into chunks.
 */
#include "attention.h"

#include <float.h>

enum {
    TILE_QUERIES = 6,
    TILE_VECTORS = SUMS / TILE_QUERIES,
    BLOCK = TILE_VECTORS * LANES, /* This many keys are scored at once. */
    TASK_QUERIES = 48,
    SPLIT_QUERIES = 16,
    SEGMENT = 256, /* When few queries meet many keys, threads share the keys in segments of this many. */
};

/* A softmax over some of the keys: its largest score, and sums relative to that. */
typedef struct {
    _Alignas(64) float totals[LANES];
    float highest;
    _Alignas(64) float values[]; /* [size] */
} Softmax;

typedef struct {
    int64_t tokens, length, first_token, first_page;
} Sequence;

typedef struct {
    Sequence sequence;
    int64_t kv_head, first_query, queries;
    int64_t segment; /* If it is -1, the task covers all segments and writes the result. */
    int64_t partial; /* Otherwise its softmaxes go here in `partials`. */
} AttentionTask;

struct AttentionPlan {
    Batch batch;
    int64_t task_count, partial_count, nanoseconds;
    AttentionTask *tasks;
    int64_t *places; /* For each token, PAGE times its page's index in a table, plus its place in that page. */
    Softmax *partials;
};

typedef struct {
    const AttentionPlan *plan;
    const int64_t *table;
    const float *qkv;
    float scale, cap;
    int64_t window;
    float *y;
} Layer;

INLINE Softmax *nth(Softmax *first, int64_t index, int64_t size) {
    return (Softmax *)((char *)first + index * (sizeof(Softmax) + size * sizeof(float)));
}

static void clear(Softmax *softmaxes, int64_t count, int64_t size) {
    memset(softmaxes, 0, (char *)nth(softmaxes, count, size) - (char *)softmaxes);
    for (int64_t index = 0; index < count; index++) nth(softmaxes, index, size)->highest = -1e30f;
}

static void merge(Softmax *into, const Softmax *other, int64_t size) {
    float top = fmaxf(into->highest, other->highest);
    Floats own = softmax_term(SPLAT(into->highest - top)), added = softmax_term(SPLAT(other->highest - top));
    into->highest = top;
    AT(into->totals) = FMA(AT(other->totals), added, AT(into->totals) * own);
    for (int64_t i = 0; i < size; i += LANES) AT(into->values + i) = FMA(AT(other->values + i), added, AT(into->values + i) * own);
}

/* A task's queries count through the heads that share its keys, and then through the tokens. */

INLINE int64_t token_of(const Batch *b, const AttentionTask *task, int64_t query) {
    return (task->first_query + query) / (b->heads / b->kv_heads);
}

INLINE int64_t head_of(const Batch *b, const AttentionTask *task, int64_t query) {
    int64_t sharing = b->heads / b->kv_heads;
    return task->kv_head * sharing + (task->first_query + query) % sharing;
}

static void write_result(const Layer *layer, const AttentionTask *task, int64_t query, const Softmax *softmax) {
    const Batch *b = &layer->plan->batch;
    float *y = layer->y + ((task->sequence.first_token + token_of(b, task, query)) * b->heads + head_of(b, task, query)) * b->size;
    float inverse = 1 / sum(AT(softmax->totals));
    for (int64_t i = 0; i < b->size; i += LANES) AT(y + i) = AT(softmax->values + i) * inverse;
}

/* One block of one head's keys and values. */
typedef struct {
    _Alignas(64) float keys[MAX_HEAD][BLOCK];
    int32_t visible[BLOCK];
    const float *values[BLOCK];
    int64_t start, count;
    _Alignas(64) float widened[BLOCK * 2 * MAX_HEAD]; /* An 8-bit pool's keys and values are here in fp32. */
} Block;

INLINE const void *key_at(const Layer *layer, const AttentionTask *task, int64_t index) {
    const Batch *b = &layer->plan->batch;
    int64_t slot = layer->table[task->sequence.first_page + index / PAGE];
    return b->pool + ((slot * PAGE + index % PAGE) * 2 * b->kv_heads + task->kv_head) * head_bytes(b);
}

/* Writes LANES tokens' keys and values of one head, as a pool in fp32 with only that head would have them. */
static void widen_heads(const Batch *b, const int8_t *key, float *widened) {
    int64_t size = b->size, stride = b->kv_heads * head_bytes(b);
    for (int64_t row = 0; row < 2 * LANES; row++) {
        const int8_t *restrict codes = key + row * stride;
        float *restrict values = widened + row * size, scale;
        memcpy(&scale, codes + size, SCALE_BYTES);
        for (int64_t i = 0; i < size; i++) values[i] = codes[i] * scale;
    }
}

static void load_block(const Layer *layer, const AttentionTask *task, int64_t start, int64_t end, Block *block) {
    const Batch *b = &layer->plan->batch;
    int64_t size = b->size, half = b->is_int8 ? size : b->kv_heads * size;
    block->start = start;
    block->count = least(BLOCK, end - start);
    for (int64_t first = 0; first < BLOCK; first += LANES) {
        if (first >= block->count) {
            for (int64_t i = 0; i < size; i++) AT(&block->keys[i][first]) = SPLAT(0);
            continue;
        }
        const float *keys = key_at(layer, task, start + first);
        const float *next_keys = start + first + LANES < end ? key_at(layer, task, start + first + LANES) : keys;
        if (b->is_int8) {
            widen_heads(b, (const int8_t *)keys, block->widened + first * 2 * size);
            keys = next_keys = block->widened + first * 2 * size;
        }
        EACH(n, LANES) block->values[first + n] = keys + (2 * n + 1) * half;
        for (int64_t i = 0; i < size; i += LANES) {
            Floats square[LANES];
            EACH(n, LANES) {
                square[n] = AT(keys + 2 * n * half + i);
                __builtin_prefetch(keys + (2 * n + 1) * half + i, 0, 2);
                __builtin_prefetch(next_keys + 2 * n * half + i, 0, 2);
            }
            transpose(square);
            EACH(n, LANES) AT(&block->keys[i + n][first]) = square[n];
        }
    }
    memset(block->visible, -1, sizeof block->visible);
    if (b->visible)
        for (int64_t key = 0; key < block->count; key++) block->visible[key] = -b->visible[task->sequence.first_page * PAGE + start + key];
}

INLINE void score(int queries, const Block *block, const float *const *query, int64_t size, float scores[][BLOCK]) {
    Floats sums[TILE_QUERIES][TILE_VECTORS];
    EACH(m, queries) EACH(n, TILE_VECTORS) sums[m][n] = SPLAT(0);
    for (int64_t i = 0; i < size; i++)
        EACH(m, queries) EACH(n, TILE_VECTORS) sums[m][n] = FMA(SPLAT(query[m][i]), AT(&block->keys[i][n * LANES]), sums[m][n]);
    EACH(m, queries) EACH(n, TILE_VECTORS) AT(&scores[m][n * LANES]) = sums[m][n];
}

/* Turns the scores of the query at `index` into weights, and returns the factor by which its earlier sums shrink. */
static float weigh(const Layer *layer, const Block *block, int32_t index, float *scores, Softmax *softmax) {
    int32_t first = layer->window ? most(0, index - layer->window + 1) : 0;
    Floats masked[TILE_VECTORS], top = SPLAT(softmax->highest);
    EACH(n, TILE_VECTORS) {
        Floats scaled = AT(scores + n * LANES) * layer->scale;
        if (layer->cap) scaled = layer->cap * (1 - 2 / (exponential(scaled * (2 / layer->cap)) + 1));
        Ints key = LANE_INDICES + (int32_t)(block->start + n * LANES);
        /* A token always sees itself, so that padding gives no NaN. */
        Ints is_seen = (key == index) | ((key >= first) & (key < index) & INTS_AT(block->visible + n * LANES));
        masked[n] = choose(is_seen, scaled, SPLAT(-INFINITY));
        top = MAX(masked[n], top);
    }
    float highest = largest(top);
    Floats shrink = softmax_term(SPLAT(softmax->highest - highest)), added = {0};
    EACH(n, TILE_VECTORS) added += AT(scores + n * LANES) = softmax_term(masked[n] - highest);
    AT(softmax->totals) = FMA(AT(softmax->totals), shrink, added);
    softmax->highest = highest;
    return shrink[0];
}

INLINE void add_values(int queries, int vectors, const Block *block, int64_t keys, int64_t offset, float weights[][BLOCK],
                       const float *shrink, Softmax *softmaxes, int64_t size) {
    Floats sums[TILE_QUERIES][TILE_VECTORS];
    EACH(m, queries) EACH(n, vectors) sums[m][n] = AT(nth(softmaxes, m, size)->values + offset + n * LANES) * shrink[m];
    for (int64_t key = 0; key < keys; key++) {
        const float *values = block->values[key] + offset;
        EACH(m, queries) EACH(n, vectors) sums[m][n] = FMA(SPLAT(weights[m][key]), AT(values + n * LANES), sums[m][n]);
    }
    EACH(m, queries) EACH(n, vectors) AT(nth(softmaxes, m, size)->values + offset + n * LANES) = sums[m][n];
}

INLINE void attend_tile(int queries, const Layer *layer, const Block *block, const float *const *query, const int32_t *index,
                        Softmax *softmaxes) {
    int64_t size = layer->plan->batch.size, keys = least(block->count, index[queries - 1] + 1 - block->start), offset = 0;
    _Alignas(64) float scores[TILE_QUERIES][BLOCK], shrink[TILE_QUERIES];
    if (keys <= 0) return;
    score(queries, block, query, size, scores);
    for (int m = 0; m < queries; m++) shrink[m] = weigh(layer, block, index[m], scores[m], nth(softmaxes, m, size));
    for (; offset + BLOCK <= size; offset += BLOCK) add_values(queries, TILE_VECTORS, block, keys, offset, scores, shrink, softmaxes, size);
    for (; offset < size; offset += LANES) add_values(queries, 1, block, keys, offset, scores, shrink, softmaxes, size);
}

static void attend_task(const void *context, int64_t number) {
    const Layer *layer = context;
    const Batch *b = &layer->plan->batch;
    const AttentionTask *task = &layer->plan->tasks[number];
    int64_t size = b->size, queries = task->queries;
    const float *query[TASK_QUERIES];
    int32_t index[TASK_QUERIES];
    for (int64_t m = 0; m < queries; m++) {
        int64_t token = token_of(b, task, m);
        query[m] = layer->qkv + ((task->sequence.first_token + token) * (b->heads + 2 * b->kv_heads) + head_of(b, task, m)) * size;
        index[m] = task->sequence.length - task->sequence.tokens + token;
    }
    int64_t start = layer->window ? most(0, index[0] - layer->window + 1) / BLOCK * BLOCK : 0, end = index[queries - 1] + 1;
    _Alignas(64) char memory[2][TASK_QUERIES * (sizeof(Softmax) + MAX_HEAD * sizeof(float))];
    Softmax *merged = (Softmax *)memory[0], *later = (Softmax *)memory[1];
    if (task->segment >= 0) {
        start = most(start, task->segment * SEGMENT);
        end = least(end, (task->segment + 1) * SEGMENT);
        merged = nth(layer->plan->partials, task->partial, size);
    }
    clear(merged, queries, size);
    for (Softmax *current = merged; start < end; current = later) {
        if (current == later) clear(later, queries, size);
        for (int64_t segment_end = least(end, (start / SEGMENT + 1) * SEGMENT); start < segment_end; start += BLOCK) {
            Block block;
            load_block(layer, task, start, end, &block);
            for (int64_t m = 0; m < queries; m += TILE_QUERIES) {
                EACH(count, TILE_QUERIES) {
                    if (least(TILE_QUERIES, queries - m) == count + 1)
                        attend_tile(count + 1, layer, &block, query + m, index + m, nth(current, m, size));
                }
            }
        }
        if (current == later)
            for (int64_t m = 0; m < queries; m++) merge(nth(merged, m, size), nth(later, m, size), size);
    }
    if (task->segment < 0)
        for (int64_t m = 0; m < queries; m++) write_result(layer, task, m, nth(merged, m, size));
}

void run_attention(Team team, const AttentionPlan *plan, int64_t layer_index, const float *qkv, float scale, int64_t window,
                   float cap, float *y) {
    const Batch *b = &plan->batch;
    Layer layer = {plan, b->tables + layer_index * b->pages, qkv, scale, cap, window, y};
    parallel_for(team, plan->task_count, plan->nanoseconds, attend_task, &layer);
    for (const AttentionTask *task = plan->tasks; task < plan->tasks + plan->task_count; task++) {
        if (task->segment) continue;
        for (int64_t m = 0; m < task->queries; m++) {
            Softmax *merged = nth(plan->partials, task->partial + m, b->size);
            for (int64_t segment = 1; segment < divide_up(task->sequence.length, SEGMENT); segment++)
                merge(merged, nth(merged, segment * task->queries, b->size), b->size);
            write_result(&layer, task, m, merged);
        }
    }
}

/* Adds a sequence's tasks, or only counts them if the plan has no room for any yet. */
static void add_tasks(AttentionPlan *plan, Sequence sequence) {
    const Batch *b = &plan->batch;
    int64_t queries = sequence.tokens * (b->heads / b->kv_heads);
    int is_split = queries <= SPLIT_QUERIES && sequence.length > SEGMENT;
    int64_t parts = is_split ? divide_up(sequence.length, SEGMENT) : divide_up(queries, TASK_QUERIES);
    for (int64_t index = 0; plan->tasks && index < parts * b->kv_heads; index++) {
        AttentionTask *task = &plan->tasks[plan->task_count + index];
        if (is_split) { /* The heads of a segment follow each other, as they do in memory. */
            int64_t segment = index / b->kv_heads, kv_head = index % b->kv_heads;
            *task = (AttentionTask){sequence, kv_head, 0, queries, segment, plan->partial_count + (kv_head * parts + segment) * queries};
        } else {
            int64_t first = index % parts * TASK_QUERIES;
            *task = (AttentionTask){sequence, index / parts, first, least(TASK_QUERIES, queries - first), -1};
        }
    }
    plan->task_count += parts * b->kv_heads;
    if (is_split) plan->partial_count += parts * b->kv_heads * queries;
    plan->nanoseconds += (queries + 16) * sequence.length * b->kv_heads * b->size / 50;
}

static void fill_plan(AttentionPlan *plan) {
    const Batch *b = &plan->batch;
    for (int64_t number = 0, first_token = 0, first_page = 0; number < b->sequences; number++) {
        Sequence sequence = {b->counts[number], b->lengths[number], first_token, first_page};
        add_tasks(plan, sequence);
        for (int64_t token = 0; plan->places && token < sequence.tokens; token++)
            plan->places[first_token + token] = first_page * PAGE + sequence.length - sequence.tokens + token;
        first_token += sequence.tokens;
        first_page += divide_up(sequence.length, PAGE);
    }
}

AttentionPlan *plan_attention(const Batch *b) {
    AttentionPlan counted = {*b};
    fill_plan(&counted);
    int64_t own_bytes = divide_up(sizeof(AttentionPlan), 64) * 64, task_bytes = counted.task_count * sizeof(AttentionTask);
    int64_t partial_bytes = counted.partial_count * (sizeof(Softmax) + b->size * sizeof(float));
    char *memory = allocate(own_bytes + partial_bytes + task_bytes + b->tokens * sizeof(int64_t));
    if (!memory) return NULL;
    AttentionPlan *plan = (AttentionPlan *)memory;
    *plan = (AttentionPlan){*b};
    plan->partials = (Softmax *)(memory + own_bytes);
    plan->tasks = (AttentionTask *)(memory + own_bytes + partial_bytes);
    plan->places = (int64_t *)(memory + own_bytes + partial_bytes + task_bytes);
    fill_plan(plan);
    return plan;
}

void *cache_entry(const AttentionPlan *plan, int64_t layer, int64_t token) {
    const Batch *b = &plan->batch;
    int64_t place = plan->places[token], slot = b->tables[layer * b->pages + place / PAGE];
    return b->pool + (slot * PAGE + place % PAGE) * 2 * b->kv_heads * head_bytes(b);
}

void store_keys_and_values(const AttentionPlan *plan, int64_t layer, int64_t token, const float *heads) {
    const Batch *b = &plan->batch;
    int8_t *codes = cache_entry(plan, layer, token);
    if (!b->is_int8) {
        memcpy(codes, heads, 2 * b->kv_heads * head_bytes(b));
        return;
    }
    for (int64_t head = 0; head < 2 * b->kv_heads; head++, heads += b->size, codes += head_bytes(b)) {
        Floats top = SPLAT(0);
        for (int64_t i = 0; i < b->size; i += LANES) top = MAX(top, MAX(AT(heads + i), -AT(heads + i)));
        float scale = largest(top) / 127, divisor = fmaxf(scale, FLT_MIN);
        for (int64_t i = 0; i < b->size; i++) codes[i] = (int32_t)rintf(heads[i] / divisor);
        memcpy(codes + b->size, &scale, SCALE_BYTES);
    }
}

/* Stores every token's keys and values, and attends. It returns whether it had the memory. */
EXPORT int attend(const Batch *b, int64_t layer, const float *qkv, double scale, int64_t window, double cap, float *y, int64_t threads) {
    Team team = team_of(threads, OPENMP_THREADS);
    AttentionPlan *plan = plan_attention(b);
    if (!plan) return 0;
    int64_t query_width = b->heads * b->size, kv_width = 2 * b->kv_heads * b->size;
    for (int64_t token = 0; token < b->tokens; token++)
        store_keys_and_values(plan, layer, token, qkv + token * (query_width + kv_width) + query_width);
    run_attention(team, plan, layer, qkv, scale, window, cap, y);
    free(plan);
    return 1;
}
