/* The innermost part of a product: a few rows times one panel. */
#pragma once
#include "formats.h"

enum { TILE_ROWS = SUMS / 2 };

/* A group of activations in 8 bits, each of which stands for `scale` times its value. */
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset; /* It is -128 times their sum, which makes up for weights that are stored without a sign. */
} ByteGroup;

/* x has [groups, rows] of either ByteGroup or GROUP floats, as the matrix's format requires. */
void compute_tile(const Matrix *w, int rows, const void *x, int64_t panel, Floats results[][VECTORS]);
