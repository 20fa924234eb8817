/* Products with an ordinary fp32 parameter of shape [outputs, inputs], which may change and so cannot be laid out anew. */
#include "team.h"

enum { TILE_OUTPUTS = 4, TILE_ROWS = LANES == 16 ? 6 : 2, TASK_OUTPUTS = 32, TASK_ROWS = 60 };

typedef struct {
    const float *weight, *x;
    float *y;
    int64_t outputs, inputs, rows;
} Product;

INLINE void tile(int rows, const Product *p, int64_t row, int64_t output) {
    const float *weight = p->weight + output * p->inputs, *x = p->x + row * p->inputs;
    Floats sums[TILE_ROWS][TILE_OUTPUTS] = {0};
    for (int64_t i = 0; i < p->inputs; i += LANES) {
        EACH(line, LANES / 4) __builtin_prefetch(weight + TILE_OUTPUTS * (2 * p->inputs + i) + 16 * line, 0, 2);
        EACH(m, rows) EACH(n, TILE_OUTPUTS) sums[m][n] += AT(x + m * p->inputs + i) * AT(weight + n * p->inputs + i);
    }
    EACH(m, rows) EACH(n, TILE_OUTPUTS) p->y[(row + m) * p->outputs + output + n] = sum(sums[m][n]);
}

/* The last task takes the outputs that are left over, so that no two tasks write the same one. */
INLINE int64_t tasks_across(int64_t outputs) { return most(1, outputs / TASK_OUTPUTS); }

static void product_task(const void *context, int64_t index) {
    const Product *p = context;
    int64_t across = tasks_across(p->outputs), first_output = index % across * TASK_OUTPUTS;
    int64_t first_row = index / across * TASK_ROWS, end_row = least(p->rows, first_row + TASK_ROWS);
    int64_t end_output = index % across == across - 1 ? p->outputs : first_output + TASK_OUTPUTS;
    for (int64_t output = first_output; output < end_output; output += TILE_OUTPUTS) {
        int64_t first = least(output, p->outputs - TILE_OUTPUTS); /* The last tile may overlap the one before. */
        for (int64_t row = first_row; row < end_row; row += TILE_ROWS)
            EACH(m, TILE_ROWS) if (least(TILE_ROWS, end_row - row) == m + 1) tile(m + 1, p, row, first);
    }
}

/* y = x @ weight.T, for at least four outputs and a multiple of 16 inputs. */
EXPORT void multiply_parameter(const float *weight, int64_t outputs, int64_t inputs, int64_t rows, const float *x, float *y, int64_t threads) {
    int64_t tasks = divide_up(rows, TASK_ROWS) * tasks_across(outputs);
    Product product = {weight, x, y, outputs, inputs, rows};
    parallel_for(team_of(threads, OPENMP_THREADS), tasks, outputs * inputs * (rows + 8) / 100, product_task, &product);
}
