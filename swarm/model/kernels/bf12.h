/* bf16 weights in 12 bits, with no loss. Decoding is bound by the bytes that it reads, so this makes it faster.
 *
 * Nearly all weights of a matrix have one of 16 high bytes, which hold the sign and most of the exponent. A weight keeps
 * its low byte, and 4 bits name its high byte. Each of the others is stored as zero, and listed as an outlier.
 */
#pragma once
#include "simd.h"

/* AVX2 has too few registers: one row would gain a seventh, but a batch would lose a quarter or more. */
enum { HAS_BF12 = LANES == 16 };

typedef struct {
    int32_t place; /* This is its index among its panel's weights. */
    float value;
} Outlier;

/* Four vectors of bf16 become three: two of low bytes, and one that has the 4 bits of both. */
enum { VECTOR_BYTES = 4 * LANES, BF12_RUN = 2 * VECTOR_BYTES };

INLINE void expand_run(const char *run, Register high_bytes, Ints expanded[4]) {
    Ints codes = INTS_AT(run + 2 * VECTOR_BYTES);
    EACH(half, 2) {
        Register low = (Register)INTS_AT(run + half * VECTOR_BYTES);
        Register high = V(shuffle_epi8)(high_bytes, (Register)(codes >> 4 * half & 0x0f0f0f0f));
        expanded[2 * half] = (Ints)V(unpacklo_epi8)(low, high);
        expanded[2 * half + 1] = (Ints)V(unpackhi_epi8)(low, high);
    }
}
