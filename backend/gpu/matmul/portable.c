/* The GEMM for any operands and any GPU: by an MMA atom where their type allows it, else by FMAs (SIMT).
 * It takes what sm80.c and sm90.c decline.
 *
 *   for i in 0 .. k_tiles + stages - 1:                  # a multistage pipeline
 *       wait for k-tile i - (stages - 1)
 *       start to load A and B of k-tile i
 *       acc += A * B of the k-tile that has arrived
 *   store acc in shared memory, and run the block's epilogue
 *
 * A worker, which is a warp for an atom and else a thread, owns a part of the tile. A small tile has too few
 * parts, so several groups of workers split each k-tile (sliced-K), and the epilogue adds them up. */
#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/block_epilogue.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/source.h"
#include "ir/plan/matmul_limits.h"

enum { GROUP_M = 8, EPILOGUE_WIDTH = 8, SHORT_EXTENT = 64 };

typedef struct {
    int rows, columns, k_bytes;
    int part_rows, part_columns, groups;
    int stages;
} TileShape;

enum { SHAPE_LARGE, SHAPE_MEDIUM, SHAPE_SMALL, SHAPE_COUNT };

static const TileShape MMA_SHAPES[] = {
    {128, 128, 128, 64, 64, 1, 2}, {64, 64, 128, 32, 32, 1, 3}, {16, 16, 512, 16, 16, 8, 3}};
static const TileShape FMA_SHAPES[] = {
    {128, 128, 128, 8, 8, 1, 2}, {64, 64, 128, 8, 8, 4, 4}, {16, 16, 512, 4, 4, 16, 3}};

/* A product with a short K and a short side, such as a stage of an FFT, has too little to slice. It needs
 * many resident blocks to hide its loads and stores. */
static const TileShape SHALLOW_FMA_SHAPE = {32, 64, 64, 4, 4, 1, 3};

/* Accumulators of 8 bytes leave no room for a large tile. */
static const TileShape WIDE_FMA_SHAPES[] = {
    {64, 64, 128, 4, 4, 1, 3}, {64, 64, 128, 4, 4, 1, 3}, {16, 16, 512, 4, 4, 16, 3}};

/* These fit into 64 KiB of shared memory. */
static const TileShape COMPACT_MMA_SHAPES[] = {
    {128, 64, 128, 64, 32, 1, 2}, {64, 64, 128, 32, 32, 1, 2}, {16, 16, 256, 16, 16, 4, 2}};

/* These two fit into 32 KiB of shared memory. */
static const TileShape COMPACT_SHAPES[] = {
    {64, 64, 64, 8, 4, 1, 2}, {32, 32, 64, 4, 4, 2, 2}, {16, 16, 256, 4, 4, 8, 2}};
static const TileShape WIDE_COMPACT_SHAPES[] = {
    {32, 32, 64, 4, 4, 1, 2}, {32, 32, 64, 4, 4, 1, 2}, {16, 16, 256, 4, 4, 4, 2}};

typedef struct {
    Emitter *e;
    ScalarList matmuls;
    const MmaAtom *atom; /* NULL for FMAs */
    DType dtype;         /* of the operands in shared memory */
    TileShape shape;
    Scheduler scheduler;
    Point origin;
    Expr thread;
    Value group;
} Gemm;

typedef struct {
    TileSource a, b;
    Pipeline pipeline;
} Operands;

static int group_threads(const Gemm *m)
{
    TileShape shape = m->shape;
    return shape.rows / shape.part_rows * (shape.columns / shape.part_columns) *
           (m->atom ? m->atom->threads : 1);
}

/* Each four workers form a square, so that two of them share every vector that they read. A warp's part is
 * contiguous. Threads instead interleave theirs a vector at a time, so that they read from different banks.
 */
static RegLayout acc_layout(const Gemm *m, const Operands *in)
{
    TileShape shape = m->shape;
    int down = shape.rows / shape.part_rows, across = shape.columns / shape.part_columns,
        pair = down > 1 ? 2 : 1;
    int rows = shape.part_rows, columns = shape.part_columns;
    RegLayout layout;
    if (m->atom) {
        layout = accumulator_layout(m->atom, rows / m->atom->m, columns);
    } else {
        int vector = VECTOR_BYTES / dtype_bytes(m->dtype);
        rows = in->a.tile.along == ROLE_ROW ? vector : 1;
        columns = in->b.tile.along == ROLE_COLUMN ? vector : 1;
        layout = (RegLayout){.vectors = {{shape.part_columns / columns, 0, across * columns},
                                         {rows, 1, 0},
                                         {shape.part_rows / rows, down * rows, 0}},
                             .width = columns};
    }
    modes_add(layout.threads, (Mode){pair, rows, 0});
    modes_add(layout.threads, (Mode){across, 0, columns});
    modes_add(layout.threads, (Mode){down / pair, pair * rows, 0});
    return layout;
}

static Operands operands_of(const Gemm *m, Scalar matmul)
{
    const Lowering *lowering = m->e->lowering;
    const Scalar *x = matmul->operands;
    Operands in = {source_by_threads(x[0], tile_for_operand(lowering, x[0], m->dtype, ROLE_ROW, ROLE_K)),
                   source_by_threads(x[1], tile_for_operand(lowering, x[1], m->dtype, ROLE_COLUMN, ROLE_K)),
                   {m->shape.stages, .in_flight = m->shape.stages - 2}};
    source_place(&in.a, m->scheduler.sizes, &in.pipeline.stage_bytes);
    source_place(&in.b, m->scheduler.sizes, &in.pipeline.stage_bytes);
    return in;
}

static void multiply_stage(const Gemm *m, const Operands *in, const RegTile *acc, Value stage)
{
    Gen *g = m->e->g;
    int k = m->scheduler.sizes[ROLE_K] / m->shape.groups;
    MmaOperand a = mma_operand_moved(g, source_operand(g, &in->a, stage), ROLE_K, m->group, k);
    MmaOperand b = mma_operand_moved(g, source_operand(g, &in->b, stage), ROLE_K, m->group, k);
    if (m->atom)
        tile_mma(m->e, m->atom, acc, a, b, k, NULL);
    else
        tile_fma(m->e, acc, a, b, k, 1);
}

static RegTile mainloop(const Gemm *m, const Operands *in, DType acc_dtype)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    const Pipeline *pipeline = &in->pipeline;
    RegTile acc = reg_tile_new(g, acc_layout(m, in), m->thread, ROLE_ROW, ROLE_COLUMN, acc_dtype);
    int ahead = pipeline->stages - 1;
    WorkTile work = scheduler_work(&m->scheduler, gen_int(g, 0));
    Value k_tiles = work.k_count, end = gen_opi(g, OP_ADD, k_tiles, ahead);
    Variable free_stage = gen_variable(g, "free_stage", pipeline->memory);
    GEN_FOR (g, i, gen_int(g, 0), end, gen_int(g, 1)) {
        pipeline_wait(e, pipeline, NULL);
        Value stage = gen_get(g, free_stage), oldest = pipeline_next_stage(g, pipeline, stage);
        gen_set(g, free_stage, oldest);
        GEN_IF (g, gen_op(g, OP_LT, i, k_tiles)) {
            Point origin =
                origin_at(e, m->origin, ROLE_K, gen_add(g, work.first_k, i), m->scheduler.sizes[ROLE_K]);
            source_load_by_threads(e, &in->a, stage, origin, m->thread);
            source_load_by_threads(e, &in->b, stage, origin, m->thread);
        }
        pipeline_commit(g, pipeline, i);
        GEN_IF (g, gen_opi(g, OP_GE, i, ahead))
            multiply_stage(m, in, &acc, oldest);
    }
    pipeline_drain(e, pipeline, end);
    return acc;
}

/* Several matmuls run one after another, from the last. The first's accumulators then replace the pipeline.
 */
static void emit_block(Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int count = m->matmuls.count;
    SharedTile tile = block_epilogue_tile(e->lowering, matmul_type(m->matmuls.items[0]), m->scheduler.sizes);
    int part_bytes = shared_tile_bytes(&tile), acc_bytes = m->shape.groups * part_bytes, room = acc_bytes;
    Operands *inputs = NEW_ARRAY(&e->ctx->arena, Operands, count);
    for (int i = 0; i < count; i++) {
        inputs[i] = operands_of(m, m->matmuls.items[i]);
        if (m->shape.stages * inputs[i].pipeline.stage_bytes > room)
            room = m->shape.stages * inputs[i].pipeline.stage_bytes;
    }
    ASSERT(count <= 2);
    Value memory = gpu_shared(e, room + (count - 1) * acc_bytes, VECTOR_BYTES);
    BlockEpilogue epilogue = {m->matmuls,
                              tile,
                              room,
                              EPILOGUE_WIDTH,
                              {e, SPLIT_IN_BLOCK, m->shape.groups, part_bytes, .shared = memory}};
    m->thread = thread_leaf(e);
    m->group = gen_opi(g, OP_UDIV, gpu_thread(g), group_threads(m));
    m->origin = scheduler_origin(&m->scheduler, m->scheduler.first_job);
    gpu_grid_dependency_wait(e);
    for (int i = count - 1; i >= 0; i--) {
        inputs[i].pipeline.memory = memory;
        RegTile acc = mainloop(m, &inputs[i], tile.dtype);
        reg_tile_store(e, &acc, &tile,
                       gen_mad(g, m->group, part_bytes, gen_opi(g, OP_ADD, memory, i * room)));
    }
    split_k_arrive(&epilogue.parts, NULL, NULL);
    block_epilogue_run(&epilogue, m->origin, m->thread, NULL);
}

static void lower_shape(Lowering *lowering, Gemm m, TileShape shape, Expr serves)
{
    m.shape = shape;
    m.e = launch_begin(lowering, shape.groups * group_threads(&m));
    launch_describe(m.e, "%s GEMM, %dx%d tiles", m.atom ? m.atom->name : "FMA", shape.rows, shape.columns);
    m.scheduler = (Scheduler){m.e,
                              {[ROLE_ROW] = shape.rows,
                               [ROLE_COLUMN] = shape.columns,
                               [ROLE_K] = shape.k_bytes / dtype_bytes(m.dtype)},
                              ROLE_ROW,
                              ROLE_COLUMN,
                              .group = GROUP_M,
                              .ranged = kernel_ranged_matmul(lowering->kernel)};
    Expr blocks = scheduler_begin(&m.scheduler);
    emit_block(&m);
    launch_end(m.e, expr_mul(lowering->ctx, serves, blocks));
}

/* A shape suits if its tiles are mostly used and keep most of the device busy. */
static Expr suits(const Lowering *lowering, const TileShape *shapes, int number)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    TileShape shape = shapes[number];
    bool allows_deep_tiles = kernel->extents[ROLE_K]->max > shape.rows && !kernel_ranged_matmul(kernel);
    if (number == SHAPE_SMALL || (number == SHAPE_MEDIUM && !allows_deep_tiles))
        return expr_int(ctx, 1);
    Expr tiles = expr_mul(ctx, tile_count(ctx, kernel, ROLE_ROW, shape.rows),
                          tile_count(ctx, kernel, ROLE_COLUMN, shape.columns));
    int busy = lowering->target.sm_count * (number == SHAPE_LARGE ? 3 : 1) / 4;
    Expr holds = expr_less_equal(ctx, expr_int(ctx, busy), expr_mul(ctx, tiles, kernel->extents[ROLE_BATCH]));
    holds = expr_mul(ctx, holds,
                     expr_less(ctx, expr_int(ctx, shapes[number + 1].rows), kernel->extents[ROLE_ROW]));
    return expr_mul(ctx, holds,
                    expr_less(ctx, expr_int(ctx, shapes[number + 1].columns), kernel->extents[ROLE_COLUMN]));
}

static bool is_shallow(const Lowering *lowering)
{
    const Expr *extents = lowering->kernel->extents;
    return extents[ROLE_K]->max <= SHORT_EXTENT &&
           (extents[ROLE_ROW]->max <= SHORT_EXTENT || extents[ROLE_COLUMN]->max <= SHORT_EXTENT) &&
           !block_epilogue_works_on_rows(lowering->ctx, lowering->kernel);
}

/* The largest shape that suits serves. With dynamic sizes each that may do so gets a launch, unless this
 * kernel only takes the extremes that another leaves. */
void gpu_portable_matmul(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    Gemm m = {.matmuls = kernel_find(ctx, lowering->kernel, SCALAR_MATMUL), .atom = lowering->target.mma};
    DType dtype = m.matmuls.items[0]->operands[0]->dtype;
    VEC_EACH (matmul, m.matmuls) {
        bool allows_tf32 = target_allows_tf32(&lowering->target, (MatmulUse)(*matmul)->number);
        if ((*matmul)->operands[0]->dtype != dtype ||
            !(dtype_is_half(dtype) || (dtype == DTYPE_F32 && allows_tf32)))
            m.atom = NULL;
    }
    m.dtype = m.atom ? dtype : matmul_type(m.matmuls.items[0]);
    bool is_wide = dtype_bytes(dtype) > WORD_BYTES;
    const TileShape *shapes = m.atom ? MMA_SHAPES : is_wide ? WIDE_FMA_SHAPES : FMA_SHAPES;
    if (target_is_short_of_shared(&lowering->target))
        shapes = m.atom ? COMPACT_MMA_SHAPES : is_wide ? WIDE_COMPACT_SHAPES : COMPACT_SHAPES;
    if (shapes == FMA_SHAPES && is_shallow(lowering)) {
        lower_shape(lowering, m, SHALLOW_FMA_SHAPE, serves);
        return;
    }
    Expr open = serves;
    int last = block_epilogue_works_on_rows(ctx, lowering->kernel) ? SHAPE_MEDIUM : SHAPE_COUNT - 1;
    for (int i = m.matmuls.count == 1 && !is_wide ? SHAPE_LARGE : SHAPE_MEDIUM; i <= last; i++) {
        Expr own = expr_is(serves, 1) && i < last ? expr_mul(ctx, open, suits(lowering, shapes, i)) : open;
        if (!expr_is(own, 0))
            lower_shape(lowering, m, shapes[i], own);
        open = expr_sub(ctx, open, own);
    }
}
