/* Vectors of floats and integers. The kernels are built twice, for AVX-512 and for AVX2, and only this file differs. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

#ifdef __AVX512F__
#define LANES 16
#define SUMS 24 /* This many registers may hold sums. */
#define V(name) _mm512_##name
#else
#define LANES 8
#define SUMS 12
#define V(name) _mm256_##name
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Floats *)(pointer))
#define INTS_AT(pointer) (*(Ints *)(pointer))
#define FLOATS(integers) __builtin_convertvector(integers, Floats)
#define SPLAT(value) ((Floats)V(set1_ps)(value))
#define FMA(a, b, c) ((Floats)V(fmadd_ps)(a, b, c))
#define MAX(a, b) ((Floats)V(max_ps)(a, b)) /* It is b where either is NaN. */

#ifdef __AVX512F__
typedef __m512i Register;
#define LANE_INDICES ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define WIDEN(kind, from) ((Ints)V(cvt##kind##_epi32)(_mm_loadu_si128((const void *)(from))))
#define LOAD_HALVES(from) _mm256_loadu_si256((const void *)(from))
#define GATHER(from, at) ((Floats)_mm512_i32gather_ps((__m512i)(at), from, 4))
#define COMPARE(a, relation, b) ((uint32_t)_mm512_cmp_ps_mask(a, b, relation))
#define REPEAT_16_BYTES(from) _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(from)))
#define DOT_INSTRUCTION "vpdpbusd"
#define DOT_FEATURE "avx512vnni"

INLINE float sum(Floats a) { return _mm512_reduce_add_ps(a); }
INLINE float largest(Floats a) { return _mm512_reduce_max_ps(a); }
INLINE void store_bytes(int8_t *to, Ints a) { _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i)a)); }

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    Ints from = (LANE_INDICES >> 1) + ((LANE_INDICES & 1) << 4);
    *low = _mm512_permutex2var_ps(a, (__m512i)from, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(from + 8), b);
}
#else
typedef __m256i Register;
#define LANE_INDICES ((Ints){0, 1, 2, 3, 4, 5, 6, 7})
#define WIDEN(kind, from) ((Ints)V(cvt##kind##_epi32)(_mm_loadl_epi64((const void *)(from))))
#define LOAD_HALVES(from) _mm_loadu_si128((const void *)(from))
#define GATHER(from, at) ((Floats)_mm256_i32gather_ps(from, (__m256i)(at), 4))
#define COMPARE(a, relation, b) ((uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(a, b, relation)))
#define REPEAT_16_BYTES(from) _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(from)))
#define DOT_INSTRUCTION "%{vex%} vpdpbusd"
#define DOT_FEATURE "avxvnni"

INLINE float sum(Floats a) {
    __m128 four = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float largest(Floats a) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

INLINE void store_bytes(int8_t *to, Ints a) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(halves, halves));
}

INLINE void interleave(Floats a, Floats b, Floats *low, Floats *high) {
    __m256 first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE void *allocate(int64_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

/* Each lane of `condition` is all ones or all zeros. */
INLINE Floats choose(Ints condition, Floats yes, Floats no) { return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no)); }

INLINE void transpose(Floats rows[LANES]) {
    EACH(stage, LANES == 16 ? 4 : 3) {
        Floats next[LANES];
        EACH(i, LANES / 2) interleave(rows[i], rows[i + LANES / 2], &next[2 * i], &next[2 * i + 1]);
        EACH(i, LANES) rows[i] = next[i];
    }
}

INLINE Floats exponential(Floats x) {
    x = V(min_ps)(SPLAT(88), MAX(SPLAT(-87), x)); /* In this order, NaN passes. */
    Ints power = (Ints)V(cvtps_epi32)(x * 1.44269504f);
    Floats whole = FLOATS(power), r = FMA(whole, SPLAT(2.12194440e-4f), FMA(whole, SPLAT(-0.693359375f), x));
    Floats series = r * (1.f / 5040) + 1.f / 720;
    series = ((((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1;
    return (series * r + 1) * (Floats)((power + 127) << 23);
}

/* A term of a softmax, for x <= 0. Negligible terms are 0, because products with subnormal results are slow. */
INLINE Floats softmax_term(Floats x) { return choose(x < -60, SPLAT(0), exponential(x)); }

INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

/* Adds to each lane of `sums` the products of its four unsigned bytes in `a` and its four signed bytes in `b`. */
INLINE Ints add_byte_products(int has_vnni, Ints sums, Ints a, Ints b) {
    if (has_vnni) {
        /* The intrinsic would let the compiler use VNNI anywhere in the function. */
        __asm__(DOT_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
        return sums;
    }
    Register even = V(madd_epi16)((Register)(a & 0x00ff00ff), V(srai_epi16)(V(slli_epi16)((Register)b, 8), 8));
    Register odd = V(madd_epi16)(V(srli_epi16)((Register)a, 8), V(srai_epi16)((Register)b, 8));
    return sums + (Ints)even + (Ints)odd;
}
