/* Compresses bf16 weights into the layout of bf12.h. */
#include "bf12.h"

enum { NO_CODE = 16 };

/* `high_bytes` has 16, of which the first is 0. `starts` gets where each panel's outliers start, and where the last
 * one's end. It returns 0 if there are more than `capacity` of them, or if this build does not use the format. */
EXPORT int compress(const uint16_t *weights, int64_t panels, int64_t panel_weights, const uint8_t *high_bytes,
                    uint8_t *run, int64_t *starts, Outlier *outliers, int64_t capacity) {
    uint8_t codes[256];
    int64_t count = 0;
    if (!HAS_BF12) return 0;
    memset(codes, NO_CODE, sizeof codes);
    for (int code = 15; code >= 0; code--) codes[high_bytes[code]] = code;
    for (int64_t panel = 0; panel < panels; panel++, weights += panel_weights) {
        starts[panel] = count;
        for (int64_t first = 0; first < panel_weights; first += BF12_RUN, run += 3 * VECTOR_BYTES) {
            for (int byte = 0; byte < VECTOR_BYTES; byte++) {
                uint8_t both_codes = 0;
                EACH(half, 2) {
                    /* Unpacking takes the first 8 of each 16 bytes to one vector, and the rest to the next. */
                    int64_t place = first + (2 * half + byte / 8 % 2) * (VECTOR_BYTES / 2) + byte / 16 * 8 + byte % 8;
                    uint32_t weight = weights[place];
                    if (codes[weight >> 8] == NO_CODE) {
                        if (count == capacity) return 0;
                        union { uint32_t bits; float value; } widened = {weight << 16};
                        outliers[count++] = (Outlier){place, widened.value};
                        weight = 0;
                    }
                    run[half * VECTOR_BYTES + byte] = weight;
                    both_codes |= codes[weight >> 8] << 4 * half;
                }
                run[2 * VECTOR_BYTES + byte] = both_codes;
            }
        }
    }
    starts[panels] = count;
    return 1;
}
