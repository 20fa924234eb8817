/* How each format's weights are read. They stay narrow in memory, and are widened in registers. */
#pragma once
#include "matrix.h"

enum { VECTORS = PANEL / LANES };

INLINE int is_dot(int format) { return format == INT8_DOT || format == INT4_DOT; }
INLINE int is_int4(int format) { return format == INT4 || format == INT4_DOT; }

/* The bytes of one group of one panel. */
INLINE int64_t group_bytes(int format) {
    int bits = format == FP32 ? 32 : format == BF16 || format == FP16 ? 16 : format == BF12 ? 12 : is_int4(format) ? 4 : 8;
    return PANEL * GROUP * bits / 8;
}

/* Each lane of `pairs` has the weights of an even input and the next. */
INLINE Floats widen_bf16(Ints pairs, int input) {
    if (input % 2) return (Floats)(pairs & -65536);
    return (Floats)(pairs << 16);
}

/* One vector of a group's weights for one input, before any scale. `zero` is int4's zero point. */
INLINE Floats weights(int format, const char *group, int input, int vector, Floats zero) {
    int output = vector * LANES;
    if (format == FP32) return AT(group + 4 * (input * PANEL + output));
    if (format == FP16) return V(cvtph_ps)(LOAD_HALVES(group + 2 * (input * PANEL + output)));
    if (format == INT8) return FLOATS(WIDEN(epi8, group + input * PANEL + output));
    if (format == BF16) return widen_bf16(INTS_AT(group + 4 * (input / 2 * PANEL + output)), input);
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

INLINE int64_t input_of(Outlier outlier) { return outlier.place / (2 * PANEL) * 2 + outlier.place % 2; }
INLINE int64_t output_of(Outlier outlier) { return outlier.place / 2 % PANEL; }
