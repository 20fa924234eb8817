/* A vector holds the weights of several outputs for one input, so no sum crosses lanes. Each output adds up its groups
 * in the same order whatever the number of rows or threads, so a row's result is the same to the bit in any batch.
 */
#include "tile.h"

enum { PREFETCH_BYTES = 4096 };

EXPORT int64_t uses_vnni; /* Tests clear it, to run what older processors do. */

__attribute__((constructor)) static void detect_vnni(void) {
    __builtin_cpu_init();
    uses_vnni = __builtin_cpu_supports(DOT_FEATURE) != 0;
}

/* Prefetches a step's part of the bytes that lie ahead of a group. */
INLINE void prefetch(int format, const char *group, int step, int steps) {
    int bytes = group_bytes(format) / steps;
    EACH(line, divide_up(bytes, 64)) __builtin_prefetch(group + PREFETCH_BYTES + step * bytes + 64 * line);
}

static void add_outliers(int rows, const Matrix *w, int64_t panel, const float *x, Floats totals[][VECTORS]) {
    for (const Outlier *each = w->outliers + w->outlier_starts[panel]; each < w->outliers + w->outlier_starts[panel + 1]; each++) {
        const float *inputs = x + input_of(*each) / GROUP * rows * GROUP + input_of(*each) % GROUP;
        int32_t lane = output_of(*each) % LANES, vector = output_of(*each) / LANES;
        Floats weights = choose(LANE_INDICES == lane, SPLAT(each->value), SPLAT(0));
        for (int m = 0; m < rows; m++) totals[m][vector] = FMA(SPLAT(inputs[m * GROUP]), weights, totals[m][vector]);
    }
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

INLINE void add_bf12_group(int rows, const Matrix *w, const char *group, const float *x, Floats totals[][VECTORS]) {
    enum { RUNS = PANEL * GROUP / BF12_RUN };
    Register high_bytes = REPEAT_16_BYTES(w->high_bytes);
    Floats sums[TILE_ROWS][VECTORS];
    EACH(m, rows) EACH(n, VECTORS) sums[m][n] = SPLAT(0);
    _Pragma("GCC unroll 1") for (int run = 0; run < RUNS; run++, x += GROUP / RUNS) {
        Ints expanded[4];
        prefetch(BF12, group, run, RUNS);
        expand_run(group + run * 3 * VECTOR_BYTES, high_bytes, expanded);
        EACH(input, GROUP / RUNS) {
            Floats loaded[VECTORS];
            EACH(n, VECTORS) loaded[n] = widen_bf16(expanded[input / 2 * VECTORS + n], input);
            EACH(m, rows) EACH(n, VECTORS) sums[m][n] = FMA(SPLAT(x[m * GROUP + input]), loaded[n], sums[m][n]);
        }
    }
    EACH(m, rows) EACH(n, VECTORS) totals[m][n] += sums[m][n];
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
        const float *floats = (const float *)x + group * rows * GROUP;
        if (is_dot(format)) {
            EACH(half, VECTORS / 2) add_byte_group(format, has_vnni, rows, 2 * half, values, pairs, (const ByteGroup *)x + group * rows, totals);
        } else if (format == BF12) {
            if (HAS_BF12) add_bf12_group(rows, w, values, floats, totals);
        } else {
            EACH(half, VECTORS / 2) add_float_group(format, rows, 2 * half, values, pairs, floats, totals);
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
DEFINE_TILE(bf12_tile, BF12, 0)
DEFINE_TILE(int8_dot_tile, INT8_DOT, 0)
DEFINE_TILE(int4_dot_tile, INT4_DOT, 0)
DEFINE_TILE(int8_vnni_tile, INT8_DOT, 1)
DEFINE_TILE(int4_vnni_tile, INT4_DOT, 1)

static Tile *const TILES[2][FORMATS] = {
    {fp32_tile, bf16_tile, fp16_tile, int8_tile, int4_tile, int8_dot_tile, int4_dot_tile, bf12_tile},
    {fp32_tile, bf16_tile, fp16_tile, int8_tile, int4_tile, int8_vnni_tile, int4_vnni_tile, bf12_tile},
};

void compute_tile(const Matrix *w, int rows, const void *x, int64_t panel, Floats results[][VECTORS]) {
    const float *scales = w->format == INT8 || w->format == INT8_DOT ? (const float *)w->scales + panel * PANEL : NULL;
    if (scales) EACH(line, 2) __builtin_prefetch(scales + 16 * line);
    if (w->outliers) EACH(line, 2) __builtin_prefetch(w->outliers + w->outlier_starts[panel] + 8 * line);
    TILES[uses_vnni][w->format](rows, w, panel, x, results);
    if (w->outliers) add_outliers(rows, w, panel, x, results);
    if (scales)
        for (int m = 0; m < rows; m++) EACH(n, VECTORS) results[m][n] *= AT(scales + n * LANES);
    if (w->bias)
        for (int m = 0; m < rows; m++) EACH(n, VECTORS) results[m][n] += AT(w->bias + panel * PANEL + n * LANES);
}
