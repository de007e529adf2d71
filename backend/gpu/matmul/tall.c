/* The GEMM for very many rows, with a K and an N so small that memory bounds it: a network's first
 * convolution, or one between few channels. It uses mma.sync, with many warps that share nothing but B.
 *
 *   the block stores all of B in shared memory, as fragments
 *   for each of the warp's tiles of rows:
 *       compute all of K of those rows of A, straight into fragments
 *       for each group of columns:  acc = A * B;  run the epilogue from acc
 *
 * A is never in shared memory, so it may be any scalar, at any alignment. An MMA does not care which k lies
 * in which lane, or which column, if the operands agree. So a lane takes neighbours along K, which is one
 * load, and B's columns are ordered so that it ends with neighbours along the row, which is one store:
 *
 *   lane 4 g + q holds   A[g and g + 8, run q .. run (q + 1)] of each slice of K,
 *                        B[the same, 2 n (g / 2) + 2 j + g % 2] for atom j of a group's n,
 *                        and results [g and g + 8, 2 n q .. 2 n (q + 1)] of the group. */
#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/direct.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"
#include "ir/plan/tall_matmul.h"

enum {
    WARPS = 4,
    HALVES = 2,    /* the rows of an atom in which a lane has elements */
    SHORT_RUN = 4, /* the elements that a lane gives to one MMA, from each row */
    LONG_RUN = 8,
    ELEMENT_BYTES = 2,
    MAX_M_TILES = 4,
    MAX_N_TILES = 4,
    MAX_SLICES = TALL_MOST_K / (QUAD * SHORT_RUN),
    BUSY_WARPS = 16,         /* for each SM */
    WORKING_REGISTERS = 40,  /* besides A and acc */
    GATHER_REGISTERS = 2,    /* that hold where a lane's load lies in a patch */
    FRAGMENT_REGISTERS = 112 /* that A may take */
};

typedef struct {
    int first, run;
} Slice;

typedef struct {
    Emitter *e;
    Scalar matmul;
    int width; /* of A's loads */
    Slice slices[MAX_SLICES];
    int slice_count, k; /* K, rounded up to whole slices */
    int m_tiles, n_tiles, groups;
    Expr row, quad_lane; /* g and q */
    Value fragments;     /* this lane's first of B */
} Tall;

static int group_columns(const Tall *t)
{
    return t->n_tiles * MMA_SYNC.n;
}

/* The bytes of B's fragments for one atom's columns. */
static int n_tile_bytes(const Tall *t)
{
    return t->k * MMA_SYNC.n * ELEMENT_BYTES;
}

static Value compute_run(const Tall *t, Scalar operand, Point point, Slice slice, int width)
{
    Context *ctx = t->e->ctx;
    Expr first = expr_offset(ctx, expr_scale(ctx, t->quad_lane, slice.run), slice.first);
    return direct_run(t->e, operand, point, first, slice.run, width);
}

static SharedPlace fragment_place(const Tall *t, Value n_tile, Slice slice)
{
    Gen *g = t->e->g;
    Value lane = gen_mad(g, gpu_lane(g), (int64_t)slice.run * ELEMENT_BYTES, t->fragments);
    return (SharedPlace){gen_mad(g, n_tile, n_tile_bytes(t), lane), slice.first * MMA_SYNC.n * ELEMENT_BYTES,
                         NULL};
}

static void store_fragments(const Tall *t, Point origin, Value warp)
{
    Emitter *e = t->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = t->groups * t->n_tiles, width = dividing_width(e->kernel, ROLE_K, LONG_RUN);
    Mode lanes[MAX_MODES] = {{2, 0, 1}, {QUAD, 0, 2 * t->n_tiles}};
    Mode n_tiles[MAX_MODES] = {{t->n_tiles, 0, 2}, {t->groups, 0, group_columns(t)}};
    GEN_FOR (g, n_tile, warp, gen_int(g, count), gen_int(g, WARPS)) {
        Expr first = modes_at(ctx, n_tiles, emit_leaf(e, n_tile, expr_int(ctx, count))).column;
        Point point =
            tile_point(e, origin, ROLE_COLUMN, expr_add(ctx, first, modes_at(ctx, lanes, t->row).column), 1);
        Value runs[MAX_SLICES];
        for (int i = 0; i < t->slice_count; i++)
            runs[i] = compute_run(t, t->matmul->operands[1], point, t->slices[i], width);
        for (int i = 0; i < t->slice_count; i++)
            shared_store(g, fragment_place(t, n_tile, t->slices[i]), runs[i]);
    }
}

/* A lane's rows of a tile, and its part of A in them. */
typedef struct {
    Point rows[MAX_M_TILES * HALVES];
    Value runs[MAX_M_TILES * HALVES][MAX_SLICES];
} Tile;

/* Gives each m-tile's accumulators for one atom's columns. */
static void multiply_n_tile(const Tall *t, const Tile *tile, Value n_tile, Value *acc)
{
    Gen *g = t->e->g;
    for (int m = 0; m < t->m_tiles; m++)
        acc[m] = gen_zero(g, (VectorType){ELEMENT_F32, 2 * HALVES});
    for (int i = 0; i < t->slice_count; i++) {
        int words = t->slices[i].run / 2;
        Value b = shared_load(g, (VectorType){ELEMENT_I32, words}, fragment_place(t, n_tile, t->slices[i]));
        for (int word = 0; word < words; word += 2) {
            Value pair = gen_elements(g, b, word, 2);
            for (int m = 0; m < t->m_tiles; m++) {
                Value a =
                    direct_fragment(g, tile->runs[HALVES * m][i], tile->runs[HALVES * m + 1][i], word / 2);
                acc[m] = device_ops(g)->mma(g, t->matmul->operands[0]->dtype, a, pair, acc[m]);
            }
        }
    }
}

static void finish_group(const Tall *t, const Tile *tile, Value group)
{
    Emitter *e = t->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = HALVES * t->m_tiles, width = 2 * t->n_tiles;
    Expr first = expr_scale(ctx, emit_leaf(e, group, expr_int(ctx, t->groups)), group_columns(t));
    Expr column = expr_add(ctx, first, expr_scale(ctx, t->quad_lane, width));
    Point points[MAX_M_TILES * HALVES];
    for (int i = 0; i < count; i++)
        points[i] = tile_point(e, tile->rows[i], ROLE_COLUMN, column, width);
    VEC_EACH (store, e->kernel->stores)
        emit_loads(e, points, count, store->value, false);
    Value acc[MAX_N_TILES][MAX_M_TILES];
    for (int n = 0; n < t->n_tiles; n++)
        multiply_n_tile(t, tile, gen_mad(g, group, t->n_tiles, gen_int(g, n)), acc[n]);
    for (int i = 0; i < count; i++) {
        Value pairs[MAX_N_TILES];
        for (int n = 0; n < t->n_tiles; n++)
            pairs[n] = gen_elements(g, acc[n][i / HALVES], i % HALVES * 2, 2);
        emit_define(e, &points[i], t->matmul, gen_join(g, pairs, t->n_tiles));
        emit_stores(e, &points[i], 1, STORES_BY_POINT);
    }
}

static void run_tile(const Tall *t, Point origin)
{
    Emitter *e = t->e;
    Gen *g = e->g;
    Tile tile;
    for (int i = 0; i < HALVES * t->m_tiles; i++) {
        tile.rows[i] =
            tile_point(e, origin, ROLE_ROW, expr_offset(e->ctx, t->row, i * MMA_SYNC.m / HALVES), 1);
        for (int slice = 0; slice < t->slice_count; slice++)
            tile.runs[i][slice] =
                compute_run(t, t->matmul->operands[0], tile.rows[i], t->slices[slice], t->width);
    }
    GEN_FOR (g, group, gen_int(g, 0), gen_int(g, t->groups), gen_int(g, 1))
        finish_group(t, &tile, group);
}

/* The most elements along K that all of A's loads have aligned. */
static int load_width(Context *ctx, const Kernel *kernel, Scalar a)
{
    int width = dividing_width(kernel, ROLE_K, LONG_RUN);
    ScalarList parts = scalar_parts(ctx, a, true);
    VEC_EACH (part, parts)
        while (width > 1 && (*part)->kind == SCALAR_LOAD && (*part)->roles & ROLE_BIT(ROLE_K) &&
               access_along(ctx, (*part)->index, (*part)->mask, kernel_var(ctx, kernel, ROLE_K), width) !=
                   ACCESS_ALIGNED)
            width /= 2;
    return width;
}

static Tall plan_tiles(const Lowering *lowering, Scalar matmul)
{
    const Expr *extents = lowering->kernel->extents;
    Tall t = {.matmul = matmul, .width = load_width(lowering->ctx, lowering->kernel, matmul->operands[0])};
    for (int64_t k = extents[ROLE_K]->constant; t.k < k; t.k += QUAD * t.slices[t.slice_count++].run) {
        bool is_long = t.width == LONG_RUN && k - t.k > QUAD * SHORT_RUN;
        t.slices[t.slice_count] = (Slice){t.k, is_long ? LONG_RUN : SHORT_RUN};
    }
    t.n_tiles = power_of_2_within(ceil_div(extents[ROLE_COLUMN]->constant, MMA_SYNC.n), 1, MAX_N_TILES);
    t.groups = (int)ceil_div(extents[ROLE_COLUMN]->constant, group_columns(&t));
    double rows = (double)extents[ROLE_BATCH]->max * (double)extents[ROLE_ROW]->max;
    bool is_busy = rows >= 2.0 * MMA_SYNC.m * BUSY_WARPS * lowering->target.sm_count;
    t.m_tiles = is_busy && 2 * t.k / QUAD <= FRAGMENT_REGISTERS ? 2 : 1;
    return t;
}

/* Estimates how many blocks an SM's registers and shared memory have room for. */
static int resident_blocks(const Target *target, const Tall *t)
{
    enum { MOST_BLOCKS = 8 };
    Scalar a = t->matmul->operands[0];
    int registers = WORKING_REGISTERS + t->m_tiles * (t->k / QUAD + 2 * HALVES * t->n_tiles) +
                    (a->kind == SCALAR_LOAD ? 0 : GATHER_REGISTERS * t->k / (QUAD * t->width));
    int blocks = target->sm_registers / (WARPS * target->warp_size * registers);
    int by_shared =
        target->sm_shared_bytes / (t->groups * t->n_tiles * n_tile_bytes(t) + target->reserved_shared_bytes);
    blocks = blocks < by_shared ? blocks : by_shared;
    return blocks < 1 ? 1 : blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS;
}

/* Blocks of all batches alternate, since the groups of a convolution read the same lines of memory. */
static void lower_tall(Lowering *lowering, Tall t)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    int resident = resident_blocks(&lowering->target, &t), rows = t.m_tiles * MMA_SYNC.m;
    Expr batches = kernel->extents[ROLE_BATCH], one = expr_int(ctx, 1),
         tiles = tile_count(ctx, kernel, ROLE_ROW, rows);
    Expr room = expr_int(ctx, (int64_t)resident * lowering->target.sm_count);
    Expr each = expr_min(ctx, expr_ceil_div(ctx, tiles, expr_int(ctx, WARPS)),
                         expr_max(ctx, expr_div(ctx, room, expr_max(ctx, batches, one)), one));

    Emitter *e = t.e = launch_begin(lowering, WARPS * lowering->target.warp_size);
    Gen *g = e->g;
    e->launch->resident_blocks = resident;
    launch_describe(e, "mma.sync tall GEMM, %d-row tiles", rows);
    t.fragments = gpu_shared(e, t.groups * t.n_tiles * n_tile_bytes(&t), VECTOR_BYTES);
    Expr lane = emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g)));
    t.row = expr_div(ctx, lane, expr_int(ctx, QUAD));
    t.quad_lane = expr_mod(ctx, lane, expr_int(ctx, QUAD));
    Value block = gpu_block(g), warp = gpu_uniform_warp(g);
    Point origin =
        point_at(point_origin(e), ROLE_BATCH, emit_leaf(e, divmod(e, &block, batches), batches), NULL);
    bool has_weights = reads_only_constants(ctx, kernel, t.matmul->operands[1]);
    if (!has_weights)
        gpu_grid_dependency_wait(e);
    store_fragments(&t, origin, warp);
    gpu_sync(e);
    if (has_weights)
        gpu_grid_dependency_wait(e);
    Value end = emit_index(e, tiles), step = emit_word(e, expr_scale(ctx, each, WARPS));
    Value first = gen_cast(g, gen_mad(g, block, WARPS, warp), type_of(end).element);
    GEN_FOR (g, tile, first, end, gen_cast(g, step, type_of(end).element))
        run_tile(&t, point_at(origin, ROLE_ROW, expr_scale(ctx, emit_leaf(e, tile, tiles), rows), NULL));
    launch_end(e, expr_mul(ctx, each, batches));
}

bool gpu_tall_matmul(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    ScalarList matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    if (matmuls.count != 1 || matmul_is_ranged(matmuls.items[0]) ||
        kernel_find(ctx, kernel, SCALAR_REDUCE).count ||
        !matmul_is_tall(&lowering->target, matmuls.items[0]->operands[0]->dtype, kernel->extents))
        return false;
    VEC_EACH (store, kernel->stores)
        if (store->partial_rows || store->is_by_row)
            return false;
    if (expr_is(kernel_takes_wgmma(ctx, &lowering->target, kernel), 1))
        return false;
    lower_tall(lowering, plan_tiles(lowering, matmuls.items[0]));
    return true;
}
