/* Attention on Hopper, after FlashAttention-3: the scores never leave the registers. This file plans the
 * kernel and writes its producer. */
#include "backend/gpu/hopper/attention.h"

#include "backend/gpu/gpu.h"
#include "backend/gpu/vectors.h"

enum {
    WIDE_HEAD = 128, /* past which half as many keys leave room for the sums */
    MOST_STAGES = 3,
    BARRIER_ROOM = 1024,
    MAX_JOBS = 1 << 30
};

bool flash_can_count(const Kernel *kernel)
{
    return (double)kernel->extents[ROLE_BATCH]->max *
               ((double)kernel->extents[ROLE_ROW]->max / WGMMA_ROWS + 1) <
           MAX_JOBS;
}

/* The kernel as its epilogue sees it. */
static const Kernel *without_row_stores(Context *ctx, const Kernel *kernel)
{
    Kernel *copy = arena_copy(&ctx->arena, kernel, sizeof *kernel);
    copy->stores.count = copy->stores.capacity = 0;
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row)
            VEC_PUSH(&ctx->arena, copy->stores, *store);
    return copy;
}

static bool describe(Context *ctx, const Kernel *kernel, Flash *flash)
{
    flash->form = score_form(ctx, kernel);
    const Attention *attention = &flash->form.attention;
    ScalarList results = kernel_find(ctx, kernel, SCALAR_ATTENTION);
    flash->epilogue = epilogue_plan(ctx, without_row_stores(ctx, kernel), results);
    return flash_can_count(kernel) &&
           tile_describe(ctx, kernel, attention->query, ROLE_ROW, ROLE_INNER, &flash->queries.tile) &&
           tile_describe(ctx, kernel, attention->key, ROLE_KEY, ROLE_INNER, &flash->keys.tile) &&
           tile_describe(ctx, kernel, attention->value, ROLE_COLUMN, ROLE_KEY, &flash->values.tile);
}

static void size_feed(Feed *feed, int lines, int depth, int consumers)
{
    feed->tile.lines = lines;
    feed->tile.depth = depth;
    feed->ring = (Ring){.stages = 1,
                        .stage_bytes = tile_shared_bytes(&feed->tile),
                        .fillers = 1,
                        .readers = consumers * WARPGROUP_WARPS,
                        .cluster = 1};
}

/* Gives each ring in turn one more stage, while there is room and use for it. */
static void deal_stages(Flash *flash, int64_t key_blocks, bool has_many_tiles)
{
    Ring *rings[] = {&flash->keys.ring, &flash->values.ring, &flash->queries.ring};
    int room = MAX_SHARED_BYTES - BARRIER_ROOM -
               epilogue_shared_bytes(&flash->epilogue, flash->consumers * WARPGROUP_WARPS);
    for (int i = 0; i < COUNT_OF(rings); i++)
        room -= rings[i]->stage_bytes;
    for (int stages = 2; stages <= MOST_STAGES; stages++) {
        for (int i = 0; i < COUNT_OF(rings); i++) {
            bool is_useful = rings[i] == &flash->queries.ring ? has_many_tiles && stages == 2
                                                              : has_many_tiles || key_blocks >= stages;
            if (is_useful && rings[i]->stage_bytes <= room) {
                rings[i]->stages++;
                room -= rings[i]->stage_bytes;
            }
        }
    }
}

bool flash_divide(const Lowering *lowering, Flash *flash, int most_keys, Expr mask)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    int64_t rows = extents[ROLE_ROW]->max, batches = extents[ROLE_BATCH]->max, keys = extents[ROLE_KEY]->max;
    flash->consumers =
        rows > WGMMA_ROWS && batches * ceil_div(rows, WGMMA_ROWS) > lowering->target.processors ? 2 : 1;
    flash->block_keys = round_up(ceil_div(keys, ceil_div(keys, most_keys)), WGMMA_DEPTH);
    flash->row_tiles = expr_ceil_div(ctx, extents[ROLE_ROW], expr_int(ctx, flash->consumers * WGMMA_ROWS));
    bool has_many_tiles = batches * flash->row_tiles->max > lowering->target.processors;
    flash->pairs_tiles = has_many_tiles && expr_uses(mask, ROLE_ROW);
    flash->batch_jobs = expr_ceil_div(ctx, flash->row_tiles, expr_int(ctx, flash->pairs_tiles ? 2 : 1));
    flash->jobs = expr_mul(ctx, extents[ROLE_BATCH], flash->batch_jobs);
    return has_many_tiles;
}

static void choose_shape(const Lowering *lowering, Flash *flash)
{
    const Expr *extents = lowering->kernel->extents;
    int depth = round_up(extents[ROLE_INNER]->constant, WGMMA_DEPTH),
        columns = round_up(extents[ROLE_COLUMN]->constant, WGMMA_DEPTH);
    int most_keys = depth > WIDE_HEAD || columns > WIDE_HEAD ? MOST_BLOCK_KEYS / 2 : MOST_BLOCK_KEYS;
    bool has_many_tiles = flash_divide(lowering, flash, most_keys, flash->form.mask);
    size_feed(&flash->queries, flash->consumers * WGMMA_ROWS, depth, flash->consumers);
    size_feed(&flash->keys, flash->block_keys, depth, flash->consumers);
    size_feed(&flash->values, columns, flash->block_keys, flash->consumers);
    deal_stages(flash, ceil_div(extents[ROLE_KEY]->max, most_keys), has_many_tiles);
}

static FlashTile place_tile(const Flash *flash, Value batch, Value number)
{
    Emitter *e = flash->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int rows = flash->consumers * WGMMA_ROWS;
    FlashTile tile = {.batch = point_at(point_origin(e), ROLE_BATCH,
                                        emit_leaf(e, batch, e->kernel->extents[ROLE_BATCH]), NULL)};
    tile.row = expr_scale(ctx, emit_leaf(e, number, flash->row_tiles), rows);
    KeyRange keys = visible_keys(e, tile.batch, gen_opi(g, OP_MUL, number, rows), rows);
    Value last_key = gen_opi(g, OP_MAX, gen_opi(g, OP_SUB, keys.end, 1), 0);
    tile.first_block = gen_opi(g, OP_UDIV, gen_op(g, OP_MIN, keys.first, last_key), flash->block_keys);
    tile.end_block = gen_opi(g, OP_ADD, gen_opi(g, OP_UDIV, last_key, flash->block_keys), 1);
    tile.first_block = gpu_uniform(g, tile.first_block);
    tile.end_block = gpu_uniform(g, tile.end_block);
    return tile;
}

void flash_each_tile(const Flash *flash, void (*visit)(void *data, const FlashTile *tile), void *data)
{
    Emitter *e = flash->e;
    Gen *g = e->g;
    Value zero = gen_int(g, 0), one = gen_int(g, 1), block = gpu_block(g), blocks = gpu_block_count(g);
    Variable query_turn = gen_variable(g, "query_turn", zero), key_turn = gen_variable(g, "key_turn", zero);
    Value batch_jobs = gen_cast(g, emit_index(e, flash->batch_jobs), LANE_I32);
    Value last_tile = gen_opi(g, OP_SUB, gen_cast(g, emit_index(e, flash->row_tiles), LANE_I32), 1);
    GEN_FOR (g, job, block, gen_cast(g, emit_index(e, flash->jobs), LANE_I32), blocks) {
        Value batch = gen_op(g, OP_UDIV, job, batch_jobs), early = gen_op(g, OP_UREM, job, batch_jobs),
              late = gen_sub(g, last_tile, early);
        Value count = flash->pairs_tiles ? gen_add(g, one, gen_op(g, OP_NE, early, late)) : one;
        GEN_FOR (g, half, zero, count, one) {
            FlashTile tile = place_tile(flash, batch, gen_select(g, gen_is_zero(g, half), late, early));
            tile.query_turn = gen_get(g, query_turn);
            tile.first_turn = gen_get(g, key_turn);
            gen_set(g, query_turn, gen_add(g, tile.query_turn, one));
            gen_set(g, key_turn, gen_add(g, tile.first_turn, gen_sub(g, tile.end_block, tile.first_block)));
            visit(data, &tile);
        }
    }
}

static void fetch(Emitter *e, const Feed *feed, Value turn, TileOrigin origin)
{
    Gen *g = e->g;
    ring_wait_empty(g, &feed->ring, turn);
    Value barrier = ring_full_barrier(g, &feed->ring, turn);
    mbarrier_expect(g, barrier, feed->ring.stage_bytes);
    tile_load(e, &feed->tile, ring_stage(g, &feed->ring, turn), origin, barrier);
}

static void produce_tile(void *data, const FlashTile *tile)
{
    const Flash *flash = data;
    Emitter *e = flash->e;
    Gen *g = e->g;
    Value zero = gen_int(g, 0);
    GEN_IF (g, gen_is_zero(g, gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE))) {
        fetch(e, &flash->queries, tile->query_turn,
              (TileOrigin){tile->batch, gen_cast(g, emit_index(e, tile->row), LANE_I32), zero});
        GEN_FOR (g, block, tile->first_block, tile->end_block, gen_int(g, 1)) {
            Value turn = gen_add(g, tile->first_turn, gen_sub(g, block, tile->first_block));
            Value key = gen_opi(g, OP_MUL, block, flash->block_keys);
            fetch(e, &flash->keys, turn, (TileOrigin){tile->batch, key, zero});
            fetch(e, &flash->values, turn, (TileOrigin){tile->batch, zero, key});
        }
    }
    gpu_warp_sync(g);
}

static void allocate(Flash *flash)
{
    Emitter *e = flash->e;
    Feed *feeds[] = {&flash->queries, &flash->keys, &flash->values};
    Ring *rings[COUNT_OF(feeds)];
    for (int i = 0; i < COUNT_OF(feeds); i++) {
        rings[i] = &feeds[i]->ring;
        ring_allocate(e, rings[i]);
        tile_map(e, &feeds[i]->tile, flash->consumers * WARPGROUP);
    }
    epilogue_allocate(e, &flash->epilogue, flash->consumers * WARPGROUP_WARPS, SPARE_WORDS);
    rings_start(e, rings, COUNT_OF(rings));
}

bool gpu_wgmma_attention(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    Flash flash = {0};
    if (!lowering->target.has_wgmma || !describe(ctx, lowering->kernel, &flash))
        return false;
    choose_shape(lowering, &flash);
    bool moves_registers = flash.consumers > 1;
    Emitter *e = flash.e =
        launch_begin(lowering, flash.consumers * WARPGROUP + (moves_registers ? WARPGROUP : WARP_SIZE));
    Gen *g = e->g;
    e->launch->resident_blocks = 1;
    allocate(&flash);
    Value warp = gpu_warp(g);
    gpu_follow_previous(e);
    GEN_IF (g, gen_opi(g, OP_GE, warp, flash.consumers * WARPGROUP_WARPS)) {
        if (moves_registers)
            gpu_set_registers(g, PRODUCER_REGISTERS, false);
        GEN_IF (g, gen_opi(g, OP_EQ, warp, flash.consumers * WARPGROUP_WARPS))
            flash_each_tile(&flash, produce_tile, &flash);
        gen_else(g);
        if (moves_registers)
            gpu_set_registers(g, CONSUMER_REGISTERS, true);
        flash_consume(&flash, warp);
    }
    launch_end(e, expr_mul(ctx, serves, expr_min(ctx, flash.jobs, size_processors(ctx))));
    return true;
}
