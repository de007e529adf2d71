/* Flash-decoding on Hopper's TMA and the tensor cores, for up to 16 rows at a time that share 16-bit keys and
 * values. The blocks of a cluster take the steps along the keys in turn (split-KV), and each warp has a
 * softmax of its own over its part of those.
 *
 *   producer (a thread)              consumers (four warps)
 *   for each step of this block:     load Q
 *       acquire a stage              for each step of this block:
 *       load K and V into it             scores = Q * K^T;  probs = f(scores);  acc += probs * V
 *                                    send each block its columns of acc, with the rows' maxima and sums
 *                                    merge what all the warps of the cluster have sent, and store */
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    WARPS = 4,
    THREADS = WARPS * 32,
    LEAST_STAGES = 2,
    MOST_STAGES = 3,
    BARRIER_ROOM = 128,
    TILE_ROWS = 16,
    MMA_GRAIN = 16, /* of the heads and of a warp's keys, for ldmatrix */
    SMALL_HEAD = 64,
    LARGEST_HEAD = 128,
    MAX_SPLITS = 8,
    LONG_KEYS = 4096, /* past which a third of the SMs must have work */
    STATISTICS = 2,   /* a row's max and sum */
    CONSUMER_BARRIER = 1
};

typedef struct {
    Flash flash;
    Attention attention;
    TileSource query, keys, values;
    int sizes[ROLE_COUNT];
    int rows, splits;

    Emitter *e;
    Scheduler scheduler;
    Pipeline pipeline;
    Point origin;
    Value inbox; /* for each row and each warp of the cluster: the statistics, and this block's columns */
    Mailbox mailbox;
} Cta;

static int own_columns(const Cta *b)
{
    return b->sizes[ROLE_COLUMN] / b->splits;
}

static int part_bytes(const Cta *b)
{
    return (STATISTICS + own_columns(b)) * WORD_BYTES;
}

static Point step_origin(const Cta *b, Value step)
{
    return origin_at(b->e, b->origin, ROLE_KEY, step, b->sizes[ROLE_KEY]);
}

/* This block takes `count` steps, which lie `splits` apart. */
typedef struct {
    Value first, count;
} Steps;

static Steps own_steps(const Cta *b)
{
    Gen *g = b->e->g;
    int size = b->sizes[ROLE_KEY];
    KeyRange keys = visible_keys(b->e, b->origin, power_of_2_within(b->rows, 1, TILE_ROWS));
    Value first = gen_add(g, b->scheduler.split, gen_opi(g, OP_UDIV, keys.first, size));
    Value end = gen_opi(g, OP_UDIV, gen_opi(g, OP_ADD, keys.end, size - 1), size);
    return (Steps){first,
                   gen_opi(g, OP_DIV, gen_opi(g, OP_ADD, gen_sub(g, end, first), b->splits - 1), b->splits)};
}

static void produce(const Cta *b)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    gpu_grid_dependency_wait_eagerly(e);
    source_resolve(e, (TileSource[]){b->keys, b->values}, 2, b->origin);
    Steps steps = own_steps(b);
    GEN_IF (g, gen_is_zero(g, gpu_lane(g))) {
        GEN_FOR (g, iteration, gen_int(g, 0), steps.count, gen_int(g, 1)) {
            pipeline_acquire(g, &b->pipeline, iteration);
            pipeline_expect(g, &b->pipeline, iteration, b->pipeline.stage_bytes);
            Point origin = step_origin(b, gen_mad(g, iteration, b->splits, steps.first));
            Value stage = pipeline_stage(g, &b->pipeline, iteration),
                  barrier = pipeline_full_barrier(g, &b->pipeline, iteration);
            source_load_by_tma(e, &b->keys, stage, origin, barrier);
            source_load_by_tma(e, &b->values, stage, origin, barrier);
        }
    }
}

/* With up to eight rows, the tiles leave out the lower half of each atom, which halves the softmax's work. */
static RegLayout layout_for(const Cta *b, int columns)
{
    RegLayout layout = accumulator_layout(&MMA_SYNC, 1, columns);
    layout.vectors[0].size = b->rows > TILE_ROWS / 2 ? 2 : 1;
    return layout;
}

/* Gives the same registers as whole atoms, with zeros for any that the tile leaves out. */
static RegTile whole_atoms(Gen *g, const RegTile *tile)
{
    RegLayout layout = tile->layout;
    if (layout.vectors[0].size > 1)
        return *tile;
    layout.vectors[0].size = 2;
    RegTile whole = reg_tile_new(g, layout, tile->thread, tile->rows, tile->columns, tile->dtype);
    int words = layout.width * dtype_bytes(tile->dtype) / WORD_BYTES;
    for (int i = 0; i < tile->count * words; i++)
        whole.registers[i + i / words * words] = tile->registers[i];
    return whole;
}

static void attend_step(const Cta *b, MmaOperand query, Expr warp, Value stage, Value step)
{
    const Flash *flash = &b->flash;
    Emitter *e = b->e;
    Gen *g = e->g;
    int keys = b->sizes[ROLE_KEY] / WARPS;
    Point origin = step_origin(b, step);
    origin.at[ROLE_KEY] = expr_add(e->ctx, origin.at[ROLE_KEY], expr_scale(e->ctx, warp, keys));
    Value number = emit_index(e, warp);
    reg_tile_fill(g, flash->scores, gen_f32(g, 0));
    RegTile scores = whole_atoms(g, flash->scores);
    tile_mma(e, &MMA_SYNC, &scores, query,
             mma_operand_moved(g, source_operand(g, &b->keys, stage), ROLE_KEY, number, keys),
             b->sizes[ROLE_K], NULL);
    for (int vector = 0; vector < flash->scores->count && flash_has_score_mod(flash); vector++) {
        Point point = reg_tile_point(e, flash->scores, origin, vector);
        flash_apply_score_mods(flash, vector, &point);
    }
    flash_apply_masks(flash, origin);
    flash_make_probs(flash, origin, NULL);
    RegTile probs = whole_atoms(g, flash->probs), acc = whole_atoms(g, flash->acc);
    tile_mma(e, &MMA_SYNC, &acc, (MmaOperand){.registers = &probs},
             mma_operand_moved(g, source_operand(g, &b->values, stage), ROLE_KEY, number, keys), keys, NULL);
}

static void send(const Cta *b, SharedPlace place, Value pair)
{
    if (b->splits > 1)
        mailbox_send(b->e->g, b->mailbox, place, pair);
    else
        shared_store(b->e->g, (SharedPlace){place.address, place.offset, NULL}, pair);
}

/* The four lanes of a row take turns at sending its statistics to the blocks. */
static void send_row(const Cta *b, int number, Value part)
{
    enum { ROW_LANES = 4 };
    Emitter *e = b->e;
    Gen *g = e->g;
    const RegTile *acc = b->flash.acc;
    Position own = reg_tile_position(e->ctx, acc, reg_tile_row_start(acc, number));
    Expr is_kept = expr_less(e->ctx, own.row, expr_int(e->ctx, b->rows));
    SoftmaxPart softmax = softmax_row(&b->flash.softmax, number);
    Value start =
        gen_mad(g, gen_mad(g, emit_index(e, own.row), WARPS * b->splits, part), part_bytes(b), b->inbox);
    GEN_IF (g, emit_condition(e, is_kept)) {
        GEN_FOR (g, rank, gen_opi(g, OP_UREM, gpu_lane(g), ROW_LANES), gen_int(g, b->splits),
                 gen_int(g, ROW_LANES))
            send(b, (SharedPlace){start, 0, rank},
                 gen_join(g, (Value[]){softmax.max, softmax.sum}, STATISTICS));
        Value address = gen_mad(g, emit_index(e, own.column), WORD_BYTES, start);
        for (int vector = 0, column = 0; vector < acc->count; vector++) {
            if (reg_tile_row(acc, vector) != number)
                continue;
            SharedPlace place = {address, (STATISTICS + column % own_columns(b)) * WORD_BYTES,
                                 gen_int(g, column / own_columns(b))};
            send(b, place, reg_tile_get(g, acc, vector));
            column += MMA_SYNC.n;
        }
    }
}

/* An item is one of this block's columns of one row. */
static void merge_item(const Cta *b, Value item)
{
    Emitter *e = b->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = WARPS * b->splits, columns = own_columns(b);
    Position own = modes_at(ctx, (Mode[MAX_MODES]){{columns, 0, 1}, {b->rows, 1, 0}},
                            emit_leaf(e, item, expr_int(ctx, b->rows * columns)));
    Value start = gen_mad(g, emit_index(e, own.row), count * part_bytes(b), b->inbox);
    Value address = gen_mad(g, emit_index(e, own.column), WORD_BYTES, start);
    SoftmaxPart parts[WARPS * MAX_SPLITS];
    for (int i = 0; i < count; i++) {
        Value pair = gpu_shared_load(g, (VectorType){ELEMENT_F32, STATISTICS}, start, i * part_bytes(b));
        parts[i].max = gen_element(g, pair, 0);
        parts[i].sum = gen_element(g, pair, 1);
        parts[i].acc = gpu_shared_load(g, (VectorType){ELEMENT_F32, 1}, address,
                                       i * part_bytes(b) + STATISTICS * WORD_BYTES);
    }
    SoftmaxPart whole = softmax_merge(g, parts, count);
    Expr first = expr_scale(ctx, emit_leaf(e, b->scheduler.split, expr_int(ctx, b->splits)), columns);
    Point point = tile_point(e, tile_point(e, b->origin, ROLE_ROW, own.row, 1), ROLE_COLUMN,
                             expr_add(ctx, first, own.column), 1);
    Value result = gen_mul(g, whole.acc, softmax_scale(g, &b->attention, whole.sum));
    emit_define(e, &point, b->attention.result,
                emit_convert(g, result, DTYPE_F32, b->attention.result->dtype));
    emit_stores(e, &point, 1, STORES_BY_POINT);
}

static void merge(const Cta *b, Value warp)
{
    Gen *g = b->e->g;
    Value part = gen_mad(g, b->scheduler.split, WARPS, warp);
    for (int row = 0; row < reg_tile_row_count(b->flash.acc); row++)
        send_row(b, row, part);
    if (b->splits > 1)
        mailbox_wait(g, b->mailbox);
    else
        gpu_barrier(g, gen_int(g, CONSUMER_BARRIER), THREADS);
    GEN_FOR (g, item, gpu_thread(g), gen_int(g, b->rows * own_columns(b)), gen_int(g, THREADS))
        merge_item(b, item);
}

static void consume(Cta *b, Value warp)
{
    Emitter *e = b->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Value query = gpu_shared(e, source_bytes(&b->query), VECTOR_BYTES);
    flash_allocate(e, &b->flash, layout_for(b, b->sizes[ROLE_KEY] / WARPS),
                   layout_for(b, b->sizes[ROLE_COLUMN]),
                   emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g))));
    gpu_grid_dependency_wait_eagerly(b->e);
    source_load_by_threads(e, &b->query, query, b->origin,
                           emit_leaf(e, gpu_thread(g), expr_int(ctx, THREADS)));
    gpu_do(g, GPU_COPY_COMMIT, NO_VALUES);
    flash_begin_tile(&b->flash, b->origin);
    Steps steps = own_steps(b);
    gpu_do(g, GPU_COPY_WAIT, VALUES(gen_int(g, 0)));
    gpu_barrier(g, gen_int(g, CONSUMER_BARRIER), THREADS);
    Expr own = emit_leaf(e, warp, expr_int(ctx, WARPS));
    GEN_FOR (g, iteration, gen_int(g, 0), steps.count, gen_int(g, 1)) {
        pipeline_wait(e, &b->pipeline, iteration);
        Value step = gen_mad(g, iteration, b->splits, steps.first),
              stage = pipeline_stage(g, &b->pipeline, iteration);
        attend_step(b, source_operand(g, &b->query, query), own, stage, step);
        gpu_warp_sync(g);
        pipeline_release(g, &b->pipeline, iteration);
    }
    merge(b, warp);
}

static int stages_that_fit(const Lowering *lowering, Cta b, int splits)
{
    int stage_bytes = 0;
    b.splits = splits;
    source_place(&b.query, b.sizes, &(int){0});
    source_place(&b.keys, b.sizes, &stage_bytes);
    source_place(&b.values, b.sizes, &stage_bytes);
    int room = lowering->target.block_shared_bytes - source_bytes(&b.query) -
               b.rows * WARPS * splits * part_bytes(&b) - BARRIER_ROOM;
    return room / stage_bytes < MOST_STAGES ? room / stage_bytes : MOST_STAGES;
}

static void lower_splits(Lowering *lowering, Cta b, int splits, Expr serves)
{
    Context *ctx = lowering->ctx;
    Emitter *e = b.e = launch_begin(lowering, THREADS + lowering->target.warp_size);
    Gen *g = e->g;
    e->launch->cluster = b.splits = splits;
    e->launch->resident_blocks = 2;
    launch_describe(e, "mma.sync flash-decoding");
    if (splits > 1)
        launch_describe(e, "split-KV by %d", splits);
    b.scheduler =
        (Scheduler){e, {[ROLE_ROW] = b.rows}, ROLE_ROW, ROLE_COLUMN, .splits = expr_int(ctx, splits)};
    b.pipeline = (Pipeline){0, .producers = 1, .consumers = WARPS, .multicast = 1};
    source_place(&b.query, b.sizes, &(int){0});
    source_place(&b.keys, b.sizes, &b.pipeline.stage_bytes);
    source_place(&b.values, b.sizes, &b.pipeline.stage_bytes);
    b.keys.is_streamed = b.values.is_streamed = true;
    source_map(e, &b.keys, THREADS);
    source_map(e, &b.values, THREADS);
    b.pipeline.stages = stages_that_fit(lowering, b, splits);
    b.pipeline.memory = gpu_shared(e, b.pipeline.stages * b.pipeline.stage_bytes, SWIZZLE_PERIOD);
    int inbox_bytes = b.rows * WARPS * splits * part_bytes(&b);
    b.inbox = gpu_shared(e, inbox_bytes, VECTOR_BYTES);
    if (splits > 1)
        b.mailbox = mailbox_open(e, inbox_bytes);
    pipelines_start(e, (Pipeline *[]){&b.pipeline}, 1);
    Expr blocks = scheduler_begin(&b.scheduler);
    b.origin = scheduler_origin(&b.scheduler, b.scheduler.first_job);
    Value warp = gpu_uniform_warp(g);
    GEN_IF (g, gen_opi(g, OP_EQ, warp, WARPS)) {
        produce(&b);
        gen_else(g);
        consume(&b, warp);
    }
    /* Pairs of blocks, each on an SM of its own, fit on any GPU at once. Larger clusters may not. */
    if (splits == 2)
        gpu_limit_occupancy(e, 1);
    launch_end(e, expr_mul(ctx, serves, blocks));
}

/* The lines of a tile must be keys, all of one page. */
static bool fetch_by_tma(const Lowering *lowering, const Cta *b, Scalar operand, Role outer, Role k,
                         TileSource *source)
{
    return dtype_is_half(operand->dtype) && source_by_tma(lowering, operand, outer, k, source) &&
           source->tile.across == ROLE_KEY && source->view.page_lines % b->sizes[ROLE_KEY] == 0;
}

static bool describe(const Lowering *lowering, Cta *b)
{
    const Expr *extents = lowering->kernel->extents;
    int64_t head = extents[ROLE_K]->max, columns = extents[ROLE_COLUMN]->max;
    if (!expr_is_multiple(extents[ROLE_K], MMA_GRAIN) || !expr_is_multiple(extents[ROLE_COLUMN], MMA_GRAIN) ||
        head > LARGEST_HEAD || columns > LARGEST_HEAD || extents[ROLE_KEY]->min < 1)
        return false;
    *b = (Cta){
        flash_plan(lowering->ctx, lowering->kernel, false), attention_of(lowering->ctx, lowering->kernel),
        .sizes = {[ROLE_ROW] = TILE_ROWS,
                  [ROLE_COLUMN] = (int)columns,
                  [ROLE_K] = (int)head,
                  [ROLE_KEY] = WARPS * MMA_GRAIN * (head > SMALL_HEAD || columns > SMALL_HEAD ? 1 : 2)},
        .rows = extents[ROLE_ROW]->max < TILE_ROWS ? (int)extents[ROLE_ROW]->max : TILE_ROWS};
    Scalar query = b->attention.query;
    b->query = source_by_threads(query, (SharedTile){query->dtype, ROLE_K, .across = ROLE_ROW});
    return fetch_by_tma(lowering, b, b->attention.key, ROLE_KEY, ROLE_K, &b->keys) &&
           fetch_by_tma(lowering, b, b->attention.value, ROLE_COLUMN, ROLE_KEY, &b->values);
}

/* There is up to a block for each SM. Where the batch is dynamic, each size of cluster gets a launch. */
Expr gpu_sm90_decode_attention(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    const Target *target = &lowering->target;
    Cta b;
    if (!describe(lowering, &b))
        return expr_int(ctx, 0);
    int most = 1;
    while (2 * most <= MAX_SPLITS && 2 * most <= target->max_cluster &&
           b.sizes[ROLE_COLUMN] % (2 * most * MMA_SYNC.n) == 0 &&
           most * b.sizes[ROLE_KEY] < kernel->extents[ROLE_KEY]->max)
        most *= 2;
    if (stages_that_fit(lowering, b, most) < LEAST_STAGES)
        return expr_int(ctx, 0);
    Expr tiles = expr_mul(ctx, tile_count(ctx, kernel, ROLE_ROW, b.rows), kernel->extents[ROLE_BATCH]);
    Expr takes = kernel_counts_fit(ctx, kernel), served = expr_int(ctx, 0);
    if (kernel->extents[ROLE_KEY]->max > LONG_KEYS)
        takes = expr_mul(ctx, takes, expr_less(ctx, expr_int(ctx, target->sm_count / (3 * most)), tiles));
    for (int splits = most; splits; splits /= 2) {
        Expr fits = splits > 1 ? expr_less_equal(ctx, tiles, expr_int(ctx, target->sm_count / splits))
                               : expr_int(ctx, 1);
        Expr applies = expr_mul(ctx, takes, expr_sub(ctx, fits, served));
        if (!expr_is(applies, 0))
            lower_splits(lowering, b, splits, expr_mul(ctx, serves, applies));
        served = fits;
    }
    return takes;
}
