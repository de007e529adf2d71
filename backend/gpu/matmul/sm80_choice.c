/* Static sizes get the schedule that a model prefers, or that a tuning file names. Dynamic sizes get the
 * largest of a few that keeps most SMs busy. With overlap(a, b) = max(a, b) + contention * min(a, b), the
 * model is:
 *
 *     k-tile = overlap(MMAs, loads)
 *     kernel = turns * k-tiles * k-tile + turns / blocks * (first loads + epilogue)
 *
 * An SM does `turns` tiles, and `blocks` of them at a time. */
#include "backend/gpu/matmul/sm80_choice.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "backend/gpu/vectors.h"

enum {
    MOST_ACCUMULATORS = 64 * 64, /* of a warp */
    MOST_BLOCKS = 4,
    LEAST_STAGES = 3,
    MOST_STAGES = 8,
    BARRIER_BYTES = 2 * MOST_STAGES * MBARRIER_BYTES,
    ADDRESS_REGISTERS = 48, /* besides acc and the fragments */
    BUSY_WARPS = 8,         /* an SM with fewer hides less */
    LARGEST_TYPICAL = 16384
};

/* These were fitted on an H200. Rates are of one SM, for each microsecond, and times are in microseconds. */
static const double MOST_FLOP_RATE = 4.6e6, MOST_LOAD_RATE = 80e3, EPILOGUE_RATE = 7e3;
static const double L2_SPEEDUP = 3.2; /* over the device's memory */
static const double CONTENTION = 0.2, IDLE_CONTENTION = 0.35, BARRIER_TIME = 0.01, FIRST_LOAD_TIME = 1;

typedef struct {
    int rows, columns, warp_rows, warp_columns, groups, slice_bytes;
} Tile;

static const Tile TILES[] = {{256, 128, 64, 64, 1, 64}, {128, 256, 64, 64, 1, 64}, {128, 128, 64, 64, 1, 128},
                             {128, 128, 64, 64, 1, 64}, {128, 128, 64, 32, 1, 64}, {256, 64, 64, 64, 1, 64},
                             {128, 64, 64, 32, 1, 128}, {128, 64, 64, 32, 1, 64},  {64, 128, 32, 64, 1, 128},
                             {64, 128, 32, 64, 1, 64},  {64, 64, 32, 32, 1, 128},  {64, 64, 32, 32, 1, 64},
                             {64, 32, 32, 32, 2, 128},  {32, 64, 32, 32, 2, 128},  {32, 32, 16, 16, 1, 128},
                             {32, 32, 32, 32, 4, 128},  {32, 16, 32, 16, 4, 128},  {16, 32, 16, 32, 4, 128},
                             {16, 16, 16, 16, 4, 128}};

/* Dynamic sizes step down through these, from the tile for the largest sizes. */
static const Tile SMALLER_TILES[] = {
    {64, 64, 32, 32, 1, 128}, {32, 32, 32, 32, 4, 128}, {16, 16, 16, 16, 4, 128}};

typedef struct {
    const Lowering *lowering;
    const GemmOperands *operands;
    int64_t batches, rows, columns, k; /* which for a dynamic size are large but typical */
} Problem;

typedef struct {
    MultistageShape shape;
    double time;
    int number;
} Candidate;

void multistage_sizes(const MultistageShape *shape, const GemmOperands *operands, int *sizes)
{
    sizes[ROLE_ROW] = shape->rows;
    sizes[ROLE_COLUMN] = shape->columns;
    sizes[ROLE_K] = shape->groups * shape->slice_bytes / dtype_bytes(operands->sources->tile.dtype);
}

int multistage_place(const MultistageShape *shape, GemmOperands *operands)
{
    int sizes[ROLE_COUNT] = {0}, bytes = 0;
    multistage_sizes(shape, operands, sizes);
    for (TileSource *source = operands->sources; source < operands->sources + operands->source_count;
         source++) {
        /* ldmatrix can't transpose an f32, and padding gives the loads of single words simpler addresses. */
        if (dtype_is_half(source->tile.dtype) || source->tile.along == ROLE_K || source->uses_tma)
            source_swizzle(source, sizes);
        source_place(source, sizes, &bytes);
        bytes = (int)ceil_div(bytes, SWIZZLE_PERIOD) * SWIZZLE_PERIOD;
    }
    return bytes;
}

int multistage_registers(const MultistageShape *shape, const GemmOperands *operands, bool in_mainloop)
{
    int words = operands->matmuls.count * shape->warp_rows * shape->warp_columns;
    for (int i = 0; i < operands->source_count && in_mainloop; i++) {
        int lines = source_outer(&operands->sources[i]) == ROLE_ROW ? shape->warp_rows : shape->warp_columns;
        words += 2 * lines * MMA_SYNC.k_bytes / WORD_BYTES;
    }
    return words / MMA_SYNC.threads + ADDRESS_REGISTERS;
}

static int64_t typical(Expr size)
{
    int64_t capped = size->max < LARGEST_TYPICAL ? size->max : LARGEST_TYPICAL;
    return size->min > capped ? size->min : capped > 0 ? capped : 1;
}

static int k_tile_size(const Problem *p, const MultistageShape *shape)
{
    int sizes[ROLE_COUNT] = {0};
    multistage_sizes(shape, p->operands, sizes);
    return sizes[ROLE_K];
}

static int stage_bytes(const Problem *p, const MultistageShape *shape)
{
    GemmOperands operands = *p->operands;
    return multistage_place(shape, &operands);
}

static double count_turns(const Problem *p, const MultistageShape *shape)
{
    double tiles = (double)p->batches * (double)ceil_div(p->rows, shape->rows) *
                   (double)ceil_div(p->columns, shape->columns);
    return ceil(tiles / p->lowering->target.sm_count);
}

static int stages_that_fit(const Problem *p, const MultistageShape *shape)
{
    const Target *target = &p->lowering->target;
    int room = target->sm_shared_bytes / shape->blocks - target->reserved_shared_bytes;
    room = room < target->block_shared_bytes ? room : target->block_shared_bytes;
    return (room - BARRIER_BYTES) / stage_bytes(p, shape);
}

/* Gives a tile as many blocks on an SM as leave each enough stages, and then as many stages as fit and as K
 * can fill. Returns false if it can't run the kernel. */
static bool fit(const Problem *p, Tile tile, MultistageShape *shape)
{
    const Lowering *lowering = p->lowering;
    *shape = (MultistageShape){tile.rows,         tile.columns, tile.warp_rows,
                               tile.warp_columns, tile.groups,  .slice_bytes = tile.slice_bytes};
    if (p->operands->matmuls.count * tile.warp_rows * tile.warp_columns > MOST_ACCUMULATORS ||
        (kernel_ranged_matmul(lowering->kernel) && K_RANGE_MULTIPLE % k_tile_size(p, shape)))
        return false;
    int64_t k_tiles = tile_count(lowering->ctx, lowering->kernel, ROLE_K, k_tile_size(p, shape))->max;
    int wanted = k_tiles < MOST_STAGES ? (int)k_tiles : MOST_STAGES,
        least = wanted < LEAST_STAGES ? wanted : LEAST_STAGES;
    int registers =
        multistage_registers(shape, p->operands, true) * multistage_warps(shape) * MMA_SYNC.threads;
    shape->blocks = (int)fmin(fmin(MOST_BLOCKS, count_turns(p, shape)),
                              (double)lowering->target.sm_registers / registers);
    while (shape->blocks > 1 && stages_that_fit(p, shape) < least)
        shape->blocks--;
    shape->stages = shape->blocks ? stages_that_fit(p, shape) : 0;
    shape->stages = shape->stages < wanted ? shape->stages : wanted;
    return shape->stages >= least;
}

static double estimate(const Problem *p, const MultistageShape *shape)
{
    const Target *target = &p->lowering->target;
    double area = (double)p->operands->matmuls.count * shape->rows * shape->columns;
    double mmas = area * shape->groups * shape->slice_bytes /
                  fmin(target->tensor_flop_rate / target->sm_count, MOST_FLOP_RATE);
    double loads =
        stage_bytes(p, shape) / fmin(L2_SPEEDUP * target->byte_rate / target->sm_count, MOST_LOAD_RATE);
    double contention = shape->blocks * multistage_warps(shape) < BUSY_WARPS ? IDLE_CONTENTION : CONTENTION;
    double k_tile = fmax(mmas, loads) + contention * fmin(mmas, loads) + BARRIER_TIME;
    double turns = count_turns(p, shape), k_tiles = (double)ceil_div(p->k, k_tile_size(p, shape));
    return turns * k_tiles * k_tile + ceil(turns / shape->blocks) * (FIRST_LOAD_TIME + area / EPILOGUE_RATE);
}

static int by_time(const void *a, const void *b)
{
    const Candidate *x = a, *y = b;
    return x->time < y->time ? -1 : x->time > y->time ? 1 : x->number - y->number;
}

/* Tuning files store the texts of the problem and the candidates, so those must not change. */
static int ask_tuner(const Problem *p, const Candidate *candidates, int count)
{
    const Lowering *lowering = p->lowering;
    Arena *arena = &lowering->ctx->arena;
    const char *key = arena_printf(arena,
                                   "multistage %s %" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64
                                   " %s products=%d sources=%d arguments=%d",
                                   lowering->target.arch, p->batches, p->rows, p->columns, p->k,
                                   dtype_name(p->operands->sources->tile.dtype), p->operands->matmuls.count,
                                   p->operands->source_count, lowering->kernel->arguments.count);
    const char **texts = NEW_ARRAY(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        const MultistageShape *shape = &candidates[i].shape;
        texts[i] =
            arena_printf(arena, "tile=%dx%d warp=%dx%d slices=%d bytes=%d", shape->rows, shape->columns,
                         shape->warp_rows, shape->warp_columns, shape->groups, shape->slice_bytes);
    }
    return lowering->tuner.choose(lowering->tuner.data, launch_next_name(lowering), key, texts, count);
}

static MultistageShape best_shape(const Problem *p)
{
    Candidate candidates[COUNT_OF(TILES)];
    int count = 0;
    for (int i = 0; i < COUNT_OF(TILES); i++) {
        MultistageShape shape;
        if (fit(p, TILES[i], &shape))
            candidates[count++] = (Candidate){shape, estimate(p, &shape), i};
    }
    ASSERT(count);
    qsort(candidates, count, sizeof *candidates, by_time);
    return candidates[p->lowering->tuner.choose ? ask_tuner(p, candidates, count) : 0].shape;
}

/* A shape suits if its tiles are over half used, and keep half of the SMs busy. */
static Expr suits(const Lowering *lowering, const MultistageShape *shape)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    Expr tiles = expr_mul(ctx, tile_count(ctx, kernel, ROLE_ROW, shape->rows),
                          tile_count(ctx, kernel, ROLE_COLUMN, shape->columns));
    Expr holds = expr_less_equal(ctx, expr_int(ctx, lowering->target.sm_count / 2),
                                 expr_mul(ctx, tiles, kernel->extents[ROLE_BATCH]));
    int sides[ROLE_COUNT] = {[ROLE_ROW] = shape->rows, [ROLE_COLUMN] = shape->columns};
    for (Role role = ROLE_ROW; role <= ROLE_COLUMN; role++)
        if (!expr_is_constant(kernel->extents[role]))
            holds =
                expr_mul(ctx, holds, expr_less(ctx, expr_int(ctx, sides[role] / 2), kernel->extents[role]));
    return holds;
}

MultistageLaunchList multistage_choose(const Lowering *lowering, const GemmOperands *operands)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    Problem p = {lowering,
                 operands,
                 typical(extents[ROLE_BATCH]),
                 typical(extents[ROLE_ROW]),
                 typical(extents[ROLE_COLUMN]),
                 typical(extents[ROLE_K])};
    Scalar ranged = kernel_ranged_matmul(lowering->kernel);
    if (ranged && matmul_batches_divide_k(ranged))
        p.k = ceil_div(p.k, p.batches);
    bool is_dynamic = !expr_is_constant(extents[ROLE_BATCH]) || !expr_is_constant(extents[ROLE_ROW]) ||
                      !expr_is_constant(extents[ROLE_COLUMN]);
    MultistageLaunchList launches = {0};
    MultistageShape shape = best_shape(&p), next;
    Expr open = expr_int(ctx, 1);
    for (int i = 0; i < COUNT_OF(SMALLER_TILES) && is_dynamic; i++) {
        if (!fit(&p, SMALLER_TILES[i], &next) || 2 * next.rows * next.columns > shape.rows * shape.columns ||
            k_tile_size(&p, &next) >= 2 * p.k)
            continue;
        Expr own = expr_mul(ctx, open, suits(lowering, &shape));
        if (!expr_is(own, 0))
            VEC_PUSH(&ctx->arena, launches, (MultistageLaunch){shape, own});
        open = expr_sub(ctx, open, own);
        shape = next;
    }
    if (!expr_is(open, 0))
        VEC_PUSH(&ctx->arena, launches, (MultistageLaunch){shape, open});
    return launches;
}
