/* Hopper's GEMM of 16-bit floats, fp8 and f32: persistent and warp-specialized, as CUTLASS's are.
 *
 *   producer                                    consumer (one or two warpgroups)
 *   for each work tile:                         for each work tile:
 *       for each k-tile:                            for each k-tile:
 *           acquire a stage                             wait for a stage
 *           load A and B into it                        acc += A * B, by wgmma
 *                                                       release the stage before
 *                                                   combine acc with any other splits of K
 *                                                   run each warp's epilogue
 *
 * The producer is one thread that drives TMA, or a warpgroup where it gathers a convolution's patches or
 * splits f32s. Two consumers either share each tile (cooperative), or have tiles of their own, so that one
 * runs its epilogue while the other multiplies (ping-pong). sm90_cost.h describes the schedules and chooses
 * among them. A matmul that promotes has the mainloop of tile/promotion.h, and one of f32 that may not round
 * to TF32 that of tile/bf16x6.h. */
#include "backend/gpu/matmul/sm90.h"

#include "backend/emit/reindex.h"
#include "backend/emit/split.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/matmul/side_work.h"
#include "backend/gpu/matmul/sm90_choice.h"
#include "backend/gpu/tile/bf16x6.h"
#include "backend/gpu/tile/stream_k.h"
#include "ir/plan/matmul_limits.h"

/* These are the registers of a thread. Two consumers and a producing warpgroup start with EVEN_REGISTERS. */
enum {
    EVEN_REGISTERS = 168,
    WORKING_REGISTERS = 52,   /* besides acc; the rest may hold the epilogue's early loads */
    PLAIN_ACC_REGISTERS = 64, /* past which consumers need the producer's registers */
    PRODUCER_REGISTERS = 24,
    CONSUMER_REGISTERS = 240,
    GATHERER_REGISTERS = 88
};

/* These arrange for operands to meet in the L2 cache. */
enum {
    GROUP_ROWS = 2048,      /* GROUP_M, in rows */
    SHORT_GROUP_ROWS = 512, /* where B has at most SMALL_ELEMENTS, and so stays there whole */
    SMALL_ELEMENTS = 1 << 22,
    CACHED_ELEMENTS = 24 << 20, /* a larger operand is not worth a place there */
    STREAMED_ROWS = 256,
    STREAMED_COLUMNS = 1024,
    /* The epilogue's loads are prefetched this many k-tiles before the end. Sooner, they delay the operands.
     */
    PREFETCH_K_TILES = 2
};

enum { FIRST_PINGPONG_BARRIER = 1 };

/* The consumers */

static bool is_cooperative(const Gemm *m)
{
    return m->shape.consumers > 1 && !m->shape.pingpong;
}

static MmaOperand own_rows(const Gemm *m, int matmul, Value stage)
{
    MmaOperand a = source_operand(m->e->g, &m->sources[m->a[matmul]], stage);
    return is_cooperative(m)
               ? mma_operand_moved(m->e->g, a, ROLE_ROW, m->warpgroup, m->shape.m_tiles * WGMMA.m)
               : a;
}

static void multiply_stage(const Gemm *m, Value stage, Value accumulates)
{
    Gen *g = m->e->g;
    wgmma_fence(g);
    for (int i = 0; i < m->matmuls.count; i++) {
        MmaOperand a = own_rows(m, i, stage);
        tile_mma(m->e, &WGMMA, &m->acc[i], a, source_operand(g, &m->sources[m->b[i]], stage),
                 m->scheduler.sizes[ROLE_K], accumulates);
    }
    wgmma_commit(g);
}

static void clear_acc(const Gemm *m)
{
    for (int i = 0; i < m->matmuls.count; i++)
        wgmma_clear(m->e->g, &m->acc[i]);
}

/* Gives this warp's first row in a tile. */
static Expr warp_row(const Gemm *m)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    int warps = warpgroup_warps(&e->g->target);
    Expr warp = emit_leaf(e, gen_opi(e->g, OP_UREM, m->warp, warps), expr_int(ctx, warps));
    Expr group = emit_leaf(e, m->warpgroup, expr_int(ctx, is_cooperative(m) ? m->shape.consumers : 1));
    return expr_add(ctx, expr_scale(ctx, warp, WGMMA.m / warps),
                    expr_scale(ctx, group, m->shape.m_tiles * WGMMA.m));
}

/* Gives the first point of this warp's accumulators. */
static Point acc_origin(const Gemm *m, Value job)
{
    Expr row = warp_row(m);
    Point origin = scheduler_origin(&m->scheduler, job);
    origin.at[ROLE_ROW] = expr_add(m->e->ctx, origin.at[ROLE_ROW], row);
    return origin;
}

/* After it has issued the wgmmas of one stage, it waits for those of the stage before, and releases that. */
static void accumulate_stage(const Gemm *m, Value iteration, Value first)
{
    Gen *g = m->e->g;
    Value is_later = gen_op(g, OP_NE, iteration, first);
    pipeline_wait(m->e, &m->pipeline, iteration);
    multiply_stage(m, pipeline_stage(g, &m->pipeline, iteration), is_later);
    wgmma_wait(g, 1);
    GEN_IF (g, is_later)
        pipeline_release(g, &m->pipeline, gen_opi(g, OP_SUB, iteration, 1));
}

static void promote_stage(const Gemm *m, const PromotedTile *tile, Value iteration, Value k_tile)
{
    Gen *g = m->e->g;
    Value stage = pipeline_stage(g, &m->pipeline, iteration);
    MmaOperand a[MAX_MATMULS], b[MAX_MATMULS];
    for (int i = 0; i < m->matmuls.count; i++) {
        a[i] = own_rows(m, i, stage);
        b[i] = source_operand(g, &m->sources[m->b[i]], stage);
    }
    promotion_step(tile, a, b, iteration, k_tile);
}

static void accumulate_bf16x6(const Gemm *m, Value iteration)
{
    Gen *g = m->e->g;
    Value stage = pipeline_stage(g, &m->pipeline, iteration);
    MmaOperand a = source_operand(g, &m->sources[m->a[0]], stage),
               b = source_operand(g, &m->sources[m->b[0]], stage);
    RegTile product =
        bf16x6_multiply_stage(m->e, m->acc, &m->pipeline, &m->planes, iteration, a, warp_row(m), b);
    reg_tile_add(g, m->acc, &product);
}

/* `first` is an iteration of the pipeline. In ping-pong, named barriers hand the tensor cores from tile to
 * tile. `epilogue_origin` is the origin of the epilogue that follows at once, or NULL. */
static void mainloop(const Gemm *m, Value number, Value first, WorkTile work, const Point *epilogue_origin)
{
    Gen *g = m->e->g;
    clear_acc(m);
    bool promotes = m->promotion.columns;
    PromotedTile promoted =
        promotes ? promotion_begin(&m->promotion, acc_origin(m, work.job), work.first_k) : (PromotedTile){0};
    if (m->shape.pingpong)
        GEN_IF (g, gen_opi(g, OP_GT, number, 0))
            gpu_barrier(g, gen_opi(g, OP_ADD, m->warpgroup, FIRST_PINGPONG_BARRIER), 2 * WGMMA.threads);
    Value end = gen_add(g, first, work.k_count),
          prefetch_iteration = gen_op(g, OP_MAX, first, gen_opi(g, OP_SUB, end, PREFETCH_K_TILES));
    GEN_FOR (g, iteration, first, end, gen_int(g, 1)) {
        if (promotes)
            promote_stage(m, &promoted, iteration, gen_add(g, work.first_k, gen_sub(g, iteration, first)));
        else if (m->is_bf16x6)
            accumulate_bf16x6(m, iteration);
        else
            accumulate_stage(m, iteration, first);
        if (epilogue_origin)
            GEN_IF (g, gen_op(g, OP_EQ, iteration, prefetch_iteration))
                warp_epilogue_prefetch(&m->epilogue, *epilogue_origin);
    }
    if (m->shape.pingpong)
        GEN_IF (g, gen_op(g, OP_LT, gen_opi(g, OP_ADD, number, 1), m->scheduler.job_count))
            gpu_barrier_arrive(g, gen_sub(g, gen_int(g, FIRST_PINGPONG_BARRIER + 1), m->warpgroup),
                               2 * WGMMA.threads);
    if (m->is_bf16x6)
        bf16x6_finish(m->e, m->acc, acc_origin(m, work.job), m->matmuls.items[0], work.first_k, work.k_count);
    if (promotes || m->is_bf16x6)
        return;
    wgmma_wait(g, 0);
    for (int i = 0; i < m->matmuls.count; i++)
        reg_tile_pin(g, &m->acc[i]);
    GEN_IF (g, m->scheduler.ranged ? gen_op(g, OP_NE, first, end) : ALWAYS)
        pipeline_release(g, &m->pipeline, gen_opi(g, OP_SUB, end, 1));
}

/* Gives the first point that this warp stores. With split-K, a block stores only its share of the columns. */
static Point warp_origin(const Gemm *m, Value job)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    int splits = m->shape.split_k;
    Expr column =
        expr_scale(ctx, emit_leaf(e, m->scheduler.split, expr_int(ctx, splits)), m->shape.columns / splits);
    Point origin = acc_origin(m, job);
    origin.at[ROLE_COLUMN] = expr_add(ctx, origin.at[ROLE_COLUMN], column);
    return origin;
}

/* Each thread sends every block of the cluster that block's share of its columns, and sums what it is sent.
 */
static void combine_split_k(const Gemm *m, RegTile *totals)
{
    Gen *g = m->e->g;
    const RegTile *shape = &m->epilogue.shape;
    int share = reg_tile_flat(*shape).count, round_bytes = m->shape.consumers * WGMMA.threads * VECTOR_BYTES;
    Value own = gen_opi(g, OP_MUL, gpu_thread(g), VECTOR_BYTES);
    for (int i = 0; i < m->matmuls.count; i++) {
        RegTile acc = reg_tile_flat(m->acc[i]);
        for (int vector = 0; vector < acc.count; vector++) {
            SharedPlace place = {own, (i * share + vector % share) * round_bytes, gen_int(g, vector / share)};
            split_k_put(&m->parts, m->scheduler.split, place, reg_tile_get(g, &acc, vector));
        }
    }
    split_k_arrive(&m->parts, NULL, NULL);
    for (int i = 0; i < m->matmuls.count; i++) {
        totals[i] = reg_tile_new(g, shape->layout, shape->thread, ROLE_ROW, ROLE_COLUMN, DTYPE_F32);
        RegTile total = reg_tile_flat(totals[i]);
        for (int vector = 0; vector < share; vector++) {
            SharedPlace place = {own, (i * share + vector) * round_bytes, NULL};
            reg_tile_set(g, &total, vector,
                         split_k_sum(&m->parts, place, (VectorType){ELEMENT_F32, VECTOR_WORDS}));
        }
    }
}

/* Gives the pipeline's iteration at which a work tile starts. Where tiles differ in length, `passed` counts
 * the k-tiles of those before it, the other consumer's included. */
static Value first_iteration(const Gemm *m, Variable passed, Value number, WorkTile work)
{
    Gen *g = m->e->g;
    if (!m->scheduler.ranged)
        return gen_mul(g, number, work.k_count);
    if (m->shape.pingpong)
        GEN_IF (g, gen_opi(g, OP_GT, number, 0)) {
            WorkTile other = scheduler_work(&m->scheduler, gen_opi(g, OP_SUB, number, 1));
            gen_set(g, passed, gen_add(g, gen_get(g, passed), other.k_count));
        }
    Value first = gen_get(g, passed);
    gen_set(g, passed, gen_add(g, first, work.k_count));
    return first;
}

static void consume_tiles(const Gemm *m)
{
    Gen *g = m->e->g;
    bool pingpong = m->shape.pingpong;
    Variable passed = gen_variable(g, "passed", gen_int(g, 0));
    GEN_FOR (g, number, pingpong ? m->warpgroup : gen_int(g, 0), m->scheduler.job_count,
             gen_int(g, pingpong ? 2 : 1)) {
        WorkTile work = scheduler_work(&m->scheduler, number);
        Point origin = warp_origin(m, work.job);
        WarpEpilogue early = m->epilogue;
        early.spare_words -= promotion_registers(&m->promotion);
        warp_epilogue_preload(&early, origin);
        mainloop(m, number, first_iteration(m, passed, number, work), work, &origin);
        RegTile totals[MAX_MATMULS];
        if (m->shape.split_k > 1)
            combine_split_k(m, totals);
        warp_epilogue_run(&m->epilogue, origin, m->shape.split_k > 1 ? totals : m->acc);
    }
}

/* Returns whether the warp is an owner that still holds its accumulators, with all its peers' in memory. */
static Value multiply_stream_k(const Gemm *m, const StreamK *stream_k)
{
    Gen *g = m->e->g;
    Variable iterations = gen_variable(g, "iterations", gen_int(g, 0)),
             holds = gen_variable(g, "holds", gen_integer(g, ELEMENT_I1, 0));
    GEN_FOR (g, number, gen_int(g, 0), m->scheduler.job_count, gen_int(g, 1)) {
        WorkTile work = scheduler_work(&m->scheduler, number);
        Value first = gen_get(g, iterations);
        gen_set(g, iterations, gen_add(g, first, work.k_count));
        mainloop(m, number, first, work, NULL);
        GEN_IF (g, gen_not(g, m->scheduler.is_peer)) {
            warp_epilogue_prefetch(&m->epilogue, warp_origin(m, work.job));
            gen_set(g, holds, stream_k_await(stream_k, work.job));
        }
        GEN_IF (g, gen_not(g, gen_get(g, holds)))
            stream_k_give(stream_k, work.job);
    }
    return gen_get(g, holds);
}

/* After all its mainloops, a warp announces the parts that it has left in memory, a job for each lane at a
 * time, and finishes each tile for which it came last. An owner that holds its accumulators has one job, and
 * finishes it unannounced. */
static void consume_stream_k(const Gemm *m)
{
    Gen *g = m->e->g;
    StreamK stream_k = stream_k_begin(&m->scheduler, m->acc, m->matmuls.count, consumer_warps(m));
    Value holds = multiply_stream_k(m, &stream_k);
    Variable finishes = gen_variable(g, "finishes", gen_int(g, 1)); /* a bit for each lane's job */
    GEN_FOR (g, number, gen_int(g, 0), m->scheduler.job_count, gen_int(g, 1)) {
        Value bit = gen_opi(g, OP_UREM, number, warp_size(g)), is_first = gen_is_zero(g, bit);
        GEN_IF (g, gen_both(g, is_first, gen_not(g, holds)))
            gen_set(g, finishes, stream_k_announce(&stream_k, number));
        GEN_IF (g,
                gen_opi(g, OP_NE, gen_opi(g, OP_AND, gen_op(g, OP_USHR, gen_get(g, finishes), bit), 1), 0)) {
            Value job = scheduler_work(&m->scheduler, number).job;
            stream_k_take(&stream_k, job, holds);
            warp_epilogue_run(&m->epilogue, warp_origin(m, job), m->acc);
        }
        clear_acc(m);
    }
}

static void consume(Gemm *m)
{
    Gen *g = m->e->g;
    MatmulShape shape = m->shape;
    Expr lane = emit_leaf(m->e, gpu_lane(g), expr_int(m->e->ctx, warp_size(g)));
    m->warpgroup = gen_opi(g, OP_UDIV, m->warp, warpgroup_warps(&g->target));
    for (int i = 0; i < m->matmuls.count; i++)
        m->acc[i] = reg_tile_new(g, accumulator_layout(&WGMMA, shape.m_tiles, shape.columns), lane, ROLE_ROW,
                                 ROLE_COLUMN, DTYPE_F32);
    m->epilogue.shape = (RegTile){accumulator_layout(&WGMMA, shape.m_tiles, shape.columns / shape.split_k),
                                  lane,
                                  ROLE_ROW,
                                  ROLE_COLUMN,
                                  DTYPE_F32,
                                  m->acc->count / shape.split_k,
                                  NULL};
    if (m->promotion.columns)
        promotion_allocate(&m->promotion, m->e, &m->pipeline, m->matmuls, m->acc);
    gpu_grid_dependency_wait(m->e);
    (shape.stream_k ? consume_stream_k : consume_tiles)(m);
}

/* The launch */

static int acc_registers(const Gemm *m)
{
    return (m->matmuls.count + m->is_bf16x6) * m->shape.m_tiles * m->shape.columns * WGMMA.m / WGMMA.threads;
}

static bool moves_registers(const Gemm *m)
{
    return m->shape.consumers > 1 &&
           acc_registers(m) + promotion_registers(&m->promotion) > PLAIN_ACC_REGISTERS;
}

static int producer_registers(const Gemm *m)
{
    return has_producing_warpgroup(m) ? GATHERER_REGISTERS
           : m->side_work             ? side_work_registers(m->side_work, acc_registers(m))
                                      : PRODUCER_REGISTERS;
}

static int consumer_registers(const Gemm *m)
{
    if (m->shape.consumers > 1 && !moves_registers(m))
        return EVEN_REGISTERS;
    return CONSUMER_REGISTERS - (producer_registers(m) - PRODUCER_REGISTERS) / 2;
}

/* The producer takes one warp of its warpgroup, and the others are free. */
static void work_beside(const Gemm *m)
{
    Gen *g = m->e->g;
    ASSERT(!has_producing_warpgroup(m));
    Value thread = gen_opi(g, OP_SUB, gpu_thread(g), (consumer_warps(m) + 1) * warp_size(g));
    GEN_IF (g, gen_opi(g, OP_GT, m->warp, consumer_warps(m)))
        side_work_run(m->e, m->side_work, producer_registers(m),
                      emit_leaf(m->e, thread, expr_int(m->e->ctx, WGMMA.threads - warp_size(g))));
}

/* Whether the few blocks that want a tile want it together, and the matrix is not worth a place in the L2
 * cache. */
static bool is_streamed(const Kernel *kernel, const TileSource *source)
{
    Scalar load = source_first_load(source);
    Argument argument = kernel->arguments.items[load->number];
    /* The size of a table says nothing of the matrix that a loaded value picks from it. */
    bool is_large = !load->index->has_value && argument.elements->min > CACHED_ELEMENTS;
    bool has_few_users = is_left(source) ? kernel->extents[ROLE_COLUMN]->max <= STREAMED_COLUMNS
                                         : kernel->extents[ROLE_ROW]->max <= STREAMED_ROWS;
    return expr_is(kernel->extents[ROLE_BATCH], 1) && has_few_users && (argument.is_constant || is_large);
}

static void allocate(Gemm *m)
{
    Emitter *e = m->e;
    const MatmulShape *shape = &m->shape;
    int warps = consumer_warps(m);
    m->pipeline =
        (Pipeline){shape->stages, .copies_for_wgmma = m->gathers, .producers = 1 + m->gathers * WGMMA.threads,
                   .consumers = shape->pingpong ? warps / 2 : warps, .multicast = shape->multicast};
    EACH_SOURCE (source, m) {
        source_place(source, m->scheduler.sizes, &m->pipeline.stage_bytes);
        if (m->is_bf16x6 && !is_left(source))
            m->pipeline.stage_bytes = source->offset + bf16x6_bytes(shape->columns);
        if (!source->uses_tma)
            continue;
        source->multicast = is_left(source) ? 1 : shape->multicast;
        source->is_streamed = is_streamed(e->kernel, source);
        source->keeps_bits = m->is_bf16x6;
        source_map(e, source, warps * warp_size(e->g));
    }
    m->pipeline.memory = gpu_shared(e, shape->stages * m->pipeline.stage_bytes, SWIZZLE_PERIOD);
    warp_epilogue_allocate(e, &m->epilogue, warps,
                           consumer_registers(m) - acc_registers(m) - WORKING_REGISTERS);
    if (shape->split_k > 1)
        m->parts =
            split_k_by_mailbox(e, shape->split_k, matmul_acc_bytes(shape, m->matmuls.count) / shape->split_k);
    if (m->is_bf16x6)
        m->planes = bf16x6_pipeline(&e->g->target, &m->pipeline);
    pipelines_start(e, (Pipeline *[]){&m->pipeline, &m->planes}, 1 + m->is_bf16x6);
}

static Scheduler scheduler_for(const Gemm *m, const MatmulProblem *problem)
{
    const MatmulShape *shape = &m->shape;
    const Expr *extents = m->e->kernel->extents;
    int rows = matmul_tile_rows(shape);
    bool is_small = extents[ROLE_COLUMN]->max <= SMALL_ELEMENTS / extents[ROLE_K]->max;
    return (Scheduler){
        m->e,
        {[ROLE_ROW] = rows, [ROLE_COLUMN] = shape->columns, [ROLE_K] = K_TILE_BYTES / problem->element_bytes},
        ROLE_ROW,
        ROLE_COLUMN,
        .group = (is_small ? SHORT_GROUP_ROWS : GROUP_ROWS) / (rows * shape->multicast),
        .is_persistent = shape->split_k == 1,
        .multicast = shape->multicast,
        .splits = expr_int(m->e->ctx, shape->split_k),
        .ranged = kernel_ranged_matmul(m->e->kernel),
        .stream_k = shape->stream_k ? matmul_stream_k(problem, shape) : (StreamKPlan){0}};
}

static void describe_schedule(const Gemm *m)
{
    const MatmulShape *shape = &m->shape;
    const char *sharing = shape->pingpong ? "ping-pong" : "cooperative";
    launch_describe(m->e, "wgmma GEMM, %dx%d tiles, %s", matmul_tile_rows(shape), shape->columns,
                    shape->consumers > 1 ? sharing : "one consumer");
    if (m->sources->tile.dtype == DTYPE_F32)
        launch_describe(m->e, m->is_bf16x6 ? "BF16x6" : "TF32");
    if (dtype_is_storage(m->sources->tile.dtype))
        launch_describe(m->e, "fp8");
    if (m->promotion.columns)
        launch_describe(m->e, matmul_is_scaled(m->matmuls.items[0]) ? "block scales" : "promoted");
    if (shape->multicast > 1)
        launch_describe(m->e, "multicast");
    if (shape->split_k > 1)
        launch_describe(m->e, "split-K by %d", shape->split_k);
    if (shape->stream_k)
        launch_describe(m->e, "stream-K");
    if (m->gathers)
        launch_describe(m->e, "gathered rows");
    if (m->side_work)
        launch_describe(m->e, "side work");
    if (m->epilogue.realigns)
        launch_describe(m->e, "realigned rows");
    if (kernel_ranged_matmul(m->e->kernel))
        launch_describe(m->e, "K from memory");
}

/* Only a whole warpgroup can give its registers away. */
static void lower_shape(Lowering *lowering, const void *described, const MatmulProblem *problem,
                        MatmulShape shape, Expr applies)
{
    Gemm m = *(const Gemm *)described;
    m.shape = shape;
    m.promotion.columns = matmul_scratch_columns(problem, &shape);
    int producers = moves_registers(&m) || has_producing_warpgroup(&m) || m.side_work
                        ? WGMMA.threads
                        : lowering->target.warp_size;
    Emitter *e = m.e = launch_begin(lowering, shape.consumers * WGMMA.threads + producers);
    Gen *g = e->g;
    e->launch->cluster = shape.multicast * shape.split_k;
    e->launch->resident_blocks = 1;
    describe_schedule(&m);
    m.scheduler = scheduler_for(&m, problem);
    allocate(&m);
    Expr blocks = scheduler_begin(&m.scheduler);
    m.warp = gpu_uniform_warp(g);
    ASSERT((shape.consumers * consumer_registers(&m) + producer_registers(&m)) * WGMMA.threads <=
           g->target.sm_registers);
    GEN_IF (g, gen_opi(g, OP_GE, m.warp, consumer_warps(&m))) {
        if (moves_registers(&m))
            gpu_do(g, GPU_YIELD_REGISTERS, VALUES(gen_int(g, producer_registers(&m))));
        sm90_gemm_produce(&m);
        if (m.side_work)
            work_beside(&m);
        gen_else(g);
        if (moves_registers(&m))
            gpu_do(g, GPU_TAKE_REGISTERS, VALUES(gen_int(g, consumer_registers(&m))));
        consume(&m);
    }
    launch_end(e, expr_mul(lowering->ctx, expr_mul(lowering->ctx, m.serves, applies), blocks));
}

/* Returns the number of the operand's source. What TMA can't describe is gathered. */
static int add_source(const Lowering *lowering, Gemm *m, Scalar operand, Role outer)
{
    EACH_SOURCE (known, m)
        if (known->scalar == operand && is_left(known) == (outer == ROLE_ROW))
            return (int)(known - m->sources);
    TileSource *source = &m->sources[m->source_count];
    if (!source_by_tma(lowering, operand, outer, ROLE_K, source)) {
        bool is_k_major =
            matrix_gather(lowering->ctx, operand, kernel_var(lowering->ctx, lowering->kernel, ROLE_K));
        *source = source_by_threads(operand, (SharedTile){operand->dtype, is_k_major ? ROLE_K : outer,
                                                          is_k_major ? outer : ROLE_K, .is_swizzled = true});
        m->gathers = true;
    }
    return m->source_count++;
}

static Gemm describe(const Lowering *lowering)
{
    Gemm m = {.matmuls = kernel_find(lowering->ctx, lowering->kernel, SCALAR_MATMUL)};
    for (int i = 0; i < m.matmuls.count; i++) {
        m.a[i] = add_source(lowering, &m, m.matmuls.items[i]->operands[0], ROLE_ROW);
        m.b[i] = add_source(lowering, &m, m.matmuls.items[i]->operands[1], ROLE_COLUMN);
    }
    m.is_bf16x6 = kernel_is_bf16x6(&lowering->target, lowering->kernel);
    m.epilogue = warp_epilogue_plan(lowering->ctx, lowering->kernel, m.matmuls);
    return m;
}

/* The epilogue is fast only if its stores run along the columns, so the kernel may compute the transpose. */
void gpu_sm90_matmul(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    const Kernel *side_work = lowering_take_side_work(lowering);
    Gemm m = describe(lowering);
    m.epilogue.column_partials = lowering_take_column_partials(lowering);
    if (!m.epilogue.row_partials.count && !m.epilogue.column_partials.count && !m.epilogue.has_totals &&
        stores_favour_rows(ctx, lowering->kernel)) {
        const Kernel *transposed = kernel_transposed(ctx, lowering->kernel);
        if (kernel_takes_wgmma(ctx, &lowering->target, transposed) == serves) {
            lowering->kernel = transposed;
            m = describe(lowering);
        }
    }
    warp_epilogue_try_realigning(ctx, lowering->kernel, &m.epilogue);
    m.serves = serves;
    m.side_work = side_work;
    matmul_choose(lowering, matmul_problem(lowering, m.sources, m.source_count, &m.epilogue), lower_shape,
                  &m);
}
