/* What the consuming warps of attention and of chains both do. */
#include "backend/gpu/hopper/attention.h"

enum { FIRST_TURN_BARRIER = 1 };

FlashWarp flash_warp(const Flash *flash, Value warp)
{
    Emitter *e = flash->e;
    Context *ctx = e->ctx;
    FlashWarp own = {.group = gen_opi(e->g, OP_UDIV, warp, WARPGROUP_WARPS)};
    own.lane = emit_leaf(e, gen_opi(e->g, OP_UREM, gpu_thread(e->g), WARP_SIZE), expr_int(ctx, WARP_SIZE));
    own.row =
        expr_scale(ctx, emit_leaf(e, warp, expr_int(ctx, flash->consumers * WARPGROUP_WARPS)), WARP_ROWS);
    return own;
}

Patch flash_patch(const Flash *flash, const FlashWarp *warp, const FlashTile *tile, int columns)
{
    Context *ctx = flash->e->ctx;
    return (Patch){tile->batch, expr_add(ctx, tile->row, warp->row), expr_int(ctx, 0), columns, warp->lane};
}

Patch flash_key_patch(const Flash *flash, Patch rows, Value block)
{
    Emitter *e = flash->e;
    Expr blocks = expr_ceil_div(e->ctx, e->kernel->extents[ROLE_KEY], expr_int(e->ctx, flash->block_keys));
    rows.column = expr_scale(e->ctx, emit_leaf(e, block, blocks), flash->block_keys);
    rows.columns = flash->block_keys;
    return rows;
}

Variable *flash_weights(const Flash *flash)
{
    Gen *g = flash->e->g;
    int count = flash->block_keys / WGMMA_DEPTH * WEIGHT_WORDS;
    Variable *words = NEW_ARRAY(&g->ctx->arena, Variable, count);
    for (int i = 0; i < count; i++)
        words[i] = gen_variable(g, "weights", gen_int(g, 0));
    return words;
}

void flash_await_turn(const Flash *flash, const FlashWarp *warp)
{
    Gen *g = flash->e->g;
    if (flash->consumers > 1)
        gpu_barrier(g, gen_opi(g, OP_ADD, warp->group, FIRST_TURN_BARRIER), 2 * WARPGROUP);
}

void flash_pass_turn(const Flash *flash, const FlashWarp *warp)
{
    Gen *g = flash->e->g;
    Value next = gen_opi(g, OP_UREM, gen_opi(g, OP_ADD, warp->group, 1), flash->consumers);
    if (flash->consumers > 1)
        gpu_barrier_arrive(g, gen_opi(g, OP_ADD, next, FIRST_TURN_BARRIER), 2 * WARPGROUP);
}

void flash_consume_tiles(const Flash *flash, const FlashWarp *warp,
                         void (*visit)(void *data, const FlashTile *tile), void *data)
{
    Gen *g = flash->e->g;
    GEN_IF (g, gen_opi(g, OP_EQ, warp->group, flash->consumers - 1))
        flash_pass_turn(flash, warp);
    flash_each_tile(flash, visit, data);
    GEN_IF (g, gen_is_zero(g, warp->group))
        flash_await_turn(flash, warp);
}

void start_tile_product(Gen *g, Fragment sums, const Tile *left, WgmmaOperand a, const Tile *right,
                        WgmmaOperand b)
{
    fragment_discard(g, sums);
    wgmma_fence(g);
    for (int depth = 0; depth < right->depth; depth += WGMMA_DEPTH) {
        WgmmaOperand rows = tile_advance(g, left, a, 0, depth);
        wgmma(g, sums, right->load->dtype, rows, tile_advance(g, right, b, 0, depth),
              gen_integer(g, LANE_I1, depth > 0));
    }
    wgmma_commit(g);
}

void add_weighted_tile(Gen *g, Fragment sums, const Variable *weights, const Tile *values, WgmmaOperand b,
                       Value accumulates)
{
    for (int step = 0; step < values->depth / WGMMA_DEPTH; step++) {
        Value words[WEIGHT_WORDS];
        for (int i = 0; i < WEIGHT_WORDS; i++)
            words[i] = gen_get(g, weights[step * WEIGHT_WORDS + i]);
        wgmma(g, sums, values->load->dtype, (WgmmaOperand){.words = words},
              tile_advance(g, values, b, 0, step * WGMMA_DEPTH), step ? NULL : accumulates);
    }
}
