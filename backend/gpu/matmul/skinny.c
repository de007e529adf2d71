/* Hopper's skinny GEMM: up to 64 rows of 16- or 8-bit floats, where streaming the weights is all the cost.
 * The operands are swapped, so that wgmma's 64 rows are columns of the result and no row of a tile is
 * padding.
 *
 *   producer (a thread)              consumer (a warpgroup)            finishers (four warps)
 *   fill all stages with weights
 *   wait for the kernel before                                         wait for the kernel before
 *   for each k-tile of the split:    for each k-tile of the split:     load what the epilogue needs
 *       load what its stage lacks        acc += weights * input
 *                                    send each row to its finisher     add up the splits, and store
 *
 * A cluster has 64 columns and splits K, and each of its blocks finishes some of the rows. A block takes at
 * most half of an SM, so that the next kernel can fetch its weights meanwhile.
 *
 * It also takes a few hundred rows, in tiles, where all of a block's operands are resident in shared memory
 * at once. Latency is then all the cost: no stage is used twice, the loops are unrolled, and there is a
 * finisher for each vector of the result. The input may then be a convolution's patches, which the finishers
 * gather as soon as the kernel before has ended. */
#include "backend/emit/split.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/prefetch.h"
#include "backend/gpu/tile/promotion.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/source.h"
#include "backend/gpu/tile/warp_epilogue.h"
#include "backend/gpu/tile/warp_totals.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"
#include "ir/plan/resident_matmul.h"
#include "ir/plan/skinny_matmul.h"

enum {
    COLUMNS = ROW_PARTIAL_COLUMNS,
    LEAST_ROWS = 8,
    FEW_ROWS = 16, /* up to which dynamic rows have a launch of their own */
    LEAST_STAGES = 3,
    MAX_SPLITS = 8,
    LEAST_SPLIT_K = 256,
    RESIDENT_BLOCKS = 2,
    BARRIER_ROOM = 512,
    /* A block asks for this much of its weights before the wait, and the L2 cache takes what the stages
     * can't. More would delay the loads that other kernels are waiting for. */
    EARLY_BYTES = 128 << 10,
    RESIDENT_STAGES = 6, /* at most, unless they do not divide K */
    FINISHERS = 128,     /* at least */
    MOST_WIDTH = 8,
    PRELOADED_ROUNDS = 2
};

/* These lay out the inbox, in words. */
enum {
    WARP_COLUMNS = 16,
    WARP_PITCH = 2 * WARP_COLUMNS + VECTOR_WORDS,
    LINE_PITCH = COLUMNS / WARP_COLUMNS * WARP_PITCH
};

enum { CONSUMER_BARRIER = 1, FINISHER_BARRIER };

typedef struct {
    ScalarList matmuls;
    TileSource input, weights[MAX_MATMULS];
    int rows, splits, finishers;
    bool is_resident;

    Emitter *e;
    Scheduler scheduler;
    Pipeline pipeline;
    Point origin;
    Value inbox; /* for each matmul, the sums of this block's rows from each split in turn */
    Mailbox mailbox;
} Gemm;

static int own_rows(const Gemm *m)
{
    return m->rows / m->splits;
}

/* The producer */

static Point k_tile_origin(const Gemm *m, Value iteration)
{
    return origin_at(m->e, m->origin, ROLE_K, gen_add(m->e->g, m->scheduler.first_k, iteration),
                     m->scheduler.sizes[ROLE_K]);
}

static void load_weights(const Gemm *m, Value iteration)
{
    Gen *g = m->e->g;
    Point origin = k_tile_origin(m, iteration);
    Value stage = pipeline_stage(g, &m->pipeline, iteration),
          barrier = pipeline_full_barrier(g, &m->pipeline, iteration);
    int gathered = m->input.uses_tma ? 0 : source_bytes(&m->input);
    pipeline_expect(g, &m->pipeline, iteration, m->pipeline.stage_bytes - gathered);
    for (int i = 0; i < m->matmuls.count; i++)
        source_load_by_tma(m->e, &m->weights[i], stage, origin, barrier);
}

static void load_input(const Gemm *m, Value iteration)
{
    Gen *g = m->e->g;
    Point origin = k_tile_origin(m, iteration);
    Value stage = pipeline_stage(g, &m->pipeline, iteration);
    source_load_by_tma(m->e, &m->input, stage, origin, pipeline_full_barrier(g, &m->pipeline, iteration));
}

static void prefetch_weights(const Gemm *m, Value first)
{
    Gen *g = m->e->g;
    int k_tiles = EARLY_BYTES / (m->matmuls.count * source_bytes(m->weights));
    Value end = gen_opi(g, OP_MIN, m->scheduler.k_count, k_tiles);
    GEN_IF (g, gen_opi(g, OP_LT, gpu_block(g), g->target.sm_count))
        GEN_FOR (g, iteration, first, end, gen_int(g, 1))
            for (int i = 0; i < m->matmuls.count; i++)
                source_load_by_tma(m->e, &m->weights[i], m->pipeline.memory, k_tile_origin(m, iteration),
                                   NULL);
}

static bool has_constant_weights(const Gemm *m)
{
    bool are_constant = true;
    for (int i = 0; i < m->matmuls.count; i++)
        are_constant &= source_is_constant(m->e->kernel, &m->weights[i]);
    return are_constant;
}

static void produce_resident(const Gemm *m)
{
    if (!has_constant_weights(m))
        gpu_grid_dependency_wait_eagerly(m->e);
    for (int stage = 0; stage < m->pipeline.stages; stage++)
        load_weights(m, gen_int(m->e->g, stage));
    if (has_constant_weights(m))
        gpu_grid_dependency_wait_eagerly(m->e);
    for (int stage = 0; stage < m->pipeline.stages && m->input.uses_tma; stage++)
        load_input(m, gen_int(m->e->g, stage));
    prefetch_later_weights(m->e);
}

static void produce(const Gemm *m)
{
    Gen *g = m->e->g;
    Value zero = gen_int(g, 0), one = gen_int(g, 1),
          filled = gen_opi(g, OP_MIN, m->scheduler.k_count, m->pipeline.stages);
    bool are_constant = has_constant_weights(m);
    if (!are_constant)
        gpu_grid_dependency_wait_eagerly(m->e);
    GEN_FOR (g, iteration, zero, filled, one)
        load_weights(m, iteration);
    if (are_constant) {
        prefetch_weights(m, filled);
        gpu_grid_dependency_wait_eagerly(m->e);
    }
    GEN_FOR (g, iteration, zero, filled, one)
        load_input(m, iteration);
    GEN_FOR (g, iteration, filled, m->scheduler.k_count, one) {
        pipeline_acquire(g, &m->pipeline, iteration);
        load_weights(m, iteration);
        load_input(m, iteration);
    }
}

/* The consumer */

static void multiply_stage(const Gemm *m, const RegTile *acc, Value iteration)
{
    Gen *g = m->e->g;
    pipeline_wait(m->e, &m->pipeline, iteration);
    Value stage = pipeline_stage(g, &m->pipeline, iteration);
    MmaOperand input = source_operand(g, &m->input, stage);
    wgmma_fence(g);
    for (int i = 0; i < m->matmuls.count; i++)
        tile_mma(m->e, &WGMMA, &acc[i], source_operand(g, &m->weights[i], stage), input,
                 m->scheduler.sizes[ROLE_K], NULL);
    wgmma_commit(g);
}

static void await_products(const Gemm *m, const RegTile *acc)
{
    wgmma_wait(m->e->g, 0);
    for (int i = 0; i < m->matmuls.count; i++)
        reg_tile_pin(m->e->g, &acc[i]);
}

static void resident_mainloop(const Gemm *m, const RegTile *acc)
{
    for (int i = 0; i < m->matmuls.count; i++)
        wgmma_clear(m->e->g, &acc[i]);
    for (int stage = 0; stage < m->pipeline.stages; stage++)
        multiply_stage(m, acc, gen_int(m->e->g, stage));
    await_products(m, acc);
}

static void mainloop(const Gemm *m, const RegTile *acc)
{
    Gen *g = m->e->g;
    for (int i = 0; i < m->matmuls.count; i++)
        wgmma_clear(g, &acc[i]);
    GEN_FOR (g, iteration, gen_int(g, 0), m->scheduler.k_count, gen_int(g, 1)) {
        multiply_stage(m, acc, iteration);
        await_products(m, acc);
        pipeline_release(g, &m->pipeline, iteration);
    }
}

static void promoted_mainloop(const Gemm *m, const RegTile *acc)
{
    Gen *g = m->e->g;
    Promotion promotion = {.columns = m->rows};
    promotion_allocate(&promotion, m->e, &m->pipeline, m->matmuls, acc);
    PromotedTile tile = promotion_begin(&promotion, m->origin, m->scheduler.first_k);
    GEN_FOR (g, iteration, gen_int(g, 0), m->scheduler.k_count, gen_int(g, 1)) {
        Value stage = pipeline_stage(g, &m->pipeline, iteration);
        MmaOperand weights[MAX_MATMULS], inputs[MAX_MATMULS];
        for (int i = 0; i < m->matmuls.count; i++) {
            weights[i] = source_operand(g, &m->weights[i], stage);
            inputs[i] = source_operand(g, &m->input, stage);
        }
        promotion_step(&tile, weights, inputs, iteration, gen_add(g, m->scheduler.first_k, iteration));
    }
}

/* Four neighbouring accumulators travel together: two rows, of two columns that lie 8 apart. The inbox keeps
 * them so. It has a line for each pair of rows from each split, which is padded so that the finishers meet in
 * no bank. */
static SharedPlace sum_place(const Gemm *m, int matmul, Expr split, Expr row, Expr column)
{
    Context *ctx = m->e->ctx;
    Mode columns[MAX_MODES] = {{WARP_COLUMNS / 2, 0, VECTOR_WORDS},
                               {2, 0, 2},
                               {COLUMNS / WARP_COLUMNS, 0, WARP_PITCH}},
         rows[MAX_MODES] = {{2, 0, 1}, {m->rows / 2, 0, LINE_PITCH}};
    row = expr_add(ctx, expr_scale(ctx, split, own_rows(m)), row);
    Expr word = expr_add(ctx, modes_at(ctx, rows, row).column, modes_at(ctx, columns, column).column);
    int constant = (int)expr_terms(word).constant;
    return (SharedPlace){
        gen_mad(m->e->g, emit_index(m->e, expr_offset(ctx, word, -constant)), WORD_BYTES, m->inbox),
        (constant + matmul * m->rows / 2 * LINE_PITCH) * WORD_BYTES, NULL};
}

static void send_rows(const Gemm *m, int matmul, const RegTile *acc)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Expr split = emit_leaf(e, m->scheduler.split, expr_int(ctx, m->splits)),
         share = expr_int(ctx, own_rows(m));
    RegTile messages = reg_tile_flat(*acc);
    for (int i = 0; i < messages.count; i++) {
        Position swapped = reg_tile_position(ctx, acc, i * acc->count / messages.count);
        SharedPlace place = sum_place(m, matmul, split, expr_mod(ctx, swapped.column, share), swapped.row);
        Value sums = reg_tile_get(e->g, &messages, i);
        if (m->splits == 1) {
            shared_store(e->g, place, sums);
            continue;
        }
        place.rank = emit_index(e, expr_div(ctx, swapped.column, share));
        mailbox_send(e->g, m->mailbox, place, sums);
    }
}

/* Without splits the sums take the place of the stages, once no warp reads those any more. */
static void consume(const Gemm *m, Expr thread)
{
    Gen *g = m->e->g;
    RegLayout layout = accumulator_layout(&WGMMA, 1, m->rows);
    int warps = warpgroup_warps(&g->target);
    modes_add(layout.threads, (Mode){warps, WARP_COLUMNS, 0});
    RegTile acc[MAX_MATMULS];
    for (int i = 0; i < m->matmuls.count; i++)
        acc[i] = reg_tile_new(g, layout, thread, ROLE_COLUMN, ROLE_ROW, DTYPE_F32);
    gpu_grid_dependency_wait_eagerly(m->e);
    (m->is_resident ? resident_mainloop : m->matmuls.items[0]->flag ? promoted_mainloop : mainloop)(m, acc);
    if (m->splits == 1)
        gpu_barrier(g, gen_int(g, CONSUMER_BARRIER), WGMMA.threads);
    for (int i = 0; i < m->matmuls.count; i++)
        send_rows(m, i, &acc[i]);
    if (m->splits == 1)
        gpu_barrier_arrive(g, gen_int(g, FINISHER_BARRIER), WGMMA.threads + m->finishers);
}

/* The finishers */

static bool is_plain_load(Scalar s)
{
    return s->kind == SCALAR_LOAD && !s->index->has_value && !s->mask->has_value;
}

/* Computes all that the stores need at the points and that depends on no sum. Of the later points that is
 * only what a whole row shares. The first loads all start before any is used. */
static void preload(Emitter *e, const Point *points, int count, Expr lane, int row_lanes)
{
    ScalarWalk walk = {.ctx = e->ctx, .stops_at_roots = true};
    VEC_EACH (store, e->kernel->stores) {
        walk_scalar(&walk, store->value);
        walk_index(&walk, store->index);
        walk_index(&walk, store->mask);
    }
    for (int i = 0; i < count; i++)
        row_totals_load(e, points[i], lane, row_lanes);
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < count; i++) {
            uint64_t later = ROLE_BIT(ROLE_KEY) | (i < PRELOADED_ROUNDS ? 0 : ROLE_BIT(ROLE_COLUMN));
            if (pass)
                row_totals_define(e, points[i], lane, row_lanes);
            VEC_EACH (part, walk.found)
                if (!((*part)->roles & later) &&
                    (pass ? !scalar_uses_root(e->ctx, *part) : is_plain_load(*part)))
                    emit_scalar(e, &points[i], *part);
        }
    }
}

static void define_sums(const Gemm *m, const Point *point, Expr row, Expr column)
{
    Context *ctx = m->e->ctx;
    Gen *g = m->e->g;
    for (int i = 0; i < m->matmuls.count; i++) {
        Value total = NULL;
        for (int split = 0; split < m->splits; split++) {
            Value sums[MOST_WIDTH];
            for (int j = 0; j < point->width; j++)
                sums[j] =
                    shared_load(g, (VectorType){ELEMENT_F32, 1},
                                sum_place(m, i, expr_int(ctx, split), row, expr_offset(ctx, column, j)));
            Value part = gen_join(g, sums, point->width);
            total = total ? gen_add(g, total, part) : part;
        }
        emit_define(m->e, point, m->matmuls.items[i], total);
    }
}

static void gather_input(const Gemm *m, Expr thread)
{
    Gen *g = m->e->g;
    gpu_grid_dependency_wait_eagerly(m->e);
    for (int stage = 0; stage < m->pipeline.stages; stage++) {
        Value iteration = gen_int(g, stage), address = pipeline_stage(g, &m->pipeline, iteration);
        source_load_by_threads(m->e, &m->input, address, k_tile_origin(m, iteration), thread);
        pipeline_commit(g, &m->pipeline, iteration);
    }
}

static void await_sums(const Gemm *m)
{
    Gen *g = m->e->g;
    if (m->splits > 1)
        mailbox_wait(g, m->mailbox);
    else
        gpu_barrier(g, gen_int(g, FINISHER_BARRIER), WGMMA.threads + m->finishers);
}

/* A row lies within one warp, for the sake of row partials. Only splits leave a warp without any. */
static void finish(const Gemm *m, Expr thread)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    int lanes = warp_size(e->g),
        width = power_of_2_within(own_rows(m) * COLUMNS / m->finishers, COLUMNS / lanes, MOST_WIDTH);
    Cover cover = cover_tile(e, &(SharedTile){.length = COLUMNS, .lines = own_rows(m)}, width, thread);
    ASSERT(!cover.takes_part || m->splits > 1);
    WarpEpilogue epilogue = {.row_partials = kernel_find(ctx, e->kernel, SCALAR_REDUCE),
                             .e = e,
                             .shape.thread = expr_mod(ctx, thread, expr_int(ctx, lanes))};
    Expr split = emit_leaf(e, m->scheduler.split, expr_int(ctx, m->splits));
    Point origin = point_at(m->origin, ROLE_ROW,
                            expr_add(ctx, m->origin.at[ROLE_ROW], expr_scale(ctx, split, own_rows(m))), NULL);
    int rounds = own_rows(m) / cover.lines, row_lanes = COLUMNS / width,
        partial_lanes =
            epilogue.row_partials.count ? row_lanes - warp_epilogue_partial_columns(&epilogue) / width : 0;
    Point *points = NEW_ARRAY(&ctx->arena, Point, rounds);
    if (!m->input.uses_tma)
        gather_input(m, thread);
    GEN_IF (e->g, cover.takes_part) {
        for (int i = 0; i < rounds; i++) {
            Point row = tile_point(e, origin, ROLE_ROW, expr_offset(ctx, cover.line, i * cover.lines), 1);
            points[i] = tile_point(e, row, ROLE_COLUMN, cover.position, width);
        }
        VEC_EACH (store, e->kernel->stores)
            emit_loads(e, points, 1, store->value, true);
        gpu_grid_dependency_wait_eagerly(e);
        preload(e, points, rounds, epilogue.shape.thread, row_lanes);
        await_sums(m);
        for (int i = 0; i < rounds; i++) {
            define_sums(m, &points[i], expr_offset(ctx, cover.line, i * cover.lines), cover.position);
            warp_epilogue_finish(&epilogue,
                                 &(ThreadPoints){origin, &points[i], 1, row_lanes - 1, partial_lanes});
        }
    }
}

/* The launch */

static int inbox_bytes(const Gemm *m)
{
    return m->matmuls.count * m->rows / 2 * LINE_PITCH * WORD_BYTES;
}

static int count_stages(const Gemm *m, const Target *target, int k_tile)
{
    if (m->is_resident)
        return (int)m->e->kernel->extents[ROLE_K]->constant / m->splits / k_tile;
    int room = target->sm_shared_bytes / RESIDENT_BLOCKS - RESIDENT_BLOCKS * target->reserved_shared_bytes -
               BARRIER_ROOM;
    return (room - (m->splits > 1 ? inbox_bytes(m) : 0)) /
           ((m->matmuls.count * COLUMNS + m->rows) * k_tile * dtype_bytes(m->input.tile.dtype));
}

/* Memory gives long runs of a row faster than short ones. Promotion takes one block of K at a time. */
static int choose_k_tile(const Gemm *m, const Lowering *lowering)
{
    int k_tile = SWIZZLE_BYTES / dtype_bytes(m->input.tile.dtype);
    while (!m->matmuls.items[0]->flag &&
           (m->is_resident ? count_stages(m, &lowering->target, k_tile) > RESIDENT_STAGES
                           : count_stages(m, &lowering->target, 2 * k_tile) >= LEAST_STAGES) &&
           expr_is_multiple(lowering->kernel->extents[ROLE_K], 2 * k_tile * m->splits))
        k_tile *= 2;
    return k_tile;
}

static void allocate(Gemm *m, int producer)
{
    Emitter *e = m->e;
    const Target *target = &e->g->target;
    const int *sizes = m->scheduler.sizes;
    m->pipeline = (Pipeline){.copies_for_wgmma = !m->input.uses_tma,
                             .producers = 1 + (m->input.uses_tma ? 0 : m->finishers),
                             .consumers = warpgroup_warps(target),
                             .multicast = 1};
    source_place(&m->input, sizes, &m->pipeline.stage_bytes);
    if (m->input.uses_tma)
        source_map(e, &m->input, producer);
    for (TileSource *weights = m->weights; weights < m->weights + m->matmuls.count; weights++) {
        source_place(weights, sizes, &m->pipeline.stage_bytes);
        weights->is_streamed = !m->is_resident && source_is_constant(e->kernel, weights);
        source_map(e, weights, producer);
    }
    m->pipeline.stages = count_stages(m, target, sizes[ROLE_K]);
    m->inbox = m->pipeline.memory =
        gpu_shared(e, m->pipeline.stages * m->pipeline.stage_bytes, SWIZZLE_PERIOD);
    if (m->splits > 1) {
        m->inbox = gpu_shared(e, inbox_bytes(m), VECTOR_BYTES);
        m->mailbox = mailbox_open(e, m->matmuls.count * m->rows * COLUMNS * WORD_BYTES);
    }
    pipelines_start(e, (Pipeline *[]){&m->pipeline}, 1);
}

/* The threads are the consumer's, then the finishers, and then the producer's warp. */
static void run_roles(const Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int producer = WGMMA.threads + m->finishers;
    Value first = gen_opi(g, OP_MUL, gpu_uniform_warp(g), warp_size(g));
    GEN_IF (g, gen_opi(g, OP_EQ, gpu_thread(g), producer))
        (m->is_resident ? produce_resident : produce)(m);
    GEN_IF (g, gen_opi(g, OP_LT, first, WGMMA.threads)) {
        consume(m, emit_leaf(e, gpu_thread(g), expr_int(e->ctx, WGMMA.threads)));
        gen_else(g);
        GEN_IF (g, gen_opi(g, OP_LT, first, producer))
            finish(m, emit_leaf(e, gen_opi(g, OP_SUB, gpu_thread(g), WGMMA.threads),
                                expr_int(e->ctx, m->finishers)));
    }
}

static void lower_rows(Lowering *lowering, Gemm m, int rows, Expr serves)
{
    Context *ctx = lowering->ctx;
    m.rows = rows;
    int vectors = own_rows(&m) * COLUMNS / MOST_WIDTH;
    m.finishers = m.is_resident && vectors > FINISHERS ? vectors : FINISHERS;
    int producer = WGMMA.threads + m.finishers;
    Emitter *e = m.e = launch_begin(lowering, producer + lowering->target.warp_size);
    e->launch->cluster = m.splits;
    e->launch->resident_blocks = m.is_resident ? 1 : RESIDENT_BLOCKS;
    launch_describe(e, "skinny GEMM, %d rows", rows);
    if (m.is_resident)
        launch_describe(e, "resident");
    if (!m.input.uses_tma)
        launch_describe(e, "gathered rows");
    if (dtype_is_storage(m.input.tile.dtype))
        launch_describe(e, "fp8");
    if (m.splits > 1)
        launch_describe(e, "split-K by %d", m.splits);
    m.scheduler =
        (Scheduler){e,
                    {[ROLE_ROW] = rows, [ROLE_COLUMN] = COLUMNS, [ROLE_K] = choose_k_tile(&m, lowering)},
                    ROLE_ROW,
                    ROLE_COLUMN,
                    .splits = expr_int(ctx, m.splits)};
    allocate(&m, producer);
    scheduler_begin(&m.scheduler);
    m.origin = m.is_resident ? scheduler_origin(&m.scheduler, m.scheduler.first_job)
                             : origin_at(e, point_origin(e), ROLE_COLUMN, m.scheduler.first_job, COLUMNS);
    run_roles(&m);
    Expr tiles = m.is_resident ? m.scheduler.jobs : tile_count(ctx, e->kernel, ROLE_COLUMN, COLUMNS);
    /* An SM with two long blocks would end last. It still has room for a block of the kernel before or after.
     */
    if (!m.is_resident && m.splits == 1 && tiles->max <= lowering->target.sm_count)
        gpu_limit_occupancy(e, 1);
    launch_end(e, expr_mul(ctx, serves, expr_scale(ctx, tiles, m.splits)));
}

static bool describe_input(const Lowering *lowering, Scalar input, TileSource *source)
{
    if (source_by_tma(lowering, input, ROLE_ROW, ROLE_K, source))
        return !source->view.is_transposed;
    Scalar load = matrix_gather(lowering->ctx, input, kernel_var(lowering->ctx, lowering->kernel, ROLE_K));
    *source = source_by_threads(input, (SharedTile){input->dtype, ROLE_K, ROLE_ROW, .is_swizzled = true});
    return load && !load->index->has_value;
}

static bool describe(const Lowering *lowering, Gemm *m)
{
    const Kernel *kernel = lowering->kernel;
    const Expr *extents = kernel->extents;
    m->matmuls = kernel_find(lowering->ctx, kernel, SCALAR_MATMUL);
    if (!expr_is(extents[ROLE_BATCH], 1))
        return false;
    VEC_EACH (store, kernel->stores)
        if (store->partial_rows)
            return false;
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_REDUCE && (*s)->number > COLUMNS)
            return false;
    Scalar input = m->matmuls.items[0]->operands[0];
    if (input->dtype == DTYPE_F32 || !describe_input(lowering, input, &m->input))
        return false;
    for (int i = 0; i < m->matmuls.count; i++)
        if (matmul_is_ranged(m->matmuls.items[i]) || m->matmuls.items[i]->operands[0] != input ||
            !source_by_tma(lowering, m->matmuls.items[i]->operands[1], ROLE_COLUMN, ROLE_K, &m->weights[i]))
            return false;
    return true;
}

/* The finishers' stores run along the columns. */
static ResidentTiling resident_tiling(const Lowering *lowering, const Gemm *m)
{
    const Expr *extents = lowering->kernel->extents;
    if (!dtype_is_half(m->input.tile.dtype) || m->matmuls.items[0]->flag ||
        stores_favour_rows(lowering->ctx, lowering->kernel))
        return (ResidentTiling){0};
    return (m->input.uses_tma ? matmul_resident_tiling : patches_resident_tiling)(
        &lowering->target, extents[ROLE_ROW], extents[ROLE_COLUMN], extents[ROLE_K], m->matmuls.count);
}

/* There is up to a block for each SM. */
static int choose_splits(const Lowering *lowering)
{
    const Kernel *kernel = lowering->kernel;
    int64_t tiles = tile_count(lowering->ctx, kernel, ROLE_COLUMN, COLUMNS)->max;
    int splits = 1;
    while (2 * splits <= lowering->target.max_cluster && 2 * splits <= MAX_SPLITS &&
           tiles <= lowering->target.sm_count / (2 * splits) &&
           2 * splits * LEAST_SPLIT_K <= kernel->extents[ROLE_K]->min)
        splits *= 2;
    return splits;
}

/* Adds the launches that stream their weights, and returns the most rows that they take. */
static int lower_streaming(Lowering *lowering, Gemm m, Expr serves)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    Expr rows = extents[ROLE_ROW];
    if (!m.input.uses_tma ||
        !matmul_is_skinny(&lowering->target, rows, expr_scale(ctx, extents[ROLE_COLUMN], m.matmuls.count),
                          extents[ROLE_K]))
        return 0;
    m.splits = choose_splits(lowering);
    int most =
            power_of_2_within(rows->max, 2 * m.splits > LEAST_ROWS ? 2 * m.splits : LEAST_ROWS, SKINNY_ROWS),
        done = 0;
    for (int tile = most > FEW_ROWS && rows->min <= FEW_ROWS ? FEW_ROWS : most; done < most; tile = most) {
        Expr fits = expr_mul(ctx, expr_less(ctx, expr_int(ctx, done), rows),
                             expr_less_equal(ctx, rows, expr_int(ctx, tile)));
        lower_rows(lowering, m, tile, expr_mul(ctx, serves, fits));
        done = tile;
    }
    return most;
}

int gpu_skinny_matmul(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    Expr rows = lowering->kernel->extents[ROLE_ROW];
    Gemm m = {0};
    if (!describe(lowering, &m))
        return 0;
    ResidentTiling tiling = resident_tiling(lowering, &m);
    int done = tiling.rows && expr_is_constant(rows) ? 0 : lower_streaming(lowering, m, serves);
    if (!tiling.rows)
        return done;
    m.is_resident = true;
    m.splits = tiling.splits;
    Expr fits = expr_mul(ctx, expr_less(ctx, expr_int(ctx, done), rows),
                         expr_less_equal(ctx, rows, expr_int(ctx, tiling.most_rows)));
    lower_rows(lowering, m, tiling.rows, expr_mul(ctx, serves, fits));
    return tiling.most_rows;
}
