/* Products with frozen matrices. ops/cpu_linear.py lays the matrices out. */
#pragma once
#include "bf12.h"
#include "team.h"

/* The formats that end in DOT are multiplied in integers, with activations that are rounded to 8 bits. */
enum { FP32, BF16, FP16, INT8, INT4, INT8_DOT, INT4_DOT, BF12, FORMATS };
enum { PANEL = 32, GROUP = 32 }; /* A panel has this many outputs, and a group has this many inputs. */

typedef struct {
    const char *values; /* Each panel is consecutive, in the order of its inputs. */
    const void *scales; /* int8 has a float for each output, and int4 [panels, groups, PANEL] of a bf16 scale and zero. */
    const float *bias;  /* It may be null. Like the scales, it is padded to whole panels. */
    int64_t format, outputs, inputs;
    /* Only BF12 has these. */
    const uint8_t *high_bytes;
    const int64_t *outlier_starts;
    const Outlier *outliers;
} Matrix;

/* Rows of activations, in the order and the number format in which a product with `matrix` reads them. */
typedef struct {
    const Matrix *matrix;
    int64_t rows;
    void *groups; /* It has room for the rows in fp32. */
} Inputs;

/* Fills `inputs` from x, after an RMS norm unless `norm` is null. */
void prepare_inputs(Team team, Inputs inputs, const float *x, const float *norm, float epsilon);

/* y = inputs @ matrix.T + bias + add, where `add` may be null or y. */
void multiply_inputs(Team team, Inputs inputs, const float *add, float *y);

/* The matrix has the gates and then the values. This fills `next` with silu(gates) * values. */
void multiply_gated(Team team, Inputs inputs, Inputs next);
