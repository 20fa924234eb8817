/* The sampler. It picks the tokens that ops/torch_sampling.py picks, in a few passes over each row and with no sort. */
#include <stdatomic.h>

#include "team.h"

enum { NOT_FINITE = -1 };

/* These three are the records of ops/sampling_batch.py. */
typedef struct {
    int64_t seed;
    float temperature, top_p, min_p, repetition_penalty;
    int32_t top_k, given, alternatives, mask;
} Settings;

typedef struct {
    int32_t row, token;
    float value;
} Bias;

typedef struct {
    int32_t row, token;
} Seen;

typedef struct {
    float *logits;
    const Settings *settings;
    const Bias *biases; /* These two are sorted by row. */
    const Seen *seen;
    const uint32_t *masks;
    int32_t *tokens;
    float *logprobs; /* These three are null if no row asks for them. */
    int32_t *top_ids;
    float *top_logprobs;
    int64_t rows, vocabulary, bias_count, seen_count, mask_words, alternatives;
} Sampling;

typedef struct {
    float *values;
    int64_t count;
} Row;

/* Beyond the row's end, the values are -inf. */
INLINE Floats load(Row row, int64_t at) {
    if (__builtin_expect(at + LANES <= row.count, 1)) return AT(row.values + at);
    float padded[LANES];
    for (int lane = 0; lane < LANES; lane++) padded[lane] = at + lane < row.count ? row.values[at + lane] : -INFINITY;
    return AT(padded);
}

/* It is NaN if any value is. */
static float highest_of(Row row) {
    Floats top[4];
    Ints is_nan = {0};
    EACH(part, 4) top[part] = SPLAT(-INFINITY);
    for (int64_t at = 0; at < row.count; at += 4 * LANES) {
        EACH(part, 4) {
            Floats values = load(row, at + part * LANES);
            top[part] = MAX(values, top[part]);
            is_nan |= values != values;
        }
    }
    return sum(FLOATS(is_nan)) ? NAN : largest(MAX(MAX(top[0], top[1]), MAX(top[2], top[3])));
}

static int32_t first_index_of(Row row, float value) {
    for (int64_t at = 0;; at += LANES) {
        uint32_t found = COMPARE(load(row, at), _CMP_EQ_OQ, SPLAT(value));
        if (found) return at + __builtin_ctz(found);
    }
}

static int64_t count_from(Row row, float floor) {
    int64_t count = 0;
    for (int64_t at = 0; at < row.count; at += LANES) count += __builtin_popcount(COMPARE(load(row, at), _CMP_GE_OQ, SPLAT(floor)));
    return count;
}

/* The sum of exp(value - highest) over the values from `floor` up. */
static double mass_from(Row row, float floor, float highest) {
    double mass = 0;
    for (int64_t start = 0; start < row.count; start += 64 * LANES) {
        Floats sums = {0};
        for (int64_t at = start; at < least(row.count, start + 64 * LANES); at += LANES) {
            Floats values = load(row, at);
            if (COMPARE(values, _CMP_GE_OQ, SPLAT(floor))) sums += choose(values >= floor, softmax_term(values - highest), SPLAT(0));
        }
        mass += sum(sums);
    }
    return mass;
}

/* For scores of at most 0, this returns a floor that the k highest reach, and others only if they tie with one. */
static float top_k_floor(Row scores, int64_t k) {
    union { uint32_t bits; float value; } low = {.value = -0.f}, high = {.value = -INFINITY}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        int64_t count = count_from(scores, middle.value);
        if (count == k) return middle.value;
        if (count > k) high = middle;
        else low.bits = middle.bits + 1;
    }
    return high.value;
}

/* As in ops/random_bits.py. */
INLINE Ints random_bits(Ints indices, int64_t seed) {
    Words mixed = ((Words)indices + (uint32_t)seed) & INT32_MAX;
    mixed = (mixed ^ mixed >> 15 ^ (uint32_t)(seed >> 31 & INT32_MAX)) * 0x2C1B3C6D & INT32_MAX;
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & INT32_MAX;
    return (Ints)((mixed ^ mixed >> 13) * 0x297A2D39 & INT32_MAX);
}

/* The token with the highest score plus Gumbel noise, among those from `floor` up.
 *
 * The noise of a uniform u is -log(-log(1 - u)), which is at most -log(u), and a float's bits bound its logarithm. So
 * only the few tokens whose bound beats the best so far need their noise computed.
 */
static int32_t gumbel_argmax(Row scores, float floor, int64_t seed) {
    float best = -30; /* The likeliest token has a score of 0, and no noise is below -3. */
    int32_t token = 0;
    for (int64_t at = 0; at < scores.count; at += LANES) {
        Floats values = load(scores, at);
        if (!COMPARE(values, _CMP_GE_OQ, SPLAT(floor))) continue;
        Floats uniform = (FLOATS(random_bits(LANE_INDICES + (int32_t)at, seed)) + .5f) * 0x1p-31f;
        Floats bound = values + (127 * (float)M_LN2 + 1e-3f) - FLOATS((Ints)uniform) * ((float)M_LN2 * 0x1p-23f);
        for (uint32_t lanes = COMPARE(bound, _CMP_GT_OQ, SPLAT(best)); lanes; lanes &= lanes - 1) {
            int lane = __builtin_ctz(lanes);
            if (values[lane] < floor) continue;
            float noisy = values[lane] - logf(-log1pf(fmaxf(-uniform[lane], -1 + 1e-7)));
            if (noisy > best) best = noisy, token = at + lane;
        }
    }
    return token;
}

static int32_t draw(Row row, float highest, const Settings *settings) {
    float temperature = settings->temperature;
    for (int64_t i = 0; i < row.count; i++) row.values[i] = (row.values[i] - highest) / temperature;
    int has_top_k = settings->top_k > 0 && settings->top_k < row.count;
    float floor = has_top_k ? top_k_floor(row, settings->top_k) : -INFINITY;
    double nucleus = 0;
    if (settings->top_p < 1) {
        int64_t ties = has_top_k ? count_from(row, floor) - settings->top_k : 0;
        nucleus = settings->top_p * (mass_from(row, floor, 0) - ties * exp(floor));
    }
    floor = fmaxf(floor, logf(settings->min_p));
    /* A winner that lies in the nucleus is also the winner of the nucleus. Each that does not narrows the search. */
    for (;;) {
        int32_t token = gumbel_argmax(row, floor, settings->seed);
        if (settings->top_p >= 1 || row.values[token] == 0) return token;
        floor = nextafterf(row.values[token], 0);
        if (mass_from(row, floor, 0) < nucleus) return token;
    }
}

/* Writes the k highest values and their indices, the highest first. */
static void find_likeliest(Row row, int64_t k, int32_t *ids, float *values) {
    int64_t found = 0;
    for (int64_t at = 0; k && at < row.count; at += LANES) {
        if (found == k && !COMPARE(load(row, at), _CMP_GT_OQ, SPLAT(values[k - 1]))) continue;
        for (int64_t token = at; token < least(row.count, at + LANES); token++) {
            if (found == k && row.values[token] <= values[k - 1]) continue;
            int64_t place = found < k ? found++ : k - 1;
            for (; place && values[place - 1] < row.values[token]; place--) values[place] = values[place - 1], ids[place] = ids[place - 1];
            values[place] = row.values[token], ids[place] = token;
        }
    }
}

/* The index of the first record from this row on. Each record is `size` bytes, and starts with its row. */
static int64_t first_record(const void *records, int64_t count, int64_t size, int64_t row) {
    int64_t low = 0;
    while (low < count) {
        int64_t middle = (low + count) / 2;
        if (*(const int32_t *)((const char *)records + middle * size) < row) low = middle + 1;
        else count = middle;
    }
    return low;
}

/* Applies the repetition penalty, the biases and the mask, and returns whether the row had any. */
static int adjust(const Sampling *s, int64_t number, Row row) {
    const Settings *settings = &s->settings[number];
    int is_changed = settings->mask >= 0;
    for (int64_t i = first_record(s->seen, s->seen_count, sizeof(Seen), number); i < s->seen_count && s->seen[i].row == number; i++) {
        float *logit = &row.values[s->seen[i].token];
        *logit = *logit < 0 ? *logit * settings->repetition_penalty : *logit / settings->repetition_penalty;
        is_changed = 1;
    }
    for (int64_t i = first_record(s->biases, s->bias_count, sizeof(Bias), number); i < s->bias_count && s->biases[i].row == number; i++) {
        row.values[s->biases[i].token] += s->biases[i].value;
        is_changed = 1;
    }
    if (settings->mask >= 0) {
        const uint32_t *mask = s->masks + settings->mask * s->mask_words;
        int64_t token = 0;
        for (; token + LANES <= row.count; token += LANES) {
            Ints bits = (Ints)V(set1_epi32)(mask[token / 32] >> token % 32) >> LANE_INDICES & 1;
            AT(row.values + token) = choose(bits != 0, AT(row.values + token), SPLAT(-INFINITY));
        }
        for (; token < row.count; token++)
            if (!(mask[token / 32] >> token % 32 & 1)) row.values[token] = -INFINITY;
    }
    return is_changed;
}

static int32_t pick(const Sampling *s, int64_t number, Row row, float highest) {
    if (adjust(s, number, row)) highest = highest_of(row);
    if (!isfinite(highest)) return NOT_FINITE;
    return s->settings[number].temperature > 0 ? draw(row, highest, &s->settings[number]) : first_index_of(row, highest);
}

typedef struct {
    const Sampling *sampling;
    _Atomic int *had_memory;
} Job;

static void sample_row(const void *context, int64_t number) {
    const Sampling *s = ((const Job *)context)->sampling;
    const Settings *settings = &s->settings[number];
    Row row = {s->logits + number * s->vocabulary, s->vocabulary};
    float highest = highest_of(row);
    int32_t token = isfinite(highest) ? settings->given : NOT_FINITE;
    if (isfinite(highest) && settings->given < 0) {
        /* Log-probabilities are the model's own, so a row that has them is changed only in a copy. */
        Row changed = {settings->alternatives < 0 ? row.values : allocate(row.count * sizeof(float)), row.count};
        if (!changed.values) {
            *((const Job *)context)->had_memory = 0;
            return;
        }
        if (changed.values != row.values) memcpy(changed.values, row.values, row.count * sizeof(float));
        token = pick(s, number, changed, highest);
        if (changed.values != row.values) free(changed.values);
    }
    s->tokens[number] = token;
    if (token == NOT_FINITE || settings->alternatives < 0) return;
    float log_total = log(mass_from(row, -INFINITY, highest)), *top_logprobs = s->top_logprobs + number * s->alternatives;
    s->logprobs[number] = row.values[token] - highest - log_total;
    find_likeliest(row, s->alternatives, s->top_ids + number * s->alternatives, top_logprobs);
    for (int64_t i = 0; i < s->alternatives; i++) top_logprobs[i] = top_logprobs[i] - highest - log_total;
}

static int is_valid(const Sampling *s, int64_t masks) {
    int is_valid = 1;
    for (const Settings *each = s->settings; each < s->settings + s->rows; each++) {
        is_valid &= each->given < s->vocabulary && each->mask < masks && (each->mask < 0 || s->mask_words * 32 >= s->vocabulary);
        is_valid &= isfinite(each->temperature) && each->top_p >= 0 && each->min_p >= 0 && each->min_p <= 1;
    }
    for (int64_t i = 0; i < s->bias_count; i++) is_valid &= s->biases[i].token >= 0 && s->biases[i].token < s->vocabulary;
    for (int64_t i = 0; i < s->seen_count; i++) is_valid &= s->seen[i].token >= 0 && s->seen[i].token < s->vocabulary;
    return is_valid;
}

/* It returns 1 if it sampled, 0 if it lacked the memory, and -1 if a token, a mask or a setting is out of range. */
EXPORT int sample(const Sampling *s, int64_t masks, int64_t threads) {
    _Atomic int had_memory = 1;
    if (!is_valid(s, masks)) return -1;
    parallel_for(team_of(threads, LATEST_THREADS), s->rows, s->rows * s->vocabulary / 8, sample_row, &(Job){s, &had_memory});
    return had_memory;
}
