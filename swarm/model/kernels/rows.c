/* Single steps of a block, for the batches that Python takes through it step by step. */
#include "rows.h"

/* It rises whenever an exported function or a layout changes, and cpu.py ignores a build with another. */
EXPORT const int64_t interface_version = 5;

EXPORT void normalize(int64_t rows, int64_t width, const float *x, const float *weight, double epsilon, float *y) {
    for (; rows--; x += width, y += width) normalize_row(x, width, weight, epsilon, y);
}

/* Each row of x has the gates, then the values. */
EXPORT void gate(int64_t rows, int64_t width, const float *x, float *y) {
    for (; rows--; x += 2 * width, y += width)
        for (int64_t i = 0; i < width; i += LANES) AT(y + i) = silu(AT(x + i)) * AT(x + width + i);
}

/* Applies RoPE in place, to the first heads of each row. */
EXPORT void rotate(int64_t rows, int64_t stride, int64_t heads, int64_t size, float *x, const float *cos, const float *sin) {
    for (; rows--; x += stride, cos += size, sin += size)
        for (int64_t head = 0; head < heads; head++) rotate_head(x + head * size, size, cos, sin);
}
