/* The GEMM of several rows and quantized weights. The tensor cores take only A from registers, where the
 * weights are dequantized, so a block computes the transpose: each warp has a weight tile of outputs, and the
 * rows of the input are B.
 *
 *   start to load the first spans of weights, while earlier kernels still run
 *   for each span of this block's split of K:             # a multistage pipeline
 *       wait for it, and start to load a later one
 *       acc += dequantize(weight tile) * input, by wgmma or mma.sync
 *   store acc in shared memory, and run the block's epilogue, which adds up the splits
 *
 * Data may choose each batch's matrix, as they do an expert's, and leave a batch with nothing to add. On
 * Hopper, many rows go to quantized_sm90.c instead. */
#include <string.h>

#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/matmul/quantized.h"
#include "backend/gpu/tile/block_epilogue.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    LEAST_ROWS = 16,
    SHORT_ROWS = 64,
    SHORT_WARPS = 4,
    TALL_ROWS = 128,
    TALL_WARPS = 8, /* twice as many with wgmma, which leaves the warps more registers */
    TALL_SHARED_BYTES = 200 << 10,
    MAX_SPLITS = 4,
    LEAST_SPLIT_K = 128,
    MAX_STAGES = 8,
    LEAST_STAGES = 3,
    MANY_ROWS = 1 << 20,
    FRAGMENTS_IN_FLIGHT = 2 /* wgmma multiplies them while as many more are dequantized */
};

typedef struct {
    int rows, warps, splits, stages;
    PersistentShape persistent; /* takes the place of the rest, unless it has no rows */
} TileShape;

typedef struct {
    ScalarList matmuls; /* two have half of each weight tile */
    QuantizedWeights weights[2];
    bool depends_on_data; /* for its matrices or its range of K */
    TileShape shape;

    Emitter *e;
    const MmaAtom *atom;
    Scheduler scheduler;
    Pipeline pipeline; /* a stage has the input, and then a slot for each warp */
    TileSource input;
    WeightTile tile;
    Point origin;
    Expr thread;
    RegTile acc; /* its rows are the kernel's columns */
} Gemm;

static int tile_columns(const Gemm *m, int warps)
{
    return warps * WEIGHT_TILE_ROWS / m->matmuls.count;
}

static int stage_bytes(const Gemm *m)
{
    const QuantizedWeights *weights = m->weights;
    int bytes = weights->planes * m->shape.rows * span_inputs(weights->bits) * dtype_bytes(weights->half) +
                m->shape.warps * weight_slot_bytes(weights);
    return (int)ceil_div(bytes, SWIZZLE_PERIOD) * SWIZZLE_PERIOD;
}

static Value own_slot(const Gemm *m, Value stage)
{
    Gen *g = m->e->g;
    Value warp = gen_opi(g, OP_UDIV, gpu_thread(g), warp_size(g));
    return gen_mad(g, warp, weight_slot_bytes(m->weights),
                   gen_opi(g, OP_ADD, stage, source_bytes(&m->input)));
}

static void load_stage(const Gemm *m, Value iteration, int which)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    GEN_IF (g, gen_op(g, OP_LT, iteration, m->scheduler.k_count)) {
        Value span = gen_add(g, m->scheduler.first_k, iteration),
              stage = pipeline_stage(g, &m->pipeline, iteration);
        if (which & LOAD_WEIGHTS)
            weight_tile_load(e, &m->tile, span, own_slot(m, stage));
        if (which & LOAD_INPUTS)
            source_load_by_threads(e, &m->input, stage,
                                   origin_at(e, m->origin, ROLE_K, span, m->scheduler.sizes[ROLE_K]),
                                   m->thread);
    }
    if (which & LOAD_INPUTS)
        pipeline_commit(g, &m->pipeline, iteration);
}

/* The last wgmmas are still running when it returns. */
static void multiply_span(const Gemm *m, const PackedSpan *span, Value stage)
{
    Gen *g = m->e->g;
    bool is_async = m->atom == &WGMMA;
    int together = is_async ? FRAGMENTS_IN_FLIGHT : 1;
    for (int first = 0; first < m->scheduler.sizes[ROLE_K] / FRAGMENT_K; first += together) {
        Value parts[FRAGMENTS_IN_FLIGHT][MAX_WEIGHT_PARTS];
        if (is_async && first)
            wgmma_wait(g, 1);
        for (int i = 0; i < together; i++)
            dequantize(g, span, first + i, parts[i]);
        if (is_async)
            wgmma_fence(g);
        for (int i = 0; i < together * m->weights->parts; i++) {
            int fragment = i % together, part = i / together;
            for (int plane = 0; plane < m->weights->planes - part; plane++) {
                MmaOperand b = source_operand(g, &m->input, stage);
                b.offset = plane * shared_tile_bytes(&m->input.tile);
                b.first_k = (first + fragment) * FRAGMENT_K;
                tile_mma(m->e, m->atom, &m->acc, (MmaOperand){.fragment = parts[fragment][part]}, b,
                         FRAGMENT_K, NULL);
            }
        }
        if (is_async)
            wgmma_commit(g);
    }
}

/* Reads what chooses the batch's matrices, and whether it has any K. */
static void resolve_batch(Gemm *m)
{
    Emitter *e = m->e;
    gpu_grid_dependency_wait(e);
    weight_tile_resolve(e, &m->tile);
    source_resolve(e, &m->input, 1, m->origin);
    m->scheduler.k_count = quantized_spans_of(e, &m->origin, m->scheduler.k_count);
}

/* The next loads start while the wgmmas run, or else before the mma.syncs. */
static void mainloop(const Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int ahead = m->shape.stages - 1;
    GEN_FOR (g, i, gen_int(g, 0), gen_int(g, ahead), gen_int(g, 1))
        load_stage(m, i, LOAD_WEIGHTS);
    if (!m->depends_on_data)
        gpu_grid_dependency_wait(e);
    GEN_FOR (g, i, gen_int(g, 0), gen_int(g, ahead), gen_int(g, 1))
        load_stage(m, i, LOAD_INPUTS);
    GEN_FOR (g, i, gen_int(g, 0), m->scheduler.k_count, gen_int(g, 1)) {
        pipeline_wait(e, &m->pipeline, i);
        Value stage = pipeline_stage(g, &m->pipeline, i);
        PackedSpan span = weight_tile_read(g, m->weights, own_slot(m, stage));
        if (m->atom == &WGMMA)
            multiply_span(m, &span, stage);
        load_stage(m, gen_opi(g, OP_ADD, i, ahead), LOAD_WEIGHTS | LOAD_INPUTS);
        if (m->atom == &WGMMA) {
            wgmma_wait(g, 0);
            reg_tile_pin(g, &m->acc);
        } else {
            multiply_span(m, &span, stage);
        }
    }
    pipeline_drain(e, &m->pipeline, NULL);
}

RegTile quantized_acc_of(Gen *g, const RegTile *acc, ScalarList matmuls, int matmul)
{
    if (matmuls.count == 1)
        return *acc;
    RegLayout layout = acc->layout;
    layout.vectors[0].size = 1;
    RegTile own = reg_tile_new(g, layout, acc->thread, ROLE_COLUMN, ROLE_ROW, DTYPE_F32);
    for (int i = 0; i < own.count; i++)
        reg_tile_set(g, &own, i, reg_tile_get(g, acc, 2 * i + matmul));
    return own;
}

/* Without clusters, each block copies its part from shared memory to the scratch. */
static SplitK parts_in_memory(const Gemm *m, int bytes)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int splits = m->shape.splits;
    Expr tiles = expr_min(e->ctx, m->scheduler.jobs, expr_int(e->ctx, g->target.sm_count));
    SplitK parts = split_k_in_memory(e, expr_scale(e->ctx, tiles, splits), bytes,
                                     gen_opi(g, OP_MUL, m->scheduler.first_job, splits));
    parts.splits = splits;
    gpu_sync(e);
    GEN_FOR (g, vector, gpu_thread(g), gen_int(g, bytes / VECTOR_BYTES), gen_int(g, e->launch->threads)) {
        Value at = gen_opi(g, OP_MUL, vector, VECTOR_BYTES);
        Value sums = gpu_shared_load(g, (VectorType){ELEMENT_F32, VECTOR_WORDS},
                                     gen_add(g, m->pipeline.memory, at), 0);
        split_k_put(&parts, m->scheduler.split, (SharedPlace){.address = at}, sums);
    }
    return parts;
}

static void finish(const Gemm *m, SharedTile tile)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int bytes = shared_tile_bytes(&tile), splits = m->shape.splits;
    for (int i = 0; i < m->matmuls.count; i++) {
        RegTile acc = quantized_acc_of(g, &m->acc, m->matmuls, i);
        reg_tile_store(e, &acc, &tile, gen_opi(g, OP_ADD, m->pipeline.memory, i * bytes));
    }
    BlockEpilogue epilogue = {
        m->matmuls,
        tile,
        bytes,
        VECTOR_WORDS,
        {e, splits > 1 ? SPLIT_IN_CLUSTER : SPLIT_IN_BLOCK, splits, .shared = m->pipeline.memory}};
    if (splits > e->launch->cluster)
        epilogue.parts = parts_in_memory(m, m->matmuls.count * bytes);
    GEN_IF (g, split_k_arrive(&epilogue.parts, m->scheduler.first_job, gen_int(g, splits)))
        block_epilogue_run(&epilogue, m->origin, m->thread, m->scheduler.split);
}

WeightTile quantized_weight_tile(Emitter *e, const RegTile *acc, const QuantizedWeights *weights, int count,
                                 Point origin)
{
    WeightTile tile;
    for (int half = 0; half < 2; half++) {
        tile.weights[half] = &weights[half % count];
        tile.outputs[half] =
            tile_point(e, origin, ROLE_COLUMN, reg_tile_position(e->ctx, acc, count == 1 ? half : 0).row, 1);
    }
    return tile;
}

Value quantized_spans_of(Emitter *e, const Point *origin, Value spans)
{
    Gen *g = e->g;
    Scalar ranged = kernel_ranged_matmul(e->kernel);
    return ranged ? gen_select(g, gen_is_zero(g, matmul_k_limit(e, origin, ranged, 1)), gen_int(g, 0), spans)
                  : spans;
}

static void place_warp(Gemm *m)
{
    Emitter *e = m->e;
    RegLayout layout = accumulator_layout(m->atom, 1, m->shape.rows);
    modes_add(layout.threads, (Mode){m->shape.warps, tile_columns(m, 1), 0});
    m->thread = thread_leaf(e);
    m->origin = scheduler_origin(&m->scheduler, m->scheduler.first_job);
    m->acc = reg_tile_new(e->g, layout, m->thread, ROLE_COLUMN, ROLE_ROW, DTYPE_F32);
    reg_tile_pin(e->g, &m->acc);
    m->tile = quantized_weight_tile(e, &m->acc, m->weights, m->matmuls.count, m->origin);
}

/* Blocks that follow each other share their weights. */
static void lower_shape(Lowering *lowering, Gemm m, TileShape shape, Expr applies)
{
    const Target *target = &lowering->target;
    if (shape.persistent.rows) {
        persistent_lower(lowering, m.weights, m.depends_on_data, shape.persistent, applies);
        return;
    }
    Emitter *e = m.e = launch_begin(lowering, shape.warps * target->warp_size);
    m.shape = shape;
    m.atom = target->wgmma && shape.rows > LEAST_ROWS ? target->wgmma : target->mma;
    e->launch->cluster = shape.splits <= target->max_cluster ? shape.splits : 1;
    e->launch->resident_blocks = shape.warps > SHORT_WARPS ? 1 : 2;
    launch_describe(e, "%s quantized GEMM, %d-row tiles", m.atom->name, shape.rows);
    if (shape.splits > 1)
        launch_describe(e, "split-K by %d", shape.splits);
    m.scheduler = (Scheduler){e,
                              {[ROLE_ROW] = shape.rows,
                               [ROLE_COLUMN] = tile_columns(&m, shape.warps),
                               [ROLE_K] = span_inputs(m.weights->bits)},
                              ROLE_ROW,
                              ROLE_COLUMN,
                              .splits = expr_int(e->ctx, shape.splits)};
    Expr blocks = scheduler_begin(&m.scheduler);
    m.input = source_by_threads(m.weights->input,
                                (SharedTile){m.weights->half, ROLE_K, ROLE_ROW, .is_swizzled = true});
    m.input.planes = m.weights->planes;
    source_place(&m.input, m.scheduler.sizes, &(int){0});
    m.pipeline = (Pipeline){shape.stages, stage_bytes(&m), m.atom == &WGMMA, .in_flight = shape.stages - 2};
    SharedTile acc_tile = block_epilogue_tile(lowering, DTYPE_F32, m.scheduler.sizes);
    int bytes = shape.stages * stage_bytes(&m), acc_bytes = m.matmuls.count * shared_tile_bytes(&acc_tile);
    m.pipeline.memory = gpu_shared(e, bytes > acc_bytes ? bytes : acc_bytes, SWIZZLE_PERIOD);
    place_warp(&m);
    if (m.depends_on_data)
        resolve_batch(&m);
    mainloop(&m);
    finish(&m, acc_tile);
    gpu_limit_occupancy(e, e->launch->resident_blocks);
    launch_end(e, expr_mul(e->ctx, applies, blocks));
}

static int64_t count_tiles(const Lowering *lowering, const Gemm *m, int64_t rows)
{
    int64_t columns = lowering->kernel->extents[ROLE_COLUMN]->constant;
    int64_t batches = lowering->kernel->extents[ROLE_BATCH]->max;
    return (batches < MANY_ROWS ? batches : MANY_ROWS) * ceil_div(rows, m->shape.rows) *
           ceil_div(columns, tile_columns(m, m->shape.warps));
}

/* A tall tile has an SM to itself, if there are about enough of them. Short ones go two to an SM. */
static TileShape choose_shape(const Lowering *lowering, Gemm m, int64_t rows)
{
    const Target *target = &lowering->target;
    TileShape *shape = &m.shape;
    *shape = (TileShape){TALL_ROWS, target->wgmma ? 2 * TALL_WARPS : TALL_WARPS, .splits = 1};
    bool is_tall = rows > SHORT_ROWS && m.weights->planes == 1 &&
                   3 * count_tiles(lowering, &m, rows) >= target->sm_count;
    if (!is_tall)
        *shape = (TileShape){power_of_2_within(rows, LEAST_ROWS, SHORT_ROWS), SHORT_WARPS, .splits = 1};
    int shared = is_tall && target->block_shared_bytes >= TALL_SHARED_BYTES ? TALL_SHARED_BYTES
                                                                            : QUANTIZED_SHARED_BYTES;
    while (LEAST_STAGES * stage_bytes(&m) > shared)
        shape->rows /= 2;
    int64_t room = (is_tall ? 1 : 2) * target->sm_count / count_tiles(lowering, &m, rows);
    while (2 * shape->splits <= MAX_SPLITS && 2 * shape->splits <= room &&
           2 * shape->splits * LEAST_SPLIT_K <= m.weights->spans * span_inputs(m.weights->bits))
        shape->splits *= 2;
    shape->stages = shared / stage_bytes(&m);
    while (shape->stages > MAX_STAGES || shape->stages > ceil_div(m.weights->spans, shape->splits) + 1)
        shape->stages--;
    return *shape;
}

/* Whether a batch sums over all of K or over none. */
static bool is_all_or_nothing(Context *ctx, const Kernel *kernel, Scalar ranged)
{
    Scalar end = ranged->operands[3];
    Expr zero = expr_int(ctx, 0);
    return scalar_as_index(ctx, ranged->operands[2]) == zero && end->kind == SCALAR_APPLY &&
           end->prim == PRIM_WHERE && scalar_as_index(ctx, end->operands[1]) == kernel->extents[ROLE_K] &&
           scalar_as_index(ctx, end->operands[2]) == zero;
}

static bool describe(Context *ctx, const Kernel *kernel, Gemm *m)
{
    m->matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    Scalar ranged = kernel_ranged_matmul(kernel);
    if (!m->matmuls.count || m->matmuls.count > COUNT_OF(m->weights) ||
        kernel->extents[ROLE_BATCH]->max < 1 || (ranged && !is_all_or_nothing(ctx, kernel, ranged)) ||
        !expr_is_constant(kernel->extents[ROLE_COLUMN]))
        return false;
    m->depends_on_data = ranged;
    for (int i = 0; i < m->matmuls.count; i++) {
        const Scalar *factors = m->matmuls.items[i]->operands;
        if (!quantized_match(ctx, kernel, factors[0], factors[1], ROLE_K, &m->weights[i]) ||
            !quantized_alike(&m->weights[i], m->weights) || m->weights[i].input != m->weights->input)
            return false;
        m->depends_on_data |= quantized_is_chosen(&m->weights[i]);
    }
    return true;
}

/* Dynamic rows get a launch for each range of them that wants another shape. */
static void lower_ranges(Lowering *lowering, Gemm m, bool may_persist, Expr serves)
{
    static const int64_t ENDS[] = {LEAST_ROWS, SHORT_ROWS, TALL_ROWS, 256, 512, 1024, INT64_MAX};
    Context *ctx = lowering->ctx;
    Expr rows = lowering->kernel->extents[ROLE_ROW], served = expr_int(ctx, 0);
    TileShape shape = {0};
    for (int64_t i = 0, done = rows->min - 1; done < rows->max; i++) {
        if (ENDS[i] <= done)
            continue;
        int64_t end = ENDS[i] < rows->max ? ENDS[i] : rows->max, most = end < MANY_ROWS ? end : MANY_ROWS;
        TileShape next = {.persistent = may_persist ? persistent_shape(lowering, m.matmuls.count, most)
                                                    : (PersistentShape){0}};
        next = next.persistent.rows ? next : choose_shape(lowering, m, most);
        if (done >= rows->min && memcmp(&next, &shape, sizeof shape) != 0) {
            Expr fits = expr_less_equal(ctx, rows, expr_int(ctx, done));
            lower_shape(lowering, m, shape, expr_mul(ctx, serves, expr_sub(ctx, fits, served)));
            served = fits;
        }
        shape = next;
        done = end;
    }
    lower_shape(lowering, m, shape, expr_mul(ctx, serves, expr_not(ctx, served)));
}

bool gpu_quantized_matmul(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Gemm m = {0};
    if (!describe(ctx, lowering->kernel, &m))
        return false;
    Expr fits = kernel_counts_fit(ctx, lowering->kernel);
    bool may_persist = !expr_is(fits, 0) && persistent_takes(lowering, m.weights);
    lower_ranges(lowering, m, may_persist, may_persist ? fits : expr_int(ctx, 1));
    if (may_persist && !expr_is(fits, 1))
        lower_shape(lowering, m, choose_shape(lowering, m, MANY_ROWS), expr_not(ctx, fits));
    return true;
}
