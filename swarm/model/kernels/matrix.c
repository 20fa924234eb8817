/* Products with frozen matrices, whose weights stay narrow and are widened in registers.
 *
 * A vector holds the weights of several outputs for one input, so no sum crosses lanes. Each output adds up its groups
 * in the same order whatever the number of rows or threads, so a row's result is the same to the bit in any batch.
 */
#include "matrix.h"

#include "rows.h"

enum {
    TILE_ROWS = SUMS / 2,   /* A tile is this many rows by two vectors of outputs. */
    TASK_ROWS = 96,         /* This many rows stay in the cache while the weights pass. */
    TASK_INPUTS = 512,      /* A task takes several panels if they have fewer inputs than this. */
    PREFETCH_BYTES = 4096,
    VECTORS = PANEL / LANES,
};

/* A group of activations in 8 bits, each of which stands for `scale` times its value. */
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset; /* It is -128 times their sum, which makes up for weights that are stored without a sign. */
} ByteGroup;

EXPORT int64_t uses_vnni; /* Tests clear it, to run what older processors do. */

__attribute__((constructor)) static void detect_vnni(void) {
    __builtin_cpu_init();
    uses_vnni = __builtin_cpu_supports(DOT_FEATURE) != 0;
}

INLINE int is_dot(int format) { return format == INT8_DOT || format == INT4_DOT; }
INLINE int is_int4(int format) { return format == INT4 || format == INT4_DOT; }

/* The bytes of one group of one panel. */
INLINE int64_t group_bytes(int format) {
    return PANEL * GROUP * (format == FP32 ? 8 : format == BF16 || format == FP16 ? 4 : is_int4(format) ? 1 : 2) / 2;
}

/* Activations. The rows of a tile lie side by side for each group. */

INLINE void *group_at(Inputs inputs, int64_t row, int64_t group) {
    int64_t first = row / TILE_ROWS * TILE_ROWS, height = least(TILE_ROWS, inputs.rows - first);
    int64_t index = first * (inputs.matrix->inputs / GROUP) + group * height + row - first;
    return (char *)inputs.groups + index * (is_dot(inputs.matrix->format) ? sizeof(ByteGroup) : GROUP * sizeof(float));
}

INLINE void store_group(Inputs inputs, int64_t row, int64_t group, const Floats x[GROUP / LANES]) {
    if (!is_dot(inputs.matrix->format)) {
        float *to = group_at(inputs, row, group);
        EACH(part, GROUP / LANES) AT(to + part * LANES) = x[part];
        return;
    }
    ByteGroup *to = group_at(inputs, row, group);
    Floats top = SPLAT(1e-30f), total = {0};
    EACH(part, GROUP / LANES) top = MAX(top, (Floats)((Ints)x[part] & INT32_MAX));
    float scale = largest(top) / 127, inverse = 1 / scale;
    EACH(part, GROUP / LANES) {
        Floats scaled = x[part] * inverse;
        Ints rounded = (Ints)V(cvtps_epi32)(scaled);
        store_bytes(to->values + part * LANES, rounded);
        total += choose(scaled == scaled, FLOATS(rounded), scaled);
    }
    float added = sum(total);
    to->scale = isnan(added) ? NAN : scale; /* A value that is not finite must show in the result. */
    to->offset = isnan(added) ? 0 : -128 * (int32_t)added;
}

typedef struct {
    Inputs inputs;
    const float *x, *norm;
    float epsilon;
} Preparation;

static void prepare_tile(const void *context, int64_t tile) {
    const Preparation p = *(const Preparation *)context;
    int64_t width = p.inputs.matrix->inputs;
    for (int64_t row = tile * TILE_ROWS; row < least(p.inputs.rows, (tile + 1) * TILE_ROWS); row++) {
        const float *x = p.x + row * width;
        float scale = p.norm ? inverse_rms(x, width, p.epsilon) : 1;
        for (int64_t i = 0; i < width; i += GROUP) {
            Floats values[GROUP / LANES];
            EACH(part, GROUP / LANES) {
                values[part] = AT(x + i + part * LANES);
                if (p.norm) values[part] = values[part] * scale * AT(p.norm + i + part * LANES);
            }
            store_group(p.inputs, row, i / GROUP, values);
        }
    }
}

void prepare_inputs(Team team, Inputs inputs, const float *x, const float *norm, float epsilon) {
    Preparation preparation = {inputs, x, norm, epsilon};
    parallel_for(team, divide_up(inputs.rows, TILE_ROWS), inputs.rows * inputs.matrix->inputs / 4, prepare_tile, &preparation);
}

/* Tiles. */

/* One vector of a group's weights for one input, before any scale. `zero` is int4's zero point. */
INLINE Floats weights(int format, const char *group, int input, int vector, Floats zero) {
    int output = vector * LANES;
    if (format == FP32) return AT(group + 4 * (input * PANEL + output));
    if (format == FP16) return V(cvtph_ps)(LOAD_HALVES(group + 2 * (input * PANEL + output)));
    if (format == INT8) return FLOATS(WIDEN(epi8, group + input * PANEL + output));
    if (format == BF16) {
        Ints pairs = INTS_AT(group + 4 * (input / 2 * PANEL + output));
        if (input % 2) return (Floats)(pairs & -65536);
        return (Floats)(pairs << 16);
    }
    Ints bytes = WIDEN(epu8, group + input * PANEL / 2 + output % 16);
    return FLOATS(bytes >> (output / 16 * 4) & 15) - zero;
}

/* One vector of a group's weights for four inputs, as unsigned bytes. */
INLINE Ints byte_weights(int format, const char *group, int quad, int vector) {
    int output = vector * LANES;
    if (format == INT8_DOT) return INTS_AT(group + 4 * (quad * PANEL + output));
    Ints bytes = INTS_AT(group + 4 * (quad * PANEL / 2 + output % 16));
    return bytes >> (output / 16 * 4) & 0x0f0f0f0f;
}

INLINE Floats int4_scale(const int32_t *pairs, int vector) { return (Floats)(INTS_AT(pairs + vector * LANES) << 16); }
INLINE Floats int4_zero(const int32_t *pairs, int vector) { return (Floats)(INTS_AT(pairs + vector * LANES) & -65536); }

/* Prefetches a step's part of the bytes that lie ahead of a group. */
INLINE void prefetch(int format, const char *group, int step, int steps) {
    int bytes = group_bytes(format) / steps;
    EACH(line, divide_up(bytes, 64)) __builtin_prefetch(group + PREFETCH_BYTES + step * bytes + 64 * line);
}

INLINE void add_float_group(int format, int rows, int vector, const char *group, const int32_t *pairs, const float *x,
                            Floats totals[][VECTORS]) {
    Floats sums[TILE_ROWS][2], zeros[2] = {0};
    EACH(m, rows) EACH(n, 2) sums[m][n] = SPLAT(0);
    if (format == INT4) EACH(n, 2) zeros[n] = int4_zero(pairs, vector + n);
    _Pragma("GCC unroll 1") for (int step = 0; step < GROUP / 2; step++) {
        if (!vector) prefetch(format, group, step, GROUP / 2);
        const char *two_inputs = group + step * (group_bytes(format) / (GROUP / 2));
        EACH(k, 2) {
            Floats loaded[2];
            EACH(n, 2) loaded[n] = weights(format, two_inputs, k, vector + n, zeros[n]);
            EACH(m, rows) EACH(n, 2) sums[m][n] = FMA(SPLAT(x[m * GROUP + 2 * step + k]), loaded[n], sums[m][n]);
        }
    }
    EACH(m, rows) EACH(n, 2) {
        Floats *total = &totals[m][vector + n];
        if (format == INT4) *total = FMA(sums[m][n], int4_scale(pairs, vector + n), *total);
        else *total += sums[m][n];
    }
}

INLINE void add_byte_group(int format, int has_vnni, int rows, int vector, const char *group, const int32_t *pairs,
                           const ByteGroup *x, Floats totals[][VECTORS]) {
    Ints sums[TILE_ROWS][2];
    EACH(m, rows) EACH(n, 2) sums[m][n] = (Ints)V(set1_epi32)(format == INT8_DOT ? x[m].offset : 0);
    _Pragma("GCC unroll 1") for (int quad = 0; quad < GROUP / 4; quad++) {
        if (!vector) prefetch(format, group, quad, GROUP / 4);
        Ints loaded[2];
        EACH(n, 2) loaded[n] = byte_weights(format, group, quad, vector + n);
        EACH(m, rows) {
            int32_t four;
            memcpy(&four, x[m].values + 4 * quad, 4);
            EACH(n, 2) sums[m][n] = add_byte_products(has_vnni, sums[m][n], loaded[n], (Ints)V(set1_epi32)(four));
        }
    }
    EACH(m, rows) EACH(n, 2) {
        Floats product = FLOATS(sums[m][n]);
        if (format == INT4_DOT)
            product = FMA(int4_zero(pairs, vector + n), SPLAT(x[m].offset / 128), product) * int4_scale(pairs, vector + n);
        totals[m][vector + n] = FMA(product, SPLAT(x[m].scale), totals[m][vector + n]);
    }
}

INLINE void tile(int format, int has_vnni, int rows, const Matrix *w, int64_t panel, const void *x, Floats totals[][VECTORS]) {
    int64_t groups = w->inputs / GROUP;
    EACH(m, rows) EACH(n, VECTORS) totals[m][n] = SPLAT(0);
    for (int64_t group = 0; group < groups; group++) {
        const char *values = w->values + (panel * groups + group) * group_bytes(format);
        const int32_t *pairs = is_int4(format) ? (const int32_t *)w->scales + (panel * groups + group) * PANEL : NULL;
        if (pairs) EACH(line, 2) __builtin_prefetch(pairs + 8 * PANEL + 16 * line);
        EACH(half, VECTORS / 2) {
            if (is_dot(format)) add_byte_group(format, has_vnni, rows, 2 * half, values, pairs, (const ByteGroup *)x + group * rows, totals);
            else add_float_group(format, rows, 2 * half, values, pairs, (const float *)x + group * rows * GROUP, totals);
        }
        if (rows * VECTORS > SUMS / 2) __asm__("" ::: "memory"); /* The totals would crowd the sums out of the registers. */
    }
}

typedef void Tile(int rows, const Matrix *w, int64_t panel, const void *x, Floats totals[][VECTORS]);

#define DEFINE_TILE(name, format, has_vnni)                                                              \
    static void name(int rows, const Matrix *w, int64_t panel, const void *x, Floats totals[][VECTORS]) { \
        EACH(m, TILE_ROWS) if (rows == m + 1) tile(format, has_vnni, m + 1, w, panel, x, totals);         \
    }
DEFINE_TILE(fp32_tile, FP32, 0)
DEFINE_TILE(bf16_tile, BF16, 0)
DEFINE_TILE(fp16_tile, FP16, 0)
DEFINE_TILE(int8_tile, INT8, 0)
DEFINE_TILE(int4_tile, INT4, 0)
DEFINE_TILE(int8_dot_tile, INT8_DOT, 0)
DEFINE_TILE(int4_dot_tile, INT4_DOT, 0)
DEFINE_TILE(int8_vnni_tile, INT8_DOT, 1)
DEFINE_TILE(int4_vnni_tile, INT4_DOT, 1)

static Tile *const TILES[2][FORMATS] = {
    {fp32_tile, bf16_tile, fp16_tile, int8_tile, int4_tile, int8_dot_tile, int4_dot_tile},
    {fp32_tile, bf16_tile, fp16_tile, int8_tile, int4_tile, int8_vnni_tile, int4_vnni_tile},
};

/* Computes one panel's outputs for the tile of rows that starts at `row`, and returns how many rows that has. */
INLINE int compute_tile(Inputs inputs, int64_t row, int64_t panel, Floats results[][VECTORS]) {
    const Matrix *w = inputs.matrix;
    int rows = least(TILE_ROWS, inputs.rows - row);
    const float *scales = w->format == INT8 || w->format == INT8_DOT ? (const float *)w->scales + panel * PANEL : NULL;
    if (scales) EACH(line, 2) __builtin_prefetch(scales + 16 * line);
    TILES[uses_vnni][w->format](rows, w, panel, group_at(inputs, row, 0), results);
    if (scales)
        for (int m = 0; m < rows; m++) EACH(n, VECTORS) results[m][n] *= AT(scales + n * LANES);
    if (w->bias)
        for (int m = 0; m < rows; m++) EACH(n, VECTORS) results[m][n] += AT(w->bias + panel * PANEL + n * LANES);
    return rows;
}

/* Products. */

typedef struct {
    Inputs inputs, next;
    const float *add;
    float *y;
    int64_t panels, task_panels, task_rows, tasks_across;
} Product;

INLINE void write_tile(const Product *p, int64_t row, int64_t panel) {
    int64_t outputs = p->inputs.matrix->outputs, count = least(PANEL, outputs - panel * PANEL);
    _Alignas(64) Floats results[TILE_ROWS][VECTORS];
    for (int64_t m = row; m < least(p->inputs.rows, row + TILE_ROWS); m++)
        EACH(line, 2) __builtin_prefetch(p->y + m * outputs + panel * PANEL + 16 * line, 1);
    int rows = compute_tile(p->inputs, row, panel, results);
    for (int m = 0; m < rows; m++) {
        int64_t at = (row + m) * outputs + panel * PANEL;
        if (count == PANEL) {
            if (p->add) EACH(n, VECTORS) results[m][n] += AT(p->add + at + n * LANES);
            EACH(n, VECTORS) AT(p->y + at + n * LANES) = results[m][n];
        } else {
            for (int i = 0; i < count; i++) p->y[at + i] = ((float *)results[m])[i] + (p->add ? p->add[at + i] : 0);
        }
    }
}

INLINE void gate_tile(const Product *p, int64_t row, int64_t panel) {
    _Alignas(64) Floats gates[TILE_ROWS][VECTORS], values[TILE_ROWS][VECTORS];
    int rows = compute_tile(p->inputs, row, panel, gates);
    compute_tile(p->inputs, row, p->panels + panel, values);
    for (int m = 0; m < rows; m++) {
        EACH(n, VECTORS) values[m][n] *= silu(gates[m][n]);
        store_group(p->next, row + m, panel, values[m]);
    }
}

static void product_task(const void *context, int64_t index) {
    const Product *p = context;
    int64_t first_row = index / p->tasks_across * p->task_rows, first_panel = index % p->tasks_across * p->task_panels;
    for (int64_t row = first_row; row < least(p->inputs.rows, first_row + p->task_rows); row += TILE_ROWS) {
        for (int64_t panel = first_panel; panel < least(p->panels, first_panel + p->task_panels); panel++) {
            if (p->y) write_tile(p, row, panel);
            else gate_tile(p, row, panel);
        }
    }
}

static void run_product(Team team, Product *p) {
    const Matrix *w = p->inputs.matrix;
    int64_t rows = p->inputs.rows, tasks_down = divide_up(rows, TASK_ROWS);
    if (!rows) return;
    p->task_rows = divide_up(divide_up(rows, tasks_down), TILE_ROWS) * TILE_ROWS;
    p->task_panels = divide_up(TASK_INPUTS, w->inputs);
    p->tasks_across = divide_up(p->panels, p->task_panels);
    parallel_for(team, tasks_down * p->tasks_across, w->outputs * w->inputs * (rows + 4) / 100, product_task, p);
}

void multiply_inputs(Team team, Inputs inputs, const float *add, float *y) {
    run_product(team, &(Product){.inputs = inputs, .add = add, .y = y, .panels = divide_up(inputs.matrix->outputs, PANEL)});
}

void multiply_gated(Team team, Inputs inputs, Inputs next) {
    run_product(team, &(Product){.inputs = inputs, .next = next, .panels = inputs.matrix->outputs / 2 / PANEL});
}

/* y = x @ w.T + bias + add, after an RMS norm of x unless `norm` is null. It returns whether it had the memory. */
EXPORT int multiply(const Matrix *w, int64_t rows, const float *x, const float *norm, double epsilon, const float *add,
                    float *y, int64_t threads, int64_t kind) {
    Team team = team_of(threads, kind);
    Inputs inputs = {w, rows, allocate(rows * w->inputs * sizeof(float))};
    if (!inputs.groups) return 0;
    prepare_inputs(team, inputs, x, norm, epsilon);
    multiply_inputs(team, inputs, add, y);
    free(inputs.groups);
    return 1;
}

/* Widening. */

typedef struct {
    const Matrix *w;
    float *y;
} Widening;

INLINE Floats scaled_weights(const Matrix *w, int format, int64_t panel, int64_t input, int vector) {
    int64_t group = panel * (w->inputs / GROUP) + input / GROUP;
    const char *values = w->values + group * group_bytes(format);
    const int32_t *pairs = is_int4(format) ? (const int32_t *)w->scales + group * PANEL : NULL;
    Floats zero = is_int4(format) ? int4_zero(pairs, vector) : SPLAT(128);
    Floats plain;
    if (is_dot(format)) plain = FLOATS(byte_weights(format, values, input % GROUP / 4, vector) >> (int)(input % 4 * 8) & 255) - zero;
    else plain = weights(format, values, input % GROUP, vector, zero);
    if (is_int4(format)) return plain * int4_scale(pairs, vector);
    if (w->scales) return plain * AT((const float *)w->scales + panel * PANEL + vector * LANES);
    return plain;
}

static void widen_panel(const void *context, int64_t panel) {
    const Matrix *w = ((const Widening *)context)->w;
    float *y = ((const Widening *)context)->y + panel * PANEL * w->inputs;
    for (int vector = 0; vector < VECTORS; vector++) {
        int64_t outputs = w->outputs - panel * PANEL - vector * LANES;
        for (int64_t input = 0; input < w->inputs; input += LANES) {
            Floats square[LANES] = {0};
            EACH(format, FORMATS) {
                if (format == w->format)
                    for (int k = 0; k < LANES; k++) square[k] = scaled_weights(w, format, panel, input + k, vector);
            }
            transpose(square);
            EACH(n, LANES) if (n < outputs) AT(y + (vector * LANES + n) * w->inputs + input) = square[n];
        }
    }
}

/* Writes the matrix to y as [outputs, inputs] in fp32. */
EXPORT void widen(const Matrix *w, float *y, int64_t threads) {
    Team team = team_of(threads, OPENMP_THREADS);
    parallel_for(team, divide_up(w->outputs, PANEL), w->outputs * w->inputs / 4, widen_panel, &(Widening){w, y});
}
