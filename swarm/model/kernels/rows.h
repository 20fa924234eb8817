/* What lies between the products, for one row. Every width is a multiple of 16. */
#pragma once
#include "simd.h"

INLINE float inverse_rms(const float *x, int64_t width, float epsilon) {
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) squares = FMA(AT(x + i), AT(x + i), squares);
    return 1 / sqrtf(sum(squares) / width + epsilon);
}

INLINE void normalize_row(const float *x, int64_t width, const float *weight, float epsilon, float *y) {
    float scale = inverse_rms(x, width, epsilon);
    for (int64_t i = 0; i < width; i += LANES) AT(y + i) = AT(x + i) * scale * AT(weight + i);
}

INLINE void rotate_head(float *restrict head, int64_t size, const float *cos, const float *sin) {
    for (int64_t half = size / 2, i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = fmaf(low, cos[i], -high * sin[i]);
        head[half + i] = fmaf(high, cos[i], low * sin[i]);
    }
}
