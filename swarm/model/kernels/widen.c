/* Turns a frozen matrix back into an ordinary one, for backward passes and adapters. */
#include "formats.h"

typedef struct {
    const Matrix *w;
    float *y;
} Widening;

/* Turns a group of BF12 into one of BF16, which lacks the outliers. */
INLINE void expand_group(const Matrix *w, const char *group, Ints *expanded) {
    Register high_bytes = REPEAT_16_BYTES(w->high_bytes);
    for (int run = 0; run < PANEL * GROUP / BF12_RUN; run++) expand_run(group + run * 3 * VECTOR_BYTES, high_bytes, expanded + 4 * run);
}

/* One vector of weights for one input of a group, whose bytes are `values`. */
INLINE Floats scaled_weights(const Matrix *w, int format, int64_t panel, int64_t group, const char *values, int input, int vector) {
    const int32_t *pairs = is_int4(format) ? (const int32_t *)w->scales + (panel * (w->inputs / GROUP) + group) * PANEL : NULL;
    Floats zero = is_int4(format) ? int4_zero(pairs, vector) : SPLAT(128);
    Floats plain;
    if (is_dot(format)) plain = FLOATS(byte_weights(format, values, input / 4, vector) >> input % 4 * 8 & 255) - zero;
    else plain = weights(format == BF12 ? BF16 : format, values, input, vector, zero);
    if (is_int4(format)) return plain * int4_scale(pairs, vector);
    if (w->scales) return plain * AT((const float *)w->scales + panel * PANEL + vector * LANES);
    return plain;
}

static void widen_panel(const void *context, int64_t panel) {
    const Matrix *w = ((const Widening *)context)->w;
    float *y = ((const Widening *)context)->y + panel * PANEL * w->inputs;
    int64_t groups = w->inputs / GROUP, outputs = w->outputs - panel * PANEL;
    for (int64_t group = 0; group < groups; group++) {
        _Alignas(64) Ints expanded[PANEL * GROUP / 2 / LANES];
        const char *values = w->values + (panel * groups + group) * group_bytes(w->format);
        if (w->format == BF12) {
            expand_group(w, values, expanded);
            values = (const char *)expanded;
        }
        for (int square = 0; square < VECTORS * GROUP / LANES; square++) {
            int vector = square / (GROUP / LANES), input = square % (GROUP / LANES) * LANES;
            Floats lines[LANES] = {0};
            EACH(format, FORMATS) {
                if (format == w->format)
                    for (int k = 0; k < LANES; k++) lines[k] = scaled_weights(w, format, panel, group, values, input + k, vector);
            }
            transpose(lines);
            EACH(n, LANES) if (vector * LANES + n < outputs) AT(y + (vector * LANES + n) * w->inputs + group * GROUP + input) = lines[n];
        }
    }
    if (!w->outliers) return;
    for (const Outlier *each = w->outliers + w->outlier_starts[panel]; each < w->outliers + w->outlier_starts[panel + 1]; each++)
        if (output_of(*each) < outputs) y[output_of(*each) * w->inputs + input_of(*each)] = each->value;
}

/* Writes the matrix to y as [outputs, inputs] in fp32. */
EXPORT void widen(const Matrix *w, float *y, int64_t threads) {
    Team team = team_of(threads, OPENMP_THREADS);
    parallel_for(team, divide_up(w->outputs, PANEL), w->outputs * w->inputs / 4, widen_panel, &(Widening){w, y});
}
