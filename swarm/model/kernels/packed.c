/* The weights of a quantized checkpoint, laid out as in packed_weight.py. A run of 16 never straddles a block. */
#include "simd.h"

typedef struct {
    const uint8_t *codes;
    const float *table, *scales, *zeros; /* table and zeros may be null */
    const int32_t *groups;               /* each input's block, or null if they are in order */
    int64_t bits, is_signed, zero, outputs, inputs, block_outputs, block_inputs, blocks_across;
} Packed;

static void unpack_row(const Packed *packed, int64_t row, float *restrict y) {
    const Packed w = *packed;
    int64_t bytes = w.inputs * w.bits / 8, first_block = row / w.block_outputs * w.blocks_across;
    const uint8_t *codes = w.codes + row * bytes;
    const float *scales = w.scales + first_block, *zeros = w.zeros ? w.zeros + first_block : 0;
    Floats scale = {0}, zero = SPLAT(w.zero);
    int64_t input = 0, block = 0, block_end = 0;
    for (int shift = 0; shift < 8; shift += w.bits) {
        for (int64_t byte = 0; byte < bytes; byte += LANES, input += LANES) {
            Ints code = WIDEN(epu8, codes + byte) >> shift & ((1 << w.bits) - 1);
            if (w.is_signed) code = code << 24 >> 24;
            if (w.groups) {
                Ints group = INTS_AT(w.groups + input);
                scale = GATHER(scales, group);
                if (zeros) zero = GATHER(zeros, group);
            } else if (input == block_end) {
                scale = SPLAT(scales[block]);
                if (zeros) zero = SPLAT(zeros[block]);
                block++, block_end += w.block_inputs;
            }
            AT(y + input) = ((w.table ? GATHER(w.table, code) : FLOATS(code)) - zero) * scale;
        }
    }
}

EXPORT void unpack(const Packed *w, float *y, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t row = 0; row < w->outputs; row++) unpack_row(w, row, y + row * w->inputs);
}

/* y = x @ w.T for a few rows. One row of the weights is unpacked at a time, so it stays in the cache. */
EXPORT void multiply_packed(const Packed *w, int64_t rows, const float *x, float *y, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t output = 0; output < w->outputs; output++) {
        float weights[w->inputs];
        unpack_row(w, output, weights);
        for (int64_t row = 0; row < rows; row++) {
            const float *inputs = x + row * w->inputs;
            Floats sums[16 / LANES] = {0};
            for (int64_t i = 0; i < w->inputs; i += 16)
                EACH(part, 16 / LANES) sums[part] += AT(inputs + i + part * LANES) * AT(weights + i + part * LANES);
            EACH(part, 16 / LANES - 1) sums[0] += sums[part + 1];
            y[row * w->outputs + output] = sum(sums[0]);
        }
    }
}
