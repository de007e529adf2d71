/* Attention and its backward pass on Hopper, for f32 at full precision: FlashAttention with both matmuls in
 * BF16x6. The kernel is persistent and warp-specialized, and one pipeline carries all the operands.
 *
 *   producer (a warpgroup)                      consumer (one or two warpgroups, each with 64 rows)
 *   for each tile of rows:                      for each tile of rows:
 *       for each visible block of keys:             for each visible block of keys:
 *           for each k-tile of the head:                for each k-tile of the head:
 *               load Q and K into a stage                   scores += Q * K^T
 *           load V into a stage                         probs = f(scores)                       # flash.h
 *   after each load, split the K or the V               for each k-tile of the keys:
 *   of the stage before                                     acc += probs * V
 *                                                   run each warp's epilogue
 *
 * Q comes again from the L2 cache for each block, which leaves shared memory to the planes. */
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/bf16x6.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/warp_epilogue.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    PRODUCER_REGISTERS = 72,
    CONSUMER_REGISTERS = 216,
    MOST_COLUMNS = 128, /* of all results together */
    MOST_KEYS = 128,    /* of a block */
    /* A thread has a register for every two columns of the scores, the results and the widest scratch. */
    MOST_HELD_COLUMNS = 320,
    LEAST_STAGES = 3,
    MOST_STAGES = 6,
    BARRIER_ROOM = 4 * MOST_STAGES * MBARRIER_BYTES
};

typedef struct {
    Emitter *e;
    Flash flash;
    TileSource lefts[MAX_B2B_MATMULS], rights[MAX_B2B_MATMULS], values[MAX_B2B_MATMULS]; /* of one k-tile */
    int sizes[ROLE_COUNT];
    int consumers, head_k_tiles;
    Pipeline loads, planes;
    WarpEpilogue epilogue;
    Scheduler scheduler;
    Variable iteration;
} Cta;

/* A tile of rows, and the blocks of keys that it sees, which may be none. */
typedef struct {
    Point origin;
    Value first_block, end_block;
} RowTile;

#define EACH_JOB(g, job, b)                                                            \
    GEN_FOR (g, job, (b)->scheduler.first_job, emit_word((b)->e, (b)->scheduler.jobs), \
             (b)->scheduler.job_stride)

static RowTile row_tile(const Cta *b, Value job)
{
    Gen *g = b->e->g;
    int block_keys = b->sizes[ROLE_KEY];
    RowTile tile = {.origin = scheduler_origin(&b->scheduler, job)};
    KeyRange keys = visible_keys(b->e, tile.origin, b->sizes[ROLE_ROW]);
    tile.first_block = gpu_uniform(g, gen_opi(g, OP_UDIV, keys.first, block_keys));
    tile.end_block =
        gpu_uniform(g, gen_opi(g, OP_UDIV, gen_opi(g, OP_ADD, keys.end, block_keys - 1), block_keys));
    return tile;
}

static Value take_iteration(const Cta *b)
{
    Value iteration = gen_get(b->e->g, b->iteration);
    gen_set(b->e->g, b->iteration, gen_opi(b->e->g, OP_ADD, iteration, 1));
    return iteration;
}

/* Gives the stage moved on to the values' k-tile that starts at that key of the block. */
static Value values_stage(const Cta *b, Value stage, int key)
{
    return gen_opi(b->e->g, OP_ADD, stage, key / BF16X6_K * bf16x6_bytes(b->sizes[ROLE_COLUMN]));
}

/* The producer. A block of keys takes several steps, each with a stage: one for each k-tile of each matmul,
 * and one for the values. */

static int values_step(const Cta *b)
{
    return b->flash.matmuls.count * b->head_k_tiles;
}

static Value is_step_of(const Cta *b, Value step, int matmul)
{
    return gen_opi(b->e->g, OP_EQ, gen_opi(b->e->g, OP_UDIV, step, b->head_k_tiles), matmul);
}

static void load_stage(const Cta *b, Point origin, Value step, Value iteration)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    int results = b->flash.results.count, keys = b->sizes[ROLE_KEY];
    pipeline_acquire(g, &b->loads, iteration);
    Value stage = pipeline_stage(g, &b->loads, iteration),
          barrier = pipeline_full_barrier(g, &b->loads, iteration);
    for (int i = 0; i < b->flash.matmuls.count; i++) {
        GEN_IF (g, is_step_of(b, step, i)) {
            Point at = origin_at(e, origin, ROLE_K, gen_opi(g, OP_UREM, step, b->head_k_tiles), BF16X6_K);
            pipeline_expect(g, &b->loads, iteration,
                            source_bytes(&b->lefts[i]) + source_bytes(&b->rights[i]));
            source_load_by_tma(e, &b->rights[i], stage, at, barrier);
            source_load_by_tma(e, &b->lefts[i], stage, at, barrier);
        }
    }
    GEN_IF (g, gen_opi(g, OP_EQ, step, values_step(b))) {
        pipeline_expect(g, &b->loads, iteration, results * keys / BF16X6_K * source_bytes(b->values));
        for (int key = 0; key < keys; key += BF16X6_K) {
            Point at = point_at(origin, ROLE_KEY, expr_offset(e->ctx, origin.at[ROLE_KEY], key), NULL);
            for (int i = 0; i < results; i++)
                source_load_by_tma(e, &b->values[i], values_stage(b, stage, key), at, barrier);
        }
    }
}

/* Splits the stage of the iteration before `next`, if there is one. `step` is that stage's. */
static void split_stage(const Cta *b, Value step, Value next, Expr thread)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    GEN_IF (g, gen_opi(g, OP_GT, next, 0)) {
        Value iteration = gen_opi(g, OP_SUB, next, 1), stage = pipeline_stage(g, &b->loads, iteration);
        pipeline_wait(e, &b->loads, iteration);
        for (int i = 0; i < b->flash.matmuls.count; i++)
            GEN_IF (g, is_step_of(b, step, i))
                bf16x6_split_right(e, source_operand(g, &b->rights[i], stage), ROLE_K, &b->lefts[i].tile,
                                   thread);
        GEN_IF (g, gen_opi(g, OP_EQ, step, values_step(b)))
            for (int key = 0; key < b->sizes[ROLE_KEY]; key += BF16X6_K)
                for (int i = 0; i < b->flash.results.count; i++)
                    bf16x6_split_right(e, source_operand(g, &b->values[i], values_stage(b, stage, key)),
                                       ROLE_KEY, NULL, thread);
        bf16x6_publish(g, &b->planes, iteration);
    }
}

static void produce(const Cta *b)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Value number = gen_opi(g, OP_UREM, gpu_thread(g), WGMMA.threads), last = gen_int(g, values_step(b));
    Expr thread = emit_leaf(e, number, expr_int(e->ctx, WGMMA.threads));
    EACH_JOB(g, job, b)
    {
        RowTile tile = row_tile(b, job);
        GEN_FOR (g, block, tile.first_block, tile.end_block, gen_int(g, 1)) {
            Point origin = origin_at(e, tile.origin, ROLE_KEY, block, b->sizes[ROLE_KEY]);
            GEN_FOR (g, step, gen_int(g, 0), gen_int(g, values_step(b) + 1), gen_int(g, 1)) {
                Value iteration = take_iteration(b), before = gen_opi(g, OP_SUB, step, 1);
                GEN_IF (g, gen_is_zero(g, number))
                    load_stage(b, origin, step, iteration);
                gpu_warp_sync(g);
                split_stage(b, gen_select(g, gen_is_zero(g, step), last, before), iteration, thread);
            }
        }
    }
    split_stage(b, last, gen_get(g, b->iteration), thread);
}

/* The consumers */

static void make_scores(const Cta *b, int matmul, Point origin, Expr warp_row)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const RegTile *scores = &b->flash.scores[matmul];
    for (int k_tile = 0; k_tile < b->head_k_tiles; k_tile++) {
        Value iteration = take_iteration(b), stage = pipeline_stage(g, &b->loads, iteration);
        MmaOperand left = source_operand(g, &b->lefts[matmul], stage),
                   right = source_operand(g, &b->rights[matmul], stage);
        RegTile product =
            bf16x6_multiply_stage(e, scores, &b->loads, &b->planes, iteration, left, warp_row, right);
        if (k_tile)
            reg_tile_add(g, scores, &product);
        for (int vector = 0; vector < scores->count && !k_tile; vector++)
            reg_tile_set(g, scores, vector, reg_tile_get(g, &product, vector));
    }
    bf16x6_finish(e, scores, origin, b->flash.matmuls.items[matmul], gen_int(g, 0),
                  gen_int(g, b->head_k_tiles));
}

static void add_values(const Cta *b, Point origin)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Flash *flash = &b->flash;
    Value iteration = take_iteration(b), stage = pipeline_stage(g, &b->loads, iteration);
    pipeline_wait(e, &b->planes, iteration);
    for (int key = 0; key < b->sizes[ROLE_KEY]; key += BF16X6_K)
        for (int i = 0; i < flash->results.count; i++)
            bf16x6_add_product(e, &flash->acc[i], origin, &flash->probs[i], key, b->values[i].scalar,
                               source_operand(g, &b->values[i], values_stage(b, stage, key)));
    pipeline_release(g, &b->loads, iteration);
}

static void consume_block(const Cta *b, Point origin, Expr warp_row)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Flash *flash = &b->flash;
    int words = flash->key_mask ? b->sizes[ROLE_KEY] / warp_size(g) : 0;
    Value shown[MOST_KEYS / BF16X6_K];
    for (int i = 0; i < words; i++) {
        Point key =
            tile_point(e, origin, ROLE_KEY, expr_offset(e->ctx, flash->acc->thread, i * warp_size(g)), 1);
        shown[i] = emit_scalar(e, &key, flash->key_mask);
    }
    for (int i = 0; i < flash->matmuls.count; i++)
        make_scores(b, i, origin, warp_row);
    for (int vector = 0; vector < flash->scores->count && flash_has_score_mod(flash); vector++) {
        Point point = reg_tile_point(e, flash->scores, origin, vector);
        flash_apply_score_mods(flash, vector, &point);
    }
    flash_apply_masks(flash, origin);
    for (int i = 0; i < words; i++)
        shown[i] = gpu_ballot(g, shown[i]);
    if (words)
        flash_apply_key_bits(flash, gen_join(g, shown, words));
    flash_make_probs(flash, origin, NULL);
    add_values(b, origin);
}

static void consume(Cta *b, Value warp)
{
    Emitter *e = b->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Flash *flash = &b->flash;
    int warps = warpgroup_warps(&g->target);
    Expr lane = emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g)));
    Expr warp_row = expr_scale(ctx, emit_leaf(e, warp, expr_int(ctx, b->consumers * warps)), WGMMA.m / warps);
    flash_allocate(e, flash, accumulator_layout(&WGMMA, 1, b->sizes[ROLE_KEY]),
                   accumulator_layout(&WGMMA, 1, b->sizes[ROLE_COLUMN]), lane);
    b->epilogue.shape = flash->acc[0];
    EACH_JOB(g, job, b)
    {
        RowTile tile = row_tile(b, job);
        tile.origin.at[ROLE_ROW] = expr_add(ctx, tile.origin.at[ROLE_ROW], warp_row);
        for (int i = 0; i < flash->results.count; i++)
            reg_tile_fill(g, &flash->acc[i], gen_f32(g, 0));
        flash_begin_tile(flash, tile.origin);
        GEN_FOR (g, block, tile.first_block, tile.end_block, gen_int(g, 1))
            consume_block(b, origin_at(e, tile.origin, ROLE_KEY, block, b->sizes[ROLE_KEY]), warp_row);
        flash_end_tile(flash, tile.origin);
        warp_epilogue_run(&b->epilogue, tile.origin, flash->acc);
    }
}

/* The plan */

static int padded(const Kernel *kernel, Role role)
{
    return (int)ceil_div(kernel->extents[role]->max, BF16X6_K) * BF16X6_K;
}

/* The blocks of keys are as even as they can be. */
static void choose_sizes(const Lowering *lowering, Cta *b)
{
    const Expr *extents = lowering->kernel->extents;
    int columns = padded(lowering->kernel, ROLE_COLUMN), keys = MOST_KEYS;
    while (b->flash.matmuls.count * keys + b->flash.results.count * columns +
               (keys > columns ? keys : columns) >
           MOST_HELD_COLUMNS)
        keys /= 2;
    int64_t all = extents[ROLE_KEY]->max;
    double tiles = (double)extents[ROLE_BATCH]->max * (double)ceil_div(extents[ROLE_ROW]->max, WGMMA.m);
    b->consumers = extents[ROLE_ROW]->max > WGMMA.m && tiles > lowering->target.sm_count ? 2 : 1;
    b->head_k_tiles = padded(lowering->kernel, ROLE_K) / BF16X6_K;
    b->sizes[ROLE_ROW] = b->consumers * WGMMA.m;
    b->sizes[ROLE_COLUMN] = columns;
    b->sizes[ROLE_K] = BF16X6_K;
    b->sizes[ROLE_KEY] = (int)ceil_div(ceil_div(all, ceil_div(all, keys)), BF16X6_K) * BF16X6_K;
}

/* Returns false unless TMA can fetch the operand in tiles of those sizes. */
static bool place(const Lowering *lowering, Scalar operand, Role outer, Role k, const int *sizes, int offset,
                  TileSource *source)
{
    if (operand->dtype != DTYPE_F32 || !source_by_tma(lowering, operand, outer, k, source))
        return false;
    source->keeps_bits = true;
    source_place(source, sizes, &offset);
    return source->view.page_lines % source->tile.lines == 0;
}

static bool place_all(const Lowering *lowering, Cta *b)
{
    const int *sizes = b->sizes;
    int left_bytes = sizes[ROLE_ROW] * SWIZZLE_BYTES,
        score_bytes = left_bytes + bf16x6_bytes(sizes[ROLE_KEY]),
        value_bytes = sizes[ROLE_KEY] / BF16X6_K * bf16x6_bytes(sizes[ROLE_COLUMN]), bytes = 0;
    const int value_sizes[ROLE_COUNT] = {[ROLE_COLUMN] = sizes[ROLE_COLUMN], [ROLE_KEY] = BF16X6_K};
    for (int i = 0; i < b->flash.matmuls.count; i++) {
        const Scalar *x = b->flash.matmuls.items[i]->operands;
        if (!place(lowering, x[0], ROLE_ROW, ROLE_K, sizes, 0, &b->lefts[i]) ||
            !place(lowering, x[1], ROLE_KEY, ROLE_K, sizes, left_bytes, &b->rights[i]))
            return false;
    }
    for (int i = 0; i < b->flash.results.count; i++, bytes += value_bytes)
        if (!place(lowering, b->flash.results.items[i]->operands[1], ROLE_COLUMN, ROLE_KEY, value_sizes,
                   bytes, &b->values[i]))
            return false;
    bytes = bytes > score_bytes ? bytes : score_bytes;
    int warps = b->consumers * warpgroup_warps(&lowering->target);
    int stages =
        (lowering->target.block_shared_bytes - BARRIER_ROOM - warp_epilogue_bytes(&b->epilogue, warps)) /
        bytes;
    b->loads = (Pipeline){stages < MOST_STAGES ? stages : MOST_STAGES, bytes, .producers = 1,
                          .consumers = warps, .multicast = 1};
    return stages >= LEAST_STAGES;
}

static bool plan(const Lowering *lowering, Cta *b)
{
    const Kernel *kernel = lowering->kernel;
    *b = (Cta){.flash = flash_plan(lowering->ctx, kernel, true)};
    if (!attention_suits_bf16x6(&lowering->target, kernel->extents) || !b->flash.matmuls.count ||
        b->flash.results.count * padded(kernel, ROLE_COLUMN) > MOST_COLUMNS)
        return false;
    b->epilogue =
        warp_epilogue_plan(lowering->ctx, flash_epilogue_kernel(lowering->ctx, kernel), b->flash.results);
    choose_sizes(lowering, b);
    return place_all(lowering, b);
}

/* The launch */

static void allocate(Cta *b)
{
    Emitter *e = b->e;
    int producer = b->consumers * WGMMA.threads;
    for (int i = 0; i < b->flash.matmuls.count; i++) {
        source_map(e, &b->lefts[i], producer);
        source_map(e, &b->rights[i], producer);
    }
    for (int i = 0; i < b->flash.results.count; i++)
        source_map(e, &b->values[i], producer);
    b->loads.memory = gpu_shared(e, b->loads.stages * b->loads.stage_bytes, SWIZZLE_PERIOD);
    b->planes = bf16x6_pipeline(&e->g->target, &b->loads);
    warp_epilogue_allocate(e, &b->epilogue, b->loads.consumers, 0);
    pipelines_start(e, (Pipeline *[]){&b->loads, &b->planes}, 2);
}

/* Under a causal mask the tiles at one end take the longest. Those come first, of some batches at a time. */
static Scheduler scheduler_for(const Cta *b)
{
    Scheduler scheduler = {
        b->e, {[ROLE_ROW] = b->sizes[ROLE_ROW]}, ROLE_ROW, ROLE_COLUMN, .is_persistent = true};
    if (expr_uses(b->flash.masks[0], ROLE_ROW)) {
        scheduler.grouped = ROLE_BATCH;
        scheduler.other = ROLE_ROW;
        scheduler.group = b->e->g->target.sm_count / 2;
    }
    return scheduler;
}

bool gpu_sm90_f32_attention(Lowering *lowering, Expr serves)
{
    Cta b;
    if (!plan(lowering, &b))
        return false;
    Emitter *e = b.e = launch_begin(lowering, (b.consumers + 1) * WGMMA.threads);
    Gen *g = e->g;
    e->launch->resident_blocks = 1;
    launch_describe(e, "wgmma %s, %d-row tiles, BF16x6", b.flash.has_softmax ? "attention" : "b2b matmul",
                    b.sizes[ROLE_ROW]);
    allocate(&b);
    b.scheduler = scheduler_for(&b);
    Expr blocks = scheduler_begin(&b.scheduler);
    gpu_grid_dependency_wait(e);
    /* Where no mask gives the rows a first key, the last tiles are the longest. */
    Point any_row = point_origin(e);
    b.scheduler.is_reversed = b.scheduler.other == ROLE_ROW && !row_keys(e, &any_row).first;
    b.iteration = gen_variable(g, "iteration", gen_int(g, 0));
    Value warp = gpu_uniform_warp(g);
    GEN_IF (g, gen_opi(g, OP_GE, warp, b.loads.consumers)) {
        if (b.consumers > 1)
            gpu_do(g, GPU_YIELD_REGISTERS, VALUES(gen_int(g, PRODUCER_REGISTERS)));
        produce(&b);
        gen_else(g);
        if (b.consumers > 1)
            gpu_do(g, GPU_TAKE_REGISTERS, VALUES(gen_int(g, CONSUMER_REGISTERS)));
        consume(&b, warp);
    }
    launch_end(e, expr_mul(e->ctx, serves, blocks));
    return true;
}
