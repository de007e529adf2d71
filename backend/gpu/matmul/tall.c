/* The GEMM for very many rows, with a K and an N so small that memory bounds it: a network's first
 * convolution, or one between few channels. It uses mma.sync, with many warps that share nothing but B.
 *
 *   the block stores all of B in shared memory, as fragments
 *   for each of the warp's tiles of rows:
 *       compute all of K of those rows of A, straight into fragments
 *       for each group of columns:  acc = A * B;  run the epilogue from acc
 *
 * A is never in shared memory, so it may be any scalar, at any alignment. The MMAs compute the transpose,
 * since their second operand takes a run along K just as it is loaded. B's columns are ordered so that a lane
 * ends with neighbours along a row, which is one store. With m atoms to a group,
 *
 *   lane 4 g + q holds   A[g, run q .. run (q + 1)] of each slice of K, for every 8 rows,
 *                        B[the same, 2 m g + 2 j .. + 2] for atom j,
 *                        and the results [2 q .. 2 q + 2, 2 m g .. 2 m (g + 1)]. */
#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/direct.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"
#include "ir/plan/tall_matmul.h"

enum {
    WARPS = 4,
    SHORT_RUN = 4, /* the elements that a lane gives to one MMA */
    LONG_RUN = 8,
    ELEMENT_BYTES = 2,
    NARROW_SIDE = 64,
    MAX_ROW_ATOMS = 4,
    MAX_COLUMN_ATOMS = 4,
    MAX_SLICES = TALL_MOST_K / (QUAD * SHORT_RUN),
    BUSY_WARPS = 16,         /* for each SM */
    WORKING_REGISTERS = 40,  /* besides A and acc */
    GATHER_REGISTERS = 1,    /* that hold where a lane's load lies in a patch */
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
    int slice_count, k;          /* K, rounded up to whole slices */
    int row_atoms, column_atoms; /* of a tile, and of a group */
    int groups;
    Expr quad, quad_lane; /* g and q */
    Value fragments;      /* this lane's first of B */
} Tall;

static int group_columns(const Tall *t)
{
    return t->column_atoms * MMA_SYNC.m;
}

/* The bytes of B's fragments for one atom's columns, as far as `k`. */
static int fragment_bytes(int k)
{
    return k * MMA_SYNC.m * ELEMENT_BYTES;
}

static Value compute_run(const Tall *t, Scalar operand, Point point, Slice slice, int width)
{
    Context *ctx = t->e->ctx;
    Expr first = expr_offset(ctx, expr_scale(ctx, t->quad_lane, slice.run), slice.first);
    return direct_run(t->e, operand, point, first, slice.run, width);
}

/* `step` counts the MMAs of the slice. */
static SharedPlace fragment_place(const Tall *t, Value atom, Slice slice, int step)
{
    return (SharedPlace){gen_mad(t->e->g, atom, fragment_bytes(t->k), t->fragments),
                         fragment_bytes(slice.first + step * QUAD * SHORT_RUN), NULL};
}

static void store_fragments(const Tall *t, Point origin, Value warp)
{
    Emitter *e = t->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = t->groups * t->column_atoms, width = dividing_width(e->kernel, ROLE_K, LONG_RUN);
    Mode atoms[MAX_MODES] = {{t->column_atoms, 0, 2}, {t->groups, 0, group_columns(t)}};
    GEN_FOR (g, atom, warp, gen_int(g, count), gen_int(g, WARPS)) {
        Expr first = modes_at(ctx, atoms, emit_leaf(e, atom, expr_int(ctx, count))).column;
        first = expr_add(ctx, first, expr_scale(ctx, t->quad, 2 * (int64_t)t->column_atoms));
        Value runs[2][MAX_SLICES];
        for (int half = 0; half < 2; half++) {
            Point point = tile_point(e, origin, ROLE_COLUMN, expr_offset(ctx, first, half), 1);
            for (int i = 0; i < t->slice_count; i++)
                runs[half][i] = compute_run(t, t->matmul->operands[1], point, t->slices[i], width);
        }
        for (int i = 0; i < t->slice_count; i++) {
            for (int step = 0; step < t->slices[i].run / SHORT_RUN; step++) {
                Value fragment = direct_fragment(g, runs[0][i], runs[1][i], step);
                shared_store(g, fragment_place(t, atom, t->slices[i], step), fragment);
            }
        }
    }
}

/* A lane's part of A, and the rows of its results. */
typedef struct {
    Value runs[MAX_ROW_ATOMS][MAX_SLICES];
    Point rows[2 * MAX_ROW_ATOMS];
} Tile;

static void multiply_group(const Tall *t, const Tile *tile, Value group, Value acc[][MAX_ROW_ATOMS])
{
    Gen *g = t->e->g;
    for (int i = 0; i < t->column_atoms * t->row_atoms; i++)
        acc[i / t->row_atoms][i % t->row_atoms] = gen_zero(g, (VectorType){ELEMENT_F32, VECTOR_WORDS});
    for (int i = 0; i < t->slice_count; i++) {
        for (int step = 0; step < t->slices[i].run / SHORT_RUN; step++) {
            for (int m = 0; m < t->column_atoms; m++) {
                Value atom = gen_mad(g, group, t->column_atoms, gen_int(g, m));
                Value b = shared_load(g, (VectorType){ELEMENT_I32, VECTOR_WORDS},
                                      fragment_place(t, atom, t->slices[i], step));
                for (int n = 0; n < t->row_atoms; n++)
                    acc[m][n] = device_ops(g)->mma(g, t->matmul->operands[0]->dtype, b,
                                                   gen_elements(g, tile->runs[n][i], 2 * step, 2), acc[m][n]);
            }
        }
    }
}

static void finish_group(const Tall *t, const Tile *tile, Value group)
{
    Emitter *e = t->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = 2 * t->row_atoms, width = 2 * t->column_atoms;
    Expr first = expr_scale(ctx, emit_leaf(e, group, expr_int(ctx, t->groups)), group_columns(t));
    Expr column = expr_add(ctx, first, expr_scale(ctx, t->quad, width));
    Point points[2 * MAX_ROW_ATOMS];
    for (int i = 0; i < count; i++)
        points[i] = tile_point(e, tile->rows[i], ROLE_COLUMN, column, width);
    VEC_EACH (store, e->kernel->stores)
        emit_loads(e, points, count, store->value, false);
    Value acc[MAX_COLUMN_ATOMS][MAX_ROW_ATOMS];
    multiply_group(t, tile, group, acc);
    for (int i = 0; i < count; i++) {
        Value elements[2 * MAX_COLUMN_ATOMS];
        for (int j = 0; j < width; j++)
            elements[j] = gen_element(g, acc[j / 2][i / 2], j % 2 * 2 + i % 2);
        emit_define(e, &points[i], t->matmul, gen_join(g, elements, width));
    }
    emit_stores(e, points, count, STORES_BY_POINT);
}

static void run_tile(const Tall *t, Point origin)
{
    Emitter *e = t->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Tile tile;
    for (int n = 0; n < t->row_atoms; n++) {
        Point row = tile_point(e, origin, ROLE_ROW, expr_offset(ctx, t->quad, (int64_t)n * MMA_SYNC.n), 1);
        for (int i = 0; i < t->slice_count; i++)
            tile.runs[n][i] = compute_run(t, t->matmul->operands[0], row, t->slices[i], t->width);
    }
    for (int i = 0; i < 2 * t->row_atoms; i++) {
        Expr row = expr_offset(ctx, expr_scale(ctx, t->quad_lane, 2), i / 2 * MMA_SYNC.n + i % 2);
        tile.rows[i] = tile_point(e, origin, ROLE_ROW, row, 1);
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
    int64_t columns = extents[ROLE_COLUMN]->constant;
    bool is_wide = columns % ((int64_t)MAX_COLUMN_ATOMS * MMA_SYNC.m) == 0 && t.k <= NARROW_SIDE;
    t.column_atoms = power_of_2_within(ceil_div(columns, MMA_SYNC.m), 1, is_wide ? MAX_COLUMN_ATOMS : 2);
    t.groups = (int)ceil_div(columns, group_columns(&t));
    double rows = (double)extents[ROLE_BATCH]->max * (double)extents[ROLE_ROW]->max;
    bool is_busy = rows >= (double)MAX_ROW_ATOMS * MMA_SYNC.n * BUSY_WARPS * lowering->target.sm_count;
    bool has_room = MAX_ROW_ATOMS * t.k / (2 * QUAD) <= FRAGMENT_REGISTERS;
    t.row_atoms = is_busy && t.k > NARROW_SIDE && has_room ? MAX_ROW_ATOMS : 2;
    return t;
}

/* Estimates how many blocks an SM's registers and shared memory have room for. */
static int resident_blocks(const Target *target, const Tall *t)
{
    enum { MOST_BLOCKS = 8 };
    Scalar a = t->matmul->operands[0];
    int registers = WORKING_REGISTERS + t->row_atoms * (t->k / (2 * QUAD) + VECTOR_WORDS * t->column_atoms) +
                    (a->kind == SCALAR_LOAD ? 0 : GATHER_REGISTERS * t->k / (QUAD * t->width));
    int blocks = target->sm_registers / (WARPS * target->warp_size * registers);
    int by_shared = target->sm_shared_bytes /
                    (t->groups * t->column_atoms * fragment_bytes(t->k) + target->reserved_shared_bytes);
    blocks = blocks < by_shared ? blocks : by_shared;
    return blocks < 1 ? 1 : blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS;
}

/* Blocks of all batches alternate, since the groups of a convolution read the same lines of memory. */
static void lower_tall(Lowering *lowering, Tall t)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    int resident = resident_blocks(&lowering->target, &t), rows = t.row_atoms * MMA_SYNC.n;
    Expr batches = kernel->extents[ROLE_BATCH], one = expr_int(ctx, 1),
         tiles = tile_count(ctx, kernel, ROLE_ROW, rows);
    Expr room = expr_int(ctx, (int64_t)resident * lowering->target.sm_count);
    Expr each = expr_min(ctx, expr_ceil_div(ctx, tiles, expr_int(ctx, WARPS)),
                         expr_max(ctx, expr_div(ctx, room, expr_max(ctx, batches, one)), one));

    Emitter *e = t.e = launch_begin(lowering, WARPS * lowering->target.warp_size);
    Gen *g = e->g;
    e->launch->resident_blocks = resident;
    launch_describe(e, "mma.sync tall GEMM, %d-row tiles", rows);
    Value fragments = gpu_shared(e, t.groups * t.column_atoms * fragment_bytes(t.k), VECTOR_BYTES);
    t.fragments = gen_mad(g, gpu_lane(g), VECTOR_BYTES, fragments);
    Expr lane = emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g)));
    t.quad = expr_div(ctx, lane, expr_int(ctx, QUAD));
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

/* The other GEMMs copy an aligned operand into wide, deep tiles, which a narrow side leaves mostly empty. */
static bool is_better_pipelined(Context *ctx, const Kernel *kernel, Scalar a)
{
    Expr k = kernel_var(ctx, kernel, ROLE_K);
    MatrixView view;
    bool is_matrix = matrix_view(ctx, a, kernel_var(ctx, kernel, ROLE_ROW), k, &view);
    bool is_narrow = kernel->extents[ROLE_K]->constant < NARROW_SIDE ||
                     kernel->extents[ROLE_COLUMN]->constant < NARROW_SIDE;
    if (is_matrix && (view.is_transposed || kernel_find(ctx, kernel, SCALAR_ROW_TOTAL).count))
        return true;
    return !is_narrow && (is_matrix || matrix_gather(ctx, a, k));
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
    if (is_better_pipelined(ctx, kernel, matmuls.items[0]->operands[0]))
        return false;
    lower_tall(lowering, plan_tiles(lowering, matmuls.items[0]));
    return true;
}
