/* Hopper's GEMM of many rows and quantized weights: persistent and warp-specialized, as Machete is. A
 * consumer warpgroup computes the transpose, with 64 outputs as A from registers and up to 256 rows as B.
 * Each warp fetches its own codes, so the weights reach shared memory only packed.
 *
 *   producer (a thread)               consumer (two or three warpgroups)
 *   for each tile:                    for each tile:
 *       for each k-tile:                  for each span:
 *           acquire a stage                   read its codes, and start to load a later span's
 *           load the input by TMA             for each half of a k-tile:
 *                                                 dequantize it while the half before is multiplied
 *                                         start to load the next tile's first spans
 *                                         transpose the results through the staging, and run the epilogue */
#include <math.h>

#include "backend/gpu/matmul/quantized.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/transposed_epilogue.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    K_TILE = 64,
    HALF_FRAGMENTS = K_TILE / FRAGMENT_K / 2,
    WEIGHT_STAGES = 4,
    MAX_STAGES = 8,
    BARRIER_BYTES = 2 * MAX_STAGES * MBARRIER_BYTES,
    GROUP_ROWS = 2048, /* GROUP_M, in rows */
    FIRST_BARRIER = 1,
    TOTALS_K_TILES = 6, /* Consumers join their row totals this far apart, so that one always multiplies. */

    /* These are the registers of a thread. With more than PLAIN_ROWS, consumers take the producer's. */
    PLAIN_ROWS = 128,
    PRODUCER_REGISTERS = 24,
    CONSUMER_REGISTERS = 240
};

typedef struct {
    Emitter *e;
    ScalarList matmuls;
    const QuantizedWeights *weights;
    bool depends_on_data;
    PersistentShape shape;
    TileSource input;
    Scheduler scheduler; /* its k-tiles are spans */
    Pipeline pipeline, codes;
    TransposedEpilogue epilogue;
    Value warp, warpgroup;
    RegTile acc; /* its rows are the kernel's columns */
} Gemm;

static int consumer_warps(const Gemm *m)
{
    return m->shape.consumers * warpgroup_warps(&m->e->g->target);
}

static int k_tiles_in_span(const Gemm *m)
{
    return span_inputs(m->weights->bits) / K_TILE;
}

static Point tile_origin(const Gemm *m, Value number)
{
    return scheduler_origin(&m->scheduler, scheduler_work(&m->scheduler, number).job);
}

/* The producer */

static void produce(const Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    gpu_grid_dependency_wait(e);
    Variable iterations = gen_variable(g, "iterations", gen_int(g, 0));
    GEN_FOR (g, number, gen_int(g, 0), m->scheduler.job_count, gen_int(g, 1)) {
        Point tile = tile_origin(m, number);
        source_resolve(e, &m->input, 1, tile);
        GEN_FOR (g, span, gen_int(g, 0), quantized_spans_of(e, &tile, m->scheduler.k_count), gen_int(g, 1)) {
            Point origin = origin_at(e, tile, ROLE_K, span, m->scheduler.sizes[ROLE_K]);
            for (int i = 0; i < k_tiles_in_span(m); i++) {
                Value iteration = gen_get(g, iterations), stage = pipeline_stage(g, &m->pipeline, iteration);
                gen_set(g, iterations, gen_opi(g, OP_ADD, iteration, 1));
                pipeline_acquire(g, &m->pipeline, iteration);
                pipeline_expect(g, &m->pipeline, iteration, m->pipeline.stage_bytes);
                source_load_by_tma(e, &m->input, stage, origin,
                                   pipeline_full_barrier(g, &m->pipeline, iteration));
                origin.at[ROLE_K] = expr_offset(e->ctx, origin.at[ROLE_K], K_TILE);
            }
        }
    }
}

/* The consumers */

/* A warp's part of a tile. */
typedef struct {
    Point origin; /* of its warpgroup */
    WeightTile weights;
    Value spans;
} Job;

static Job job_at(const Gemm *m, Value number)
{
    Emitter *e = m->e;
    Job job = {.origin = tile_origin(m, number)};
    Expr group = emit_leaf(e, m->warpgroup, expr_int(e->ctx, m->shape.consumers));
    job.origin.at[ROLE_COLUMN] =
        expr_add(e->ctx, job.origin.at[ROLE_COLUMN], expr_scale(e->ctx, group, WGMMA.m / m->matmuls.count));
    job.weights = quantized_weight_tile(e, &m->acc, m->weights, m->matmuls.count, job.origin);
    weight_tile_resolve(e, &job.weights);
    job.spans = quantized_spans_of(e, &job.origin, m->scheduler.k_count);
    return job;
}

static void load_span(const Gemm *m, const Job *job, Value span)
{
    Gen *g = m->e->g;
    GEN_IF (g, gen_op(g, OP_LT, span, job->spans))
        weight_tile_load(m->e, &job->weights, span, pipeline_stage(g, &m->codes, span));
    pipeline_commit(g, &m->codes, span);
}

static void load_first_spans(const Gemm *m, Value number)
{
    Job job = job_at(m, number);
    for (int span = 0; span < m->codes.stages; span++)
        load_span(m, &job, gen_int(m->e->g, span));
}

/* `first` is the span's fragment at which the k-tile starts. When the second half may begin, the k-tile
 * before is done with. */
static void multiply_k_tile(const Gemm *m, const PackedSpan *span, int first, Value iteration, Value is_later)
{
    Gen *g = m->e->g;
    MmaOperand input = source_operand(g, &m->input, pipeline_stage(g, &m->pipeline, iteration));
    for (int half = 0; half < 2; half++) {
        Value fragments[HALF_FRAGMENTS];
        wgmma_wait(g, 1);
        if (half)
            GEN_IF (g, is_later)
                pipeline_release(g, &m->pipeline, gen_opi(g, OP_SUB, iteration, 1));
        else
            pipeline_wait(m->e, &m->pipeline, iteration);
        for (int i = 0; i < HALF_FRAGMENTS; i++)
            dequantize(g, span, first + half * HALF_FRAGMENTS + i, &fragments[i]);
        wgmma_fence(g);
        for (int i = 0; i < HALF_FRAGMENTS; i++) {
            input.first_k = (half * HALF_FRAGMENTS + i) * FRAGMENT_K;
            tile_mma(m->e, &WGMMA, &m->acc, (MmaOperand){.fragment = fragments[i]}, input, FRAGMENT_K, NULL);
        }
        wgmma_commit(g);
    }
}

/* `first` is an iteration of the pipeline. Returns the one that follows the tile's. */
static Value mainloop(const Gemm *m, const Job *job, Value first)
{
    Gen *g = m->e->g;
    int k_tiles = k_tiles_in_span(m);
    Value totals_span =
        gen_opi(g, OP_MIN, gen_opi(g, OP_MUL, m->warpgroup, TOTALS_K_TILES / k_tiles), m->weights->spans - 1);
    wgmma_clear(g, &m->acc);
    GEN_FOR (g, span, gen_int(g, 0), job->spans, gen_int(g, 1)) {
        pipeline_wait(m->e, &m->codes, span);
        PackedSpan packed = weight_tile_read(g, m->weights, pipeline_stage(g, &m->codes, span));
        gpu_warp_sync(g);
        load_span(m, job, gen_opi(g, OP_ADD, span, m->codes.stages));
        GEN_IF (g, gen_op(g, OP_EQ, gen_opi(g, OP_ADD, span, 2), job->spans))
            transposed_epilogue_prefetch(&m->epilogue, job->origin);
        for (int i = 0; i < k_tiles; i++)
            multiply_k_tile(m, &packed, i * K_TILE / FRAGMENT_K,
                            gen_opi(g, OP_ADD, gen_mad(g, span, k_tiles, first), i),
                            i ? ALWAYS : gen_opi(g, OP_GT, span, 0));
        if (m->epilogue.by_row.count)
            GEN_IF (g, gen_op(g, OP_EQ, span, totals_span))
                transposed_epilogue_join_totals(&m->epilogue, job->origin);
    }
    wgmma_wait(g, 0);
    reg_tile_pin(g, &m->acc);
    Value end = gen_mad(g, job->spans, k_tiles, first);
    GEN_IF (g, gen_op(g, OP_NE, end, first))
        pipeline_release(g, &m->pipeline, gen_opi(g, OP_SUB, end, 1));
    return end;
}

/* Starts the epilogue's loads that depend on the output alone, such as those of its scale. */
static void preload(const Gemm *m, const Job *job)
{
    VEC_EACH (staged, m->epilogue.plan.staged)
        for (int half = 0; half < 2; half++)
            emit_invariants(m->e, &job->weights.outputs[half], *staged,
                            ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_COLUMN));
}

static void run_tile(const Gemm *m, Value number, Variable iterations)
{
    Gen *g = m->e->g;
    Job job = job_at(m, number);
    preload(m, &job);
    gen_set(g, iterations, mainloop(m, &job, gen_get(g, iterations)));
    Value next = gen_opi(g, OP_ADD, number, 1);
    GEN_IF (g, gen_op(g, OP_LT, next, m->scheduler.job_count))
        load_first_spans(m, next);
    RegTile results[MAX_MATMULS];
    for (int i = 0; i < m->matmuls.count; i++)
        results[i] = quantized_acc_of(g, &m->acc, m->matmuls, i);
    transposed_epilogue_run(&m->epilogue, job.origin, results);
}

static void consume(Gemm *m)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int warps = warpgroup_warps(&g->target), columns = WGMMA.m / m->matmuls.count;
    Expr thread =
        emit_leaf(e, gen_opi(g, OP_UREM, gpu_thread(g), WGMMA.threads), expr_int(ctx, WGMMA.threads));
    RegLayout layout = accumulator_layout(&WGMMA, 1, m->shape.rows);
    modes_add(layout.threads, (Mode){warps, columns / warps, 0});
    m->warpgroup = gen_opi(g, OP_UDIV, m->warp, warps);
    m->acc = reg_tile_new(g, layout, thread, ROLE_COLUMN, ROLE_ROW, DTYPE_F32);
    m->epilogue.thread = thread;
    m->epilogue.staging =
        gen_mad(g, m->warpgroup, transposed_epilogue_bytes(&m->epilogue), m->epilogue.staging);
    m->epilogue.barrier = gen_opi(g, OP_ADD, m->warpgroup, FIRST_BARRIER);
    m->codes.memory = gen_mad(g, m->warp, m->codes.stages * m->codes.stage_bytes, m->codes.memory);
    if (m->depends_on_data)
        gpu_grid_dependency_wait(e);
    load_first_spans(m, gen_int(g, 0));
    if (!m->depends_on_data)
        gpu_grid_dependency_wait(e);
    Variable iterations = gen_variable(g, "iterations", gen_int(g, 0));
    GEN_FOR (g, number, gen_int(g, 0), m->scheduler.job_count, gen_int(g, 1))
        run_tile(m, number, iterations);
    gpu_do(g, GPU_COPY_WAIT, VALUES(gen_int(g, 0)));
}

/* The launch */

static void allocate(Gemm *m)
{
    Emitter *e = m->e;
    int warps = consumer_warps(m), sizes[ROLE_COUNT] = {[ROLE_ROW] = m->shape.rows, [ROLE_K] = K_TILE};
    m->codes = (Pipeline){WEIGHT_STAGES, weight_slot_bytes(m->weights), .in_flight = WEIGHT_STAGES - 1,
                          .is_warp_private = true};
    m->pipeline = (Pipeline){.producers = 1, .consumers = warps, .multicast = 1};
    source_place(&m->input, sizes, &m->pipeline.stage_bytes);
    source_map(e, &m->input, warps * warp_size(e->g));
    m->epilogue.e = e;
    m->epilogue.rows = m->shape.rows;
    int code_bytes = warps * m->codes.stages * m->codes.stage_bytes,
        staging_bytes = m->shape.consumers * transposed_epilogue_bytes(&m->epilogue);
    int room = e->g->target.block_shared_bytes - code_bytes - staging_bytes - BARRIER_BYTES;
    m->pipeline.stages =
        room / m->pipeline.stage_bytes < MAX_STAGES ? room / m->pipeline.stage_bytes : MAX_STAGES;
    m->pipeline.memory = gpu_shared(e, m->pipeline.stages * m->pipeline.stage_bytes, SWIZZLE_PERIOD);
    m->epilogue.staging = gpu_shared(e, staging_bytes, VECTOR_BYTES);
    m->codes.memory = gpu_shared(e, code_bytes, VECTOR_BYTES);
    pipelines_start(e, (Pipeline *[]){&m->pipeline}, 1);
}

static bool describe(const Lowering *lowering, const QuantizedWeights *weights, Gemm *m)
{
    *m = (Gemm){.matmuls = kernel_find(lowering->ctx, lowering->kernel, SCALAR_MATMUL), .weights = weights};
    return lowering->target.wgmma && weights->planes == 1 && weights->parts == 1 &&
           transposed_epilogue_plan(lowering->ctx, lowering->kernel, m->matmuls, WGMMA.m / m->matmuls.count,
                                    &m->epilogue) &&
           source_by_tma(lowering, weights->input, ROLE_ROW, ROLE_K, &m->input);
}

bool persistent_takes(const Lowering *lowering, const QuantizedWeights *weights)
{
    return describe(lowering, weights, &(Gemm){0});
}

void persistent_lower(Lowering *lowering, const QuantizedWeights *weights, bool depends_on_data,
                      PersistentShape shape, Expr applies)
{
    Gemm m;
    describe(lowering, weights, &m);
    m.depends_on_data = depends_on_data;
    m.shape = shape;
    bool moves_registers = shape.rows > PLAIN_ROWS;
    int consumers = shape.consumers * WGMMA.threads, columns = shape.consumers * WGMMA.m / m.matmuls.count;
    Emitter *e = m.e =
        launch_begin(lowering, consumers + (moves_registers ? WGMMA.threads : lowering->target.warp_size));
    Gen *g = e->g;
    e->launch->resident_blocks = 1;
    launch_describe(e, "persistent quantized GEMM, %dx%d tiles", shape.rows, columns);
    m.scheduler =
        (Scheduler){e,
                    {[ROLE_ROW] = shape.rows, [ROLE_COLUMN] = columns, [ROLE_K] = span_inputs(weights->bits)},
                    ROLE_ROW,
                    ROLE_COLUMN,
                    .group = GROUP_ROWS / shape.rows,
                    .is_persistent = true};
    allocate(&m);
    Expr blocks = scheduler_begin(&m.scheduler);
    m.warp = gpu_uniform_warp(g);
    GEN_IF (g, gen_opi(g, OP_GE, m.warp, consumer_warps(&m))) {
        if (moves_registers)
            gpu_do(g, GPU_YIELD_REGISTERS, VALUES(gen_int(g, PRODUCER_REGISTERS)));
        GEN_IF (g, gen_opi(g, OP_EQ, gpu_thread(g), consumers))
            produce(&m);
        gen_else(g);
        if (moves_registers)
            gpu_do(g, GPU_TAKE_REGISTERS, VALUES(gen_int(g, CONSUMER_REGISTERS)));
        consume(&m);
    }
    launch_end(e, expr_mul(lowering->ctx, applies, blocks));
}

static double count_tiles(const Kernel *kernel, int matmuls, int64_t rows, PersistentShape shape)
{
    int64_t outputs = matmuls * kernel->extents[ROLE_COLUMN]->max;
    return (double)kernel->extents[ROLE_BATCH]->max * (double)ceil_div(rows, shape.rows) *
           (double)ceil_div(outputs, shape.consumers * WGMMA.m);
}

/* A consumer's k-tile takes about as long as DEQUANTIZING_ROWS more rows would. */
PersistentShape persistent_shape(const Lowering *lowering, int matmuls, int64_t rows)
{
    enum { DEQUANTIZING_ROWS = 24, LEAST_ROWS = 64, LEAST_BUSY_PERCENT = 60 };
    static const PersistentShape SHAPES[] = {{256, 2}, {192, 2}, {128, 3}, {128, 2}, {64, 3}, {64, 2}};
    PersistentShape best = {0};
    double least = INFINITY, sms = lowering->target.sm_count;
    for (const PersistentShape *shape = SHAPES; shape < SHAPES + COUNT_OF(SHAPES) && rows >= LEAST_ROWS;
         shape++) {
        double tiles = count_tiles(lowering->kernel, matmuls, rows, *shape);
        double time = ceil(tiles / sms) * shape->consumers * (shape->rows + DEQUANTIZING_ROWS);
        if (time < least && 100 * tiles >= LEAST_BUSY_PERCENT * sms) {
            least = time;
            best = *shape;
        }
    }
    return best;
}
