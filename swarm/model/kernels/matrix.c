/* Products with frozen matrices: their inputs are laid out in tiles, and the tiles are shared among threads. */
#include "matrix.h"

#include "rows.h"
#include "tile.h"

enum {
    TASK_ROWS = 96,    /* This many rows stay in the cache while the weights pass. */
    TASK_INPUTS = 512, /* A task takes several panels if they have fewer inputs than this. */
};

/* Activations. The rows of a tile lie side by side for each group. */

INLINE void *group_at(Inputs inputs, int64_t row, int64_t group) {
    int64_t first = row / TILE_ROWS * TILE_ROWS, height = least(TILE_ROWS, inputs.rows - first);
    int64_t index = first * (inputs.matrix->inputs / GROUP) + group * height + row - first;
    return (char *)inputs.groups + index * (is_dot(inputs.matrix->format) ? sizeof(ByteGroup) : GROUP * sizeof(float));
}

INLINE void store_group(Inputs inputs, int64_t row, int64_t group, const Floats x[GROUP / LANES]) {
    if (!is_dot(inputs.matrix->format)) {
        float *to = group_at(inputs, row, group);
        EACH(part, GROUP / LANES) AT(to + part * LANES) = x[part];
        return;
    }
    ByteGroup *to = group_at(inputs, row, group);
    Floats top = SPLAT(1e-30f), total = {0};
    EACH(part, GROUP / LANES) top = MAX(top, (Floats)((Ints)x[part] & INT32_MAX));
    float scale = largest(top) / 127, inverse = 1 / scale;
    EACH(part, GROUP / LANES) {
        Floats scaled = x[part] * inverse;
        Ints rounded = (Ints)V(cvtps_epi32)(scaled);
        store_bytes(to->values + part * LANES, rounded);
        total += choose(scaled == scaled, FLOATS(rounded), scaled);
    }
    float added = sum(total);
    to->scale = isnan(added) ? NAN : scale; /* A value that is not finite must show in the result. */
    to->offset = isnan(added) ? 0 : -128 * (int32_t)added;
}

typedef struct {
    Inputs inputs;
    const float *x, *norm;
    float epsilon;
} Preparation;

static void prepare_tile(const void *context, int64_t tile) {
    const Preparation p = *(const Preparation *)context;
    int64_t width = p.inputs.matrix->inputs;
    for (int64_t row = tile * TILE_ROWS; row < least(p.inputs.rows, (tile + 1) * TILE_ROWS); row++) {
        const float *x = p.x + row * width;
        float scale = p.norm ? inverse_rms(x, width, p.epsilon) : 1;
        for (int64_t i = 0; i < width; i += GROUP) {
            Floats values[GROUP / LANES];
            EACH(part, GROUP / LANES) {
                values[part] = AT(x + i + part * LANES);
                if (p.norm) values[part] = values[part] * scale * AT(p.norm + i + part * LANES);
            }
            store_group(p.inputs, row, i / GROUP, values);
        }
    }
}

void prepare_inputs(Team team, Inputs inputs, const float *x, const float *norm, float epsilon) {
    Preparation preparation = {inputs, x, norm, epsilon};
    parallel_for(team, divide_up(inputs.rows, TILE_ROWS), inputs.rows * inputs.matrix->inputs / 4, prepare_tile, &preparation);
}

/* Products. */

typedef struct {
    Inputs inputs, next;
    const float *add;
    float *y;
    int64_t panels, task_panels, task_rows, tasks_across;
} Product;

INLINE void write_tile(const Product *p, int64_t row, int64_t panel) {
    int64_t outputs = p->inputs.matrix->outputs, count = least(PANEL, outputs - panel * PANEL);
    _Alignas(64) Floats results[TILE_ROWS][VECTORS];
    int rows = least(TILE_ROWS, p->inputs.rows - row);
    for (int m = 0; m < rows; m++) EACH(line, 2) __builtin_prefetch(p->y + (row + m) * outputs + panel * PANEL + 16 * line, 1);
    compute_tile(p->inputs.matrix, rows, group_at(p->inputs, row, 0), panel, results);
    for (int m = 0; m < rows; m++) {
        int64_t at = (row + m) * outputs + panel * PANEL;
        if (count == PANEL) {
            if (p->add) EACH(n, VECTORS) results[m][n] += AT(p->add + at + n * LANES);
            EACH(n, VECTORS) AT(p->y + at + n * LANES) = results[m][n];
        } else {
            for (int i = 0; i < count; i++) p->y[at + i] = ((float *)results[m])[i] + (p->add ? p->add[at + i] : 0);
        }
    }
}

INLINE void gate_tile(const Product *p, int64_t row, int64_t panel) {
    _Alignas(64) Floats gates[TILE_ROWS][VECTORS], values[TILE_ROWS][VECTORS];
    int rows = least(TILE_ROWS, p->inputs.rows - row);
    compute_tile(p->inputs.matrix, rows, group_at(p->inputs, row, 0), panel, gates);
    compute_tile(p->inputs.matrix, rows, group_at(p->inputs, row, 0), p->panels + panel, values);
    for (int m = 0; m < rows; m++) {
        EACH(n, VECTORS) values[m][n] *= silu(gates[m][n]);
        store_group(p->next, row + m, panel, values[m]);
    }
}

static void product_task(const void *context, int64_t index) {
    const Product *p = context;
    int64_t first_row = index / p->tasks_across * p->task_rows, first_panel = index % p->tasks_across * p->task_panels;
    for (int64_t row = first_row; row < least(p->inputs.rows, first_row + p->task_rows); row += TILE_ROWS) {
        for (int64_t panel = first_panel; panel < least(p->panels, first_panel + p->task_panels); panel++) {
            if (p->y) write_tile(p, row, panel);
            else gate_tile(p, row, panel);
        }
    }
}

static void run_product(Team team, Product *p) {
    const Matrix *w = p->inputs.matrix;
    int64_t rows = p->inputs.rows, tasks_down = divide_up(rows, TASK_ROWS);
    if (!rows) return;
    p->task_rows = divide_up(divide_up(rows, tasks_down), TILE_ROWS) * TILE_ROWS;
    p->task_panels = divide_up(TASK_INPUTS, w->inputs);
    p->tasks_across = divide_up(p->panels, p->task_panels);
    parallel_for(team, tasks_down * p->tasks_across, w->outputs * w->inputs * (rows + 4) / 100, product_task, p);
}

void multiply_inputs(Team team, Inputs inputs, const float *add, float *y) {
    run_product(team, &(Product){.inputs = inputs, .add = add, .y = y, .panels = divide_up(inputs.matrix->outputs, PANEL)});
}

void multiply_gated(Team team, Inputs inputs, Inputs next) {
    run_product(team, &(Product){.inputs = inputs, .next = next, .panels = inputs.matrix->outputs / 2 / PANEL});
}

/* y = x @ w.T + bias + add, after an RMS norm of x unless `norm` is null. It returns whether it had the memory. */
EXPORT int multiply(const Matrix *w, int64_t rows, const float *x, const float *norm, double epsilon, const float *add,
                    float *y, int64_t threads, int64_t kind) {
    Team team = team_of(threads, kind);
    Inputs inputs = {w, rows, allocate(rows * w->inputs * sizeof(float))};
    if (!inputs.groups) return 0;
    prepare_inputs(team, inputs, x, norm, epsilon);
    multiply_inputs(team, inputs, add, y);
    free(inputs.groups);
    return 1;
}
