#include "backend/gpu/hopper/matmul_shape.h"

#include <math.h>

#include "backend/gpu/hopper/tile.h"
#include "backend/gpu/vectors.h"

enum {
    MAX_STAGES = 12,
    LEAST_STAGES = 3,
    BARRIER_BYTES = 2 * MAX_STAGES * MBARRIER_BYTES,
    SHARING_BYTES = 112 << 10, /* with no more, the next kernel's block can start beside this one */
    MAX_GATHER_SUM_COLUMNS = 256,
    MAX_SUM_COLUMNS = 320, /* over all of a consumer's fragments */
    MAX_SPLITS = 8
};

/* In clocks of a multiprocessor, fitted to an H100. */
static const double PRODUCTS_PER_CLOCK = 2048, SHARED_BYTES_PER_CLOCK = 128, FEED_BYTES_PER_CLOCK = 60,
                    CACHE_BYTES_PER_CLOCK = 5200, MEMORY_BYTES_PER_CLOCK = 1700, STORE_BYTES_PER_CLOCK = 40,
                    LANES_PER_CLOCK = 100, TILE_CLOCKS = 500, SPLIT_CLOCKS = 1400, PAIR_CLOCKS = 900,
                    LATENCY_CLOCKS = 1100;

int matmul_tile_rows(const MatmulShape *shape)
{
    return (shape->alternates ? 1 : shape->consumers) * shape->bands * WGMMA_ROWS;
}

int matmul_exchange_bytes(const MatmulShape *shape, int products)
{
    return shape->splits > 1 ? products * matmul_tile_rows(shape) * shape->columns * (int)sizeof(float) : 0;
}

static int64_t tile_count(const MatmulProblem *p, const MatmulShape *shape)
{
    int64_t rows = ceil_div(p->rows, (int64_t)matmul_tile_rows(shape) * shape->pair) * shape->pair;
    return p->batches * rows * ceil_div(p->columns, shape->columns);
}

static int64_t depth_steps(const MatmulProblem *p, const MatmulShape *shape)
{
    return ceil_div(ceil_div(p->depth, PANEL_WIDTH), shape->splits);
}

static int stage_bytes(const MatmulProblem *p, const MatmulShape *shape)
{
    return (p->lefts * matmul_tile_rows(shape) + p->rights * shape->columns) * PANEL_ROW_BYTES;
}

static int count_stages(const MatmulProblem *p, const MatmulShape *shape)
{
    int fixed = shape->consumers * WARPGROUP_WARPS * p->staging_bytes +
                matmul_exchange_bytes(shape, p->products) + BARRIER_BYTES;
    int stages = (MAX_SHARED_BYTES - fixed) / stage_bytes(p, shape),
        sharing = (SHARING_BYTES - fixed) / stage_bytes(p, shape);
    if (shape->consumers == 1 && sharing > LEAST_STAGES)
        stages = sharing;
    return stages < MAX_STAGES ? stages : MAX_STAGES;
}

/* Every split gets at least one step. */
static bool is_possible(const MatmulProblem *p, const MatmulShape *shape)
{
    int64_t steps = ceil_div(p->depth, PANEL_WIDTH);
    return p->products * shape->bands * shape->columns <=
               (p->gathers ? MAX_GATHER_SUM_COLUMNS : MAX_SUM_COLUMNS) &&
           shape->stages >= LEAST_STAGES &&
           shape->columns % (p->has_panel_columns ? PANEL_WIDTH : WGMMA_DEPTH) == 0 &&
           shape->columns % (shape->splits * WGMMA_DEPTH) == 0 &&
           (shape->splits - 1) * depth_steps(p, shape) < steps &&
           (shape->splits == 1 ||
            (p->may_split && shape->pair == 1 && !shape->alternates && shape->bands == 1));
}

static double step_clocks(const MatmulProblem *p, const MatmulShape *shape, double blocks)
{
    double rows = matmul_tile_rows(shape), bands = p->products * rows / WGMMA_ROWS;
    double multiply = bands * WGMMA_ROWS * shape->columns * PANEL_WIDTH / PRODUCTS_PER_CLOCK / 2;
    double read = (bands * (WGMMA_ROWS + shape->columns) * PANEL_ROW_BYTES + stage_bytes(p, shape) / 2.0) /
                  SHARED_BYTES_PER_CLOCK;
    double left = p->lefts * fmin(rows, (double)p->rows) * PANEL_ROW_BYTES,
           right = p->rights * shape->columns * PANEL_ROW_BYTES;
    double feed = fmax((left + right) / FEED_BYTES_PER_CLOCK,
                       blocks * (left + right / shape->pair) / CACHE_BYTES_PER_CLOCK);
    return fmax(fmax(multiply, read), fmax(feed, LATENCY_CLOCKS / (shape->stages - 1)));
}

static double estimate(const MatmulProblem *p, const MatmulShape *shape)
{
    /* Large clusters don't fit evenly into the groups of multiprocessors. */
    int usable = shape->splits > 2 ? p->processors / 8 * 7 : p->processors;
    int64_t blocks = tile_count(p, shape) * shape->splits;
    double waves = (double)ceil_div(blocks, usable);
    double multiply = (double)depth_steps(p, shape) * step_clocks(p, shape, fmin((double)blocks, usable));
    double elements = fmin(matmul_tile_rows(shape), (double)p->rows) * shape->columns / shape->splits;
    double warps_busy = shape->alternates || shape->consumers == 1 ? 0.6 : 1;
    double store = TILE_CLOCKS + elements * fmax(p->epilogue_operations / (LANES_PER_CLOCK * warps_busy),
                                                 p->epilogue_bytes / STORE_BYTES_PER_CLOCK);
    double clocks = shape->alternates
                        ? multiply + store + (waves - 1) * fmax(multiply, (multiply + store) / 2)
                        : waves * (multiply + store);
    double operands =
        (double)p->batches * (double)p->depth * HALF_BYTES * (double)p->rights * (double)p->columns;
    clocks = fmax(clocks, operands / MEMORY_BYTES_PER_CLOCK) + clocks / 16;
    return clocks + (shape->splits > 1 ? waves * SPLIT_CLOCKS : 0) + (shape->pair > 1 ? PAIR_CLOCKS : 0);
}

MatmulShape matmul_shape(const MatmulProblem *problem)
{
    static const MatmulShape TEAMS[] = {{.consumers = 2, .bands = 1},
                                        {.consumers = 2, .bands = 2},
                                        {.consumers = 2, .bands = 2, .alternates = true},
                                        {.consumers = 2, .bands = 1, .alternates = true},
                                        {.consumers = 1, .bands = 1}};
    static const int COLUMNS[] = {256, 224, 192, 160, 128, 112, 96, 64, 48, 32, 16};
    MatmulShape best = {0};
    double least = INFINITY;
    for (int i = 0; i < COUNT_OF(TEAMS) * COUNT_OF(COLUMNS); i++) {
        MatmulShape shape = TEAMS[i / COUNT_OF(COLUMNS)];
        shape.columns = COLUMNS[i % COUNT_OF(COLUMNS)];
        for (shape.pair = 1; shape.pair <= 2; shape.pair++) {
            for (shape.splits = 1; shape.splits <= MAX_SPLITS; shape.splits *= 2) {
                shape.stages = count_stages(problem, &shape);
                double clocks = is_possible(problem, &shape) ? estimate(problem, &shape) : INFINITY;
                if (clocks < least) {
                    least = clocks;
                    best = shape;
                }
            }
        }
    }
    return best;
}
