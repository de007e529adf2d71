/* Attention and its backward pass for any operands and any GPU, as in FlashAttention-2. A block owns a tile
 * of rows, and each of its warps some whole rows. They multiply by an MMA atom or by FMAs (SIMT), which take
 * f32.
 *
 *   load Q, and K and V of the first visible blocks of keys
 *   for each visible block of keys:
 *       wait for its stage
 *       scores = Q * K^T
 *       start to refill the stage before
 *       probs = f(scores);  acc += probs * V             # flash.h
 *   run the epilogue
 *
 * That is for mma.sync on 16-bit floats. All else has room for only one stage, and loads V during the first
 * matmul and the next K during the second. */
#include <math.h>

#include "backend/gpu/attention/flash.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/block_epilogue.h"
#include "backend/gpu/tile/loader.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/warp_epilogue.h"
#include "backend/gpu/vectors.h"

enum {
    WARPS = 4,
    KEYS = 64,
    SHORT_ROWS = 32,
    SMALL_HEAD = 64,
    LARGE_HEAD = 128,
    MMA_GRAIN = 16, /* of every size, for ldmatrix */
    FMA_UNROLL = 2,
    EPILOGUE_WIDTH = 8,
    SPARE_REGISTERS = 32, /* for the warp epilogue's loads */
    BARRIER_BYTES = 64,
    MOST_FMA_REGISTERS = 128, /* for a thread's scores and accumulators */
    FEW_LANES = 8,
    FEW_LANES_COLUMNS = 96
};

static const double CACHED_SHARE = 2.0 / 3; /* of the L2 cache, that keys and values may take */

typedef struct {
    const MmaAtom *atom; /* NULL for FMAs */
    int warps, thread_rows;
    int row_lanes; /* that share a row */
    int sizes[ROLE_COUNT];
    int stages;
} TileShape;

typedef struct {
    const Lowering *lowering;
    Flash flash;
    TileShape shape;
    TileSource lefts[MAX_B2B_MATMULS], rights[MAX_B2B_MATMULS], values[MAX_B2B_MATMULS];
    TileSource probs;       /* without mma.sync, on their way from lane to lane */
    SharedTile acc_tile;    /* one for each result, which take the place of all the rest */
    bool values_are_keys;   /* some values are read from the tile of a right operand */
    int stage_bytes, bytes; /* the left operands lie after the stages */
    Pipeline pipeline;      /* of all the memory, as one stage */
    Loader loader;          /* with several stages */
    WarpEpilogue epilogue;  /* with several stages, in place of the block's */
    Expr thread;
} Cta;

static int warp_rows(const Cta *b)
{
    return b->shape.thread_rows * b->lowering->target.warp_size / b->shape.row_lanes;
}

static int tile_rows(const Cta *b)
{
    return b->shape.warps * warp_rows(b);
}

/* For FMAs, the lanes form squares of two rows by two columns, so that pairs of them share every vector that
 * they read. A lane has single keys, but whole vectors of the values' columns. */
static RegLayout layout_along(const Cta *b, Role role)
{
    const TileShape *shape = &b->shape;
    int lanes = shape->row_lanes, lines = warp_rows(b) / shape->thread_rows,
        width = role == ROLE_KEY ? 1 : VECTOR_WORDS;
    RegLayout layout =
        shape->atom ? accumulator_layout(shape->atom, shape->thread_rows / atom_thread_rows(shape->atom),
                                         shape->sizes[role])
                    : (RegLayout){{{2, 1, 0}, {lanes, 0, width}, {lines / 2, 2, 0}},
                                  {{shape->sizes[role] / (lanes * width), 0, lanes * width},
                                   {shape->thread_rows, lines, 0}},
                                  width};
    modes_add(layout.threads, (Mode){shape->warps, warp_rows(b), 0});
    return layout;
}

/* Returns whether it has started any load. */
static bool load_all(const Cta *b, const TileSource *sources, int count, Point origin)
{
    bool loads = false;
    for (const TileSource *source = sources; source < sources + count; source++) {
        if (!source->is_alias)
            source_load_by_threads(b->flash.e, source, b->pipeline.memory, origin, b->thread);
        loads |= !source->is_alias;
    }
    pipeline_commit(b->flash.e->g, &b->pipeline, NULL);
    return loads;
}

static void load_keys(const Cta *b, Point origin, Value block, Value end)
{
    Emitter *e = b->flash.e;
    GEN_IF (e->g, gen_op(e->g, OP_LT, block, end))
        load_all(b, b->rights, b->flash.matmuls.count,
                 origin_at(e, origin, ROLE_KEY, block, b->shape.sizes[ROLE_KEY]));
}

static void multiply(const Cta *b, const RegTile *acc, MmaOperand left, MmaOperand right, Role k)
{
    if (b->shape.atom)
        tile_mma(b->flash.e, b->shape.atom, acc, left, right, b->shape.sizes[k], NULL);
    else
        tile_fma(b->flash.e, acc, left, right, b->shape.sizes[k], FMA_UNROLL);
}

/* Without mma.sync, a lane has made the probs of some keys of its rows, and needs those of all. They are
 * rounded to the values' type, as on the tensor cores. */
static MmaOperand probs_operand(const Cta *b, const RegTile *probs, DType dtype)
{
    Emitter *e = b->flash.e;
    if (b->shape.atom == &MMA_SYNC)
        return (MmaOperand){.registers = probs};
    MmaOperand operand = source_operand(e->g, &b->probs, b->pipeline.memory);
    for (int vector = 0; vector < probs->count && dtype != operand.tile->dtype; vector++) {
        Value rounded = emit_convert(e->g, reg_tile_get(e->g, probs, vector), DTYPE_F32, dtype);
        reg_tile_set(e->g, probs, vector, emit_convert(e->g, rounded, dtype, DTYPE_F32));
    }
    gpu_warp_sync(e->g);
    reg_tile_store(e, probs, operand.tile, operand.address);
    gpu_warp_sync(e->g);
    return operand;
}

static void make_scores(const Cta *b, Value stage)
{
    const Flash *flash = &b->flash;
    Gen *g = flash->e->g;
    for (int i = 0; i < flash->matmuls.count; i++) {
        reg_tile_fill(g, &flash->scores[i], gen_f32(g, 0));
        MmaOperand left = source_operand(g, &b->lefts[i], b->pipeline.memory);
        multiply(b, &flash->scores[i], left, source_operand(g, &b->rights[i], stage), ROLE_K);
    }
}

static void add_values(const Cta *b, Point origin, Value stage, Value is_first)
{
    const Flash *flash = &b->flash;
    for (int vector = 0; vector < flash->scores->count && flash_has_score_mod(flash); vector++) {
        Point point = reg_tile_point(flash->e, flash->scores, origin, vector);
        flash_apply_score_mods(flash, vector, &point);
    }
    flash_apply_masks(flash, origin);
    flash_make_probs(flash, origin, is_first);
    for (int i = 0; i < flash->results.count; i++) {
        MmaOperand probs = probs_operand(b, &flash->probs[i], b->values[i].scalar->dtype);
        multiply(b, &flash->acc[i], probs, source_operand(flash->e->g, &b->values[i], stage), ROLE_KEY);
    }
}

static Point block_origin(const Cta *b, Point rows, Value block)
{
    return origin_at(b->flash.e, rows, ROLE_KEY, block, b->shape.sizes[ROLE_KEY]);
}

static void walk_in_one_stage(Cta *b, Point rows, Value first, Value end)
{
    Emitter *e = b->flash.e;
    Gen *g = e->g;
    load_keys(b, rows, first, end);
    flash_begin_tile(&b->flash, rows);
    GEN_FOR (g, block, first, end, gen_int(g, 1)) {
        Point origin = block_origin(b, rows, block);
        Value next = gen_opi(g, OP_ADD, block, 1);
        pipeline_wait(e, &b->pipeline, NULL);
        bool loads_values = load_all(b, b->values, b->flash.results.count, origin);
        make_scores(b, b->pipeline.memory);
        if (loads_values)
            pipeline_wait(e, &b->pipeline, NULL);
        if (!b->values_are_keys)
            load_keys(b, rows, next, end);
        add_values(b, origin, b->pipeline.memory, NULL);
        if (b->values_are_keys) {
            gpu_sync(e);
            load_keys(b, rows, next, end);
        }
    }
}

static void walk_in_stages(Cta *b, Point rows, Value first, Value end)
{
    Loader *loader = &b->loader;
    Gen *g = b->flash.e->g;
    int ahead = b->shape.stages - 1;
    loader->iterations = gen_sub(g, end, first);
    GEN_FOR (g, i, gen_int(g, 0), gen_int(g, ahead), gen_int(g, 1)) {
        Point origin = block_origin(b, rows, gen_add(g, first, i));
        loader_fill(loader, i, pipeline_stage(g, &loader->pipeline, i), origin, LOAD_WEIGHTS | LOAD_INPUTS);
    }
    flash_begin_tile(&b->flash, rows);
    Variable last = gen_variable(g, "stage", pipeline_stage(g, &loader->pipeline, gen_int(g, ahead)));
    GEN_FOR (g, i, gen_int(g, 0), loader->iterations, gen_int(g, 1)) {
        Value free_stage = gen_get(g, last), stage = pipeline_next_stage(g, &loader->pipeline, free_stage);
        Value later = gen_opi(g, OP_ADD, i, ahead);
        gen_set(g, last, stage);
        loader_wait(loader, i, ahead - 1);
        make_scores(b, stage);
        loader_fill(loader, later, free_stage, block_origin(b, rows, gen_add(g, first, later)),
                    LOAD_WEIGHTS | LOAD_INPUTS);
        Point origin = block_origin(b, rows, gen_add(g, first, i));
        add_values(b, origin, stage, gen_is_zero(g, i));
    }
}

static void finish_by_block(const Cta *b, Point origin)
{
    const Flash *flash = &b->flash;
    Emitter *e = flash->e;
    int bytes = shared_tile_bytes(&b->acc_tile);
    for (int i = 0; i < flash->results.count; i++)
        reg_tile_store(e, &flash->acc[i], &b->acc_tile, gen_opi(e->g, OP_ADD, b->pipeline.memory, i * bytes));
    BlockEpilogue epilogue = {flash->results,
                              b->acc_tile,
                              bytes,
                              EPILOGUE_WIDTH,
                              {e, SPLIT_IN_BLOCK, 1, .shared = b->pipeline.memory}};
    split_k_arrive(&epilogue.parts, NULL, NULL);
    block_epilogue_run(&epilogue, origin, b->thread, NULL);
}

static void finish_by_warp(Cta *b, Point origin)
{
    Emitter *e = b->flash.e;
    Context *ctx = e->ctx;
    Expr lanes = expr_int(ctx, warp_size(e->g)), warp = expr_div(ctx, b->thread, lanes);
    b->epilogue.shape = b->flash.acc[0];
    b->epilogue.shape.layout =
        accumulator_layout(&MMA_SYNC, warp_rows(b) / MMA_SYNC.m, b->shape.sizes[ROLE_COLUMN]);
    b->epilogue.shape.thread = emit_leaf(e, gpu_lane(e->g), lanes);
    warp_epilogue_place(e, &b->epilogue, b->pipeline.memory, SPARE_REGISTERS);
    origin.at[ROLE_ROW] = expr_add(ctx, origin.at[ROLE_ROW], expr_scale(ctx, warp, warp_rows(b)));
    warp_epilogue_run(&b->epilogue, origin, b->flash.acc);
}

static Loader start_loader(Emitter *e, const Cta *b)
{
    VEC(TileSource) sources = {0};
    for (int i = 0; i < b->flash.matmuls.count; i++)
        VEC_PUSH(&e->ctx->arena, sources, b->rights[i]);
    for (int i = 0; i < b->flash.results.count; i++)
        VEC_PUSH(&e->ctx->arena, sources, b->values[i]);
    Loader loader =
        loader_start(e, sources.items, sources.count, b->shape.stages, b->stage_bytes, b->pipeline.memory);
    launch_describe(e, "%d stages%s", b->shape.stages, loader.tma_bytes ? ", TMA" : "");
    return loader;
}

static void attend(Cta *b, Point origin)
{
    Flash *flash = &b->flash;
    Emitter *e = flash->e;
    Gen *g = e->g;
    int block_keys = b->shape.sizes[ROLE_KEY];
    load_all(b, b->lefts, flash->matmuls.count, origin);
    KeyRange keys = visible_keys(e, origin, tile_rows(b));
    Value first = gen_opi(g, OP_UDIV, keys.first, block_keys),
          end = gen_opi(g, OP_UDIV, gen_opi(g, OP_ADD, keys.end, block_keys - 1), block_keys);
    if (b->shape.stages > 1)
        walk_in_stages(b, origin, first, end);
    else
        walk_in_one_stage(b, origin, first, end);
    flash_end_tile(flash, origin);
    pipeline_drain(e, &b->pipeline, NULL);
    if (b->shape.stages > 1)
        finish_by_warp(b, origin);
    else
        finish_by_block(b, origin);
}

/* Jobs go through a group of batches at a time, whose keys and values stay in the L2 cache. Under a causal
 * mask each group starts with its longest tiles, which end late unless the groups are large and equal. */
static int batches_together(const Cta *b)
{
    const Target *target = &b->lowering->target;
    const Expr *extents = b->lowering->kernel->extents;
    double bytes = (double)extents[ROLE_KEY]->max * b->stage_bytes / b->shape.sizes[ROLE_KEY];
    double batches = (double)extents[ROLE_BATCH]->max,
           cached = CACHED_SHARE * target->l2_bytes / fmax(bytes, 1);
    double most = fmax(cached, target->sm_count / 2.0);
    return (int)ceil(batches / fmax(ceil(batches / most), 1));
}

/* Whether it is attention whose scores need only masks and a scale, and so take few registers. */
static bool is_plain(const Cta *b)
{
    return !flash_has_score_mod(&b->flash) && !attention_of(b->lowering->ctx, b->lowering->kernel).spared;
}

/* More registers serve mma.sync better than a third block does, unless a warp has a small tile and little
 * else to hold. */
static int resident_blocks(const Cta *b)
{
    bool is_light = b->shape.stages > 1 && is_plain(b) && warp_rows(b) == MMA_SYNC.m &&
                    b->shape.sizes[ROLE_COLUMN] <= SMALL_HEAD;
    return is_light ? 4 : b->shape.atom ? 2 : 0;
}

static void lower_shape(Lowering *lowering, Cta b, Expr serves)
{
    Emitter *e = launch_begin(lowering, b.shape.warps * lowering->target.warp_size);
    e->launch->resident_blocks = resident_blocks(&b);
    launch_describe(e, "%s %s, %d-row tiles", b.shape.atom ? b.shape.atom->name : "FMA",
                    b.flash.has_softmax ? "attention" : "b2b matmul", tile_rows(&b));
    Scheduler scheduler = {
        e, {[ROLE_ROW] = tile_rows(&b)}, ROLE_BATCH, ROLE_ROW, .group = batches_together(&b)};
    Expr blocks = scheduler_begin(&scheduler);
    b.pipeline = (Pipeline){
        1, b.bytes, .memory = gpu_shared(e, b.bytes, b.shape.stages > 1 ? SWIZZLE_PERIOD : VECTOR_BYTES)};
    b.thread = thread_leaf(e);
    if (b.shape.stages > 1)
        b.loader = start_loader(e, &b);
    gpu_grid_dependency_wait(e);
    /* Where no mask gives the rows a first key, the last tiles are the longest. */
    Point any_row = point_origin(e);
    scheduler.is_reversed = !row_keys(e, &any_row).first;
    b.flash.softmax.is_lazy = b.shape.stages > 1 && !flash_shows_row_max(lowering->kernel);
    flash_allocate(e, &b.flash, layout_along(&b, ROLE_KEY), layout_along(&b, ROLE_COLUMN), b.thread);
    attend(&b, scheduler_origin(&scheduler, scheduler.first_job));
    launch_end(e, expr_mul(e->ctx, serves, blocks));
}

/* The shape of a tile */

static int head_size(const Cta *b)
{
    return b->shape.sizes[ROLE_K] > b->shape.sizes[ROLE_COLUMN] ? b->shape.sizes[ROLE_K]
                                                                : b->shape.sizes[ROLE_COLUMN];
}

/* Only 16-bit elements can be read in either direction, and a large head leaves no room for short lines. */
static TileSource source_for(const Cta *b, Scalar operand, Role head, Role lines)
{
    SharedTile tile = {b->shape.atom ? operand->dtype : DTYPE_F32, head, .across = lines};
    if (dtype_is_half(tile.dtype) && head_size(b) <= LARGE_HEAD)
        tile = tile_for_operand(b->lowering, operand, operand->dtype, lines, head);
    TileSource source = source_by_threads(operand, tile);
    int length = b->shape.sizes[tile.along];
    if (b->shape.stages == 1 || length & (length - 1))
        return source;
    if (lines == ROLE_KEY)
        loader_prefer_tma(b->lowering, &source, head == ROLE_K ? lines : head, head == ROLE_K ? head : lines);
    source_swizzle(&source, b->shape.sizes);
    return source;
}

/* Leaves the next tile a place that suits a swizzle. */
static void align_next(const Cta *b, int *bytes)
{
    if (b->shape.stages > 1)
        *bytes = (int)ceil_div(*bytes, SWIZZLE_PERIOD) * SWIZZLE_PERIOD;
}

static void place_stage(Cta *b)
{
    const Flash *flash = &b->flash;
    b->stage_bytes = 0;
    for (int i = 0; i < flash->matmuls.count; i++) {
        b->rights[i] = source_for(b, flash->matmuls.items[i]->operands[1], ROLE_K, ROLE_KEY);
        source_place(&b->rights[i], b->shape.sizes, &b->stage_bytes);
        align_next(b, &b->stage_bytes);
    }
    b->values_are_keys = false;
    for (int i = 0; i < flash->results.count; i++) {
        b->values[i] = source_for(b, flash->results.items[i]->operands[1], ROLE_COLUMN, ROLE_KEY);
        flash_place_values(flash, b->lowering, &b->values[i], b->rights, b->shape.sizes, &b->stage_bytes);
        align_next(b, &b->stage_bytes);
        b->values_are_keys |= b->values[i].is_alias;
    }
}

/* Places the tiles in shared memory, and tells whether that many fit into what a block may have. */
static bool fits(Cta *b, int blocks)
{
    const Flash *flash = &b->flash;
    int *sizes = b->shape.sizes;
    sizes[ROLE_ROW] = tile_rows(b);
    place_stage(b);
    int bytes = b->shape.stages * b->stage_bytes;
    for (int i = 0; i < flash->matmuls.count; i++) {
        b->lefts[i] = source_for(b, flash->matmuls.items[i]->operands[0], ROLE_K, ROLE_ROW);
        source_place(&b->lefts[i], sizes, &bytes);
        align_next(b, &bytes);
    }
    b->probs = source_by_threads(NULL, (SharedTile){b->values->tile.dtype, ROLE_KEY, .across = ROLE_ROW});
    if (b->shape.atom != &MMA_SYNC)
        source_place(&b->probs, sizes, &bytes);
    b->acc_tile = block_epilogue_tile(b->lowering, DTYPE_F32, sizes);
    int acc_bytes = b->shape.stages > 1 ? warp_epilogue_bytes(&b->epilogue, b->shape.warps)
                                        : flash->results.count * shared_tile_bytes(&b->acc_tile);
    b->bytes = bytes > acc_bytes ? bytes : acc_bytes;
    const Target *target = &b->lowering->target;
    return blocks * b->bytes + (b->shape.stages > 1) * BARRIER_BYTES <=
           shared_room(target, b->shape.warps * target->warp_size);
}

/* A second stage must leave room for a second block, if need be with fewer keys. */
static bool fits_in_stages(Cta *b)
{
    const Target *target = &b->lowering->target;
    Cta staged = *b;
    staged.shape.stages = 2;
    staged.epilogue = warp_epilogue_plan(
        b->lowering->ctx, flash_epilogue_kernel(b->lowering->ctx, b->lowering->kernel), b->flash.results);
    for (int *keys = &staged.shape.sizes[ROLE_KEY]; *keys >= KEYS / 2; *keys /= 2) {
        if (fits(&staged, 1) &&
            2 * (staged.bytes + target->reserved_shared_bytes + target->has_tma * BARRIER_BYTES) <=
                target->sm_shared_bytes) {
            *b = staged;
            return true;
        }
    }
    return false;
}

/* With a large head, a warp has the registers for two atoms' rows only beside half the keys. */
static bool fits_twice_the_rows(Cta *b)
{
    Cta tall = *b;
    tall.shape.thread_rows *= 2;
    tall.shape.sizes[ROLE_KEY] = KEYS / 2;
    if (!fits_in_stages(&tall))
        return false;
    *b = tall;
    return true;
}

static int padded(const Cta *b, Role role, int multiple)
{
    return (int)ceil_div(b->lowering->kernel->extents[role]->max, multiple) * multiple;
}

static bool shape_for_mma(Cta *b, int most_rows)
{
    TileShape *shape = &b->shape;
    const MmaAtom *atom = b->lowering->target.mma;
    *shape = (TileShape){
        atom,
        WARPS,
        atom_thread_rows(atom),
        atom->threads * atom_thread_rows(atom) / atom->m,
        {[ROLE_COLUMN] = padded(b, ROLE_COLUMN, MMA_GRAIN), [ROLE_K] = padded(b, ROLE_K, MMA_GRAIN)},
        .stages = 1};
    bool is_tall = b->flash.has_softmax && most_rows > tile_rows(b) &&
                   b->lowering->kernel->extents[ROLE_ROW]->max > 4 * tile_rows(b);
    bool may_stage = atom == &MMA_SYNC && dtype_is_half(b->flash.results.items[0]->operands[1]->dtype);
    if (is_tall && head_size(b) <= SMALL_HEAD)
        shape->thread_rows *= 2;
    else if (is_tall && may_stage && head_size(b) <= LARGE_HEAD && is_plain(b) && fits_twice_the_rows(b))
        return true;
    shape->sizes[ROLE_KEY] =
        head_size(b) > (b->flash.has_softmax ? LARGE_HEAD : SMALL_HEAD) ? KEYS / 2 : KEYS;
    if (may_stage && fits_in_stages(b))
        return true;
    while (!fits(b, 1) && shape->sizes[ROLE_KEY] > MMA_GRAIN)
        shape->sizes[ROLE_KEY] /= 2;
    while (!fits(b, 1) && atom != &MMA_SYNC && shape->warps > 1)
        shape->warps /= 2;
    return fits(b, 1);
}

/* The more rows and keys a lane has, the less it reads for each FMA. An SM needs eight warps, from two blocks
 * where they fit. */
static void shape_for_fma(Cta *b, int most_rows)
{
    TileShape *shape = &b->shape;
    bool is_short = target_is_short_of_shared(&b->lowering->target);
    int lanes = is_short || padded(b, ROLE_COLUMN, 1) <= FEW_LANES_COLUMNS ? FEW_LANES : 2 * FEW_LANES,
        *keys = &shape->sizes[ROLE_KEY];
    *shape = (TileShape){NULL,
                         WARPS,
                         MAX_THREAD_ROWS,
                         lanes,
                         {[ROLE_COLUMN] = padded(b, ROLE_COLUMN, lanes * VECTOR_WORDS),
                          [ROLE_K] = padded(b, ROLE_K, FMA_UNROLL * VECTOR_WORDS),
                          [ROLE_KEY] = KEYS},
                         .stages = 1};
    int row_registers =
        (b->flash.results.count * shape->sizes[ROLE_COLUMN] + b->flash.matmuls.count * KEYS) / lanes;
    while (shape->thread_rows * row_registers > MOST_FMA_REGISTERS ||
           (shape->thread_rows > 2 && tile_rows(b) > most_rows))
        shape->thread_rows /= 2;
    if (!is_short && !fits(b, 2) && 2 * tile_rows(b) <= most_rows)
        shape->warps *= 2;
    while (!fits(b, 1)) {
        if (*keys >= tile_rows(b) && *keys > lanes)
            *keys /= 2;
        else if (shape->thread_rows > 2 || (shape->warps == WARPS && shape->thread_rows > 1))
            shape->thread_rows /= 2;
        else
            shape->warps /= 2;
        ASSERT(shape->warps > 0);
    }
}

/* Gives the largest that fits and has no more than `most_rows`, where it can be that short. */
static Cta plan_block(const Lowering *lowering, int most_rows)
{
    Cta b = {lowering, .flash = flash_plan(lowering->ctx, lowering->kernel, false)};
    bool is_half = dtype_is_half(b.flash.results.items[0]->operands[1]->dtype);
    if (lowering->target.mma && (is_half || lowering->target.uses_tf32) && shape_for_mma(&b, most_rows))
        return b;
    ASSERT(!is_half || !lowering->target.mma);
    shape_for_fma(&b, most_rows);
    return b;
}

/* Short tiles serve where tall ones would be half empty, or leave SMs idle. */
void gpu_sm80_attention(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    Cta tall = plan_block(lowering, INT32_MAX), low = plan_block(lowering, SHORT_ROWS);
    int rows = tile_rows(&tall);
    Expr blocks = expr_mul(ctx, tile_count(ctx, lowering->kernel, ROLE_ROW, rows), extents[ROLE_BATCH]);
    Expr is_tall = expr_mul(ctx, expr_less(ctx, expr_int(ctx, rows / 2), extents[ROLE_ROW]),
                            expr_less_equal(ctx, expr_int(ctx, lowering->target.sm_count), blocks));
    if (tile_rows(&low) == rows)
        is_tall = expr_int(ctx, 1);
    if (!expr_is(is_tall, 0))
        lower_shape(lowering, tall, expr_mul(ctx, serves, is_tall));
    if (!expr_is(is_tall, 1))
        lower_shape(lowering, low, expr_mul(ctx, serves, expr_not(ctx, is_tall)));
}
