/* A chain's consumers. A warpgroup starts the weighings of one block and the products of the next together,
 * and then leaves the tensor cores to the other warpgroup while it turns those products into weights. */
#include "backend/gpu/hopper/chain.h"

enum { QUAD = 4, PAIR_COLUMNS = 8 };

typedef struct {
    const Chained *chain;
    FlashWarp warp;
    Fragment products[MAX_LINKS], sums[MAX_LINKS];
    Variable *weights[MAX_LINKS]; /* rounded, two to a word; they lie just as a fragment's pairs do */
} Consumer;

static WgmmaOperand slot_operand(Gen *g, const Slot *slot, const Ring *ring, Value turn, Value line)
{
    return tile_operand(g, &slot->tile, gen_opi(g, OP_ADD, ring_stage(g, ring, turn), slot->offset), line);
}

static void start_product(const Consumer *c, int number, Value query_turn, Value turn)
{
    const Flash *flash = &c->chain->flash;
    Gen *g = flash->e->g;
    const Slot *left = &c->chain->lefts[number], *right = &c->chain->rights[number];
    WgmmaOperand a = slot_operand(g, left, &flash->queries.ring, query_turn,
                                  gen_opi(g, OP_MUL, c->warp.group, WGMMA_ROWS));
    WgmmaOperand b = slot_operand(g, right, &flash->keys.ring, turn, NULL);
    start_tile_product(g, c->products[number], &left->tile, a, &right->tile, b);
}

static void start_weighings(const Consumer *c, Value turn, Value accumulates)
{
    const Chained *chain = c->chain;
    Gen *g = chain->flash.e->g;
    wgmma_fence(g);
    for (int i = 0; i < chain->results.count; i++) {
        const Slot *values = &chain->weighings[i].values;
        WgmmaOperand b = slot_operand(g, values, &chain->flash.keys.ring, turn, NULL);
        add_weighted_tile(g, c->sums[i], c->weights[i], &values->tile, b, accumulates);
    }
    wgmma_commit(g);
}

static void finish_products(const Consumer *c)
{
    Gen *g = c->chain->flash.e->g;
    wgmma_wait(g, 0);
    for (int i = 0; i < c->chain->products.count; i++)
        fragment_pin(g, c->products[i]);
}

static void hide_weights(const Consumer *c, const Patch *patch)
{
    const Chained *chain = c->chain;
    Emitter *e = chain->flash.e;
    Gen *g = e->g;
    Value is_whole = NULL;
    for (int i = 0; i < chain->results.count; i++)
        is_whole = gen_both(g, is_whole, hides_nothing(e, patch, chain->weighings[i].mask));
    if (!is_whole)
        return;
    /* A test that only the run can decide keeps the branch even where its outcome is known. Without it some
     * weights would be constants, and their products dead, for which ptxas finds no registers. */
    Value is_running = gen_opi(g, OP_GT, launch_size(e, size_processors(e->ctx)), 0);
    GEN_IF (g, gen_both(g, is_running, gen_not(g, is_whole))) {
        for (int pair = 0; pair < patch->columns / QUAD; pair++) {
            Point point = patch_pair(e, patch, ROLE_KEY, pair);
            for (int i = 0; i < chain->results.count; i++) {
                Value is_seen = emit_is_on(e, &point, chain->weighings[i].mask, ROLE_BIT(ROLE_KEY));
                Value kept = gen_splat(g, is_seen ? is_seen : gen_integer(g, LANE_I1, 1), 2);
                Value low = gen_select(g, gen_lane(g, kept, 0), gen_int(g, UINT16_MAX), gen_int(g, 0));
                Value bits = gen_select(g, gen_lane(g, kept, 1), gen_opi(g, OP_OR, low, ~UINT16_MAX), low);
                gen_set(g, c->weights[i][pair], gen_op(g, OP_AND, gen_get(g, c->weights[i][pair]), bits));
            }
        }
    }
}

static void make_weights(const Consumer *c, Patch patch, Value block, Value turn)
{
    const Chained *chain = c->chain;
    Emitter *e = chain->flash.e;
    Gen *g = e->g;
    patch = flash_key_patch(&chain->flash, patch, block);
    Value quad_lane = gen_opi(g, OP_UREM, gpu_thread(g), QUAD);
    Value notes = gen_mad(g, quad_lane, 2 * NOTE_BYTES, ring_stage(g, &chain->flash.keys.ring, turn));
    for (int pair = 0; pair < patch.columns / QUAD; pair++) {
        Point point = patch_pair(e, &patch, ROLE_KEY, pair);
        for (int i = 0; i < chain->notes.count && pair % THREAD_ROWS == 0; i++) {
            int offset =
                chain->notes_offset + (i * patch.columns + pair / THREAD_ROWS * PAIR_COLUMNS) * NOTE_BYTES;
            emit_define(e, &point, chain->notes.items[i],
                        gpu_shared_load(g, (Form){LANE_F32, 2}, notes, offset));
        }
        for (int i = 0; i < chain->products.count; i++)
            emit_define(e, &point, chain->products.items[i], fragment_pair(g, c->products[i], pair));
        for (int i = 0; i < chain->results.count; i++) {
            Value weights = gen_splat(g, emit_scalar(e, &point, chain->weighings[i].core), 2);
            gen_set(g, c->weights[i][pair], gen_bitcast(g, weights, LANE_I32));
        }
    }
    hide_weights(c, &patch);
}

static void begin_tile(const Consumer *c, const FlashTile *tile, const Patch *patch)
{
    const Chained *chain = c->chain;
    Emitter *e = chain->flash.e;
    Gen *g = e->g;
    for (int i = 0; i < chain->results.count * THREAD_ROWS; i++) {
        Point point = patch_pair(e, patch, ROLE_COLUMN, i % THREAD_ROWS);
        emit_invariants(e, &point, chain->weighings[i / THREAD_ROWS].core,
                        ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
    ring_wait_full(g, &chain->flash.queries.ring, tile->query_turn);
    ring_wait_full(g, &chain->flash.keys.ring, tile->first_turn);
    for (int i = 0; i < chain->products.count; i++)
        start_product(c, i, tile->query_turn, tile->first_turn);
    finish_products(c);
    for (int i = 0; i < chain->results.count; i++)
        fragment_discard(g, c->sums[i]);
}

static void consume_tile(void *data, const FlashTile *tile)
{
    const Consumer *c = data;
    const Chained *chain = c->chain;
    const Flash *flash = &chain->flash;
    Gen *g = flash->e->g;
    Patch patch = flash_patch(flash, &c->warp, tile, c->sums[0].columns);
    Value last = gen_opi(g, OP_SUB, gen_sub(g, tile->end_block, tile->first_block), 1);
    begin_tile(c, tile, &patch);
    GEN_FOR (g, done, gen_int(g, 0), last, gen_int(g, 1)) {
        Value turn = gen_add(g, tile->first_turn, done), next = gen_opi(g, OP_ADD, turn, 1);
        make_weights(c, patch, gen_add(g, tile->first_block, done), turn);
        ring_wait_full(g, &flash->keys.ring, next);
        flash_await_turn(flash, &c->warp);
        start_weighings(c, turn, gen_opi(g, OP_GT, done, 0));
        start_product(c, 0, tile->query_turn, next);
        /* A second product takes the registers of the weights. */
        wgmma_wait(g, 1);
        if (chain->products.count > 1)
            start_product(c, 1, tile->query_turn, next);
        flash_pass_turn(flash, &c->warp);
        ring_release(g, &flash->keys.ring, turn);
        finish_products(c);
    }
    ring_release(g, &flash->queries.ring, tile->query_turn);
    Value turn = gen_add(g, tile->first_turn, last);
    make_weights(c, patch, gen_add(g, tile->first_block, last), turn);
    start_weighings(c, turn, gen_opi(g, OP_GT, last, 0));
    wgmma_wait(g, 0);
    for (int i = 0; i < chain->results.count; i++)
        fragment_pin(g, c->sums[i]);
    ring_release(g, &flash->keys.ring, turn);
    epilogue_run(&flash->epilogue, &patch, c->sums);
}

void chain_consume(const Chained *chain, Value warp)
{
    const Flash *flash = &chain->flash;
    Gen *g = flash->e->g;
    Consumer c = {.chain = chain, .warp = flash_warp(flash, warp)};
    for (int i = 0; i < chain->products.count; i++)
        c.products[i] = fragment_new(g, flash->block_keys);
    for (int i = 0; i < chain->results.count; i++) {
        c.sums[i] = fragment_new(g, chain->weighings[i].values.tile.lines);
        c.weights[i] = flash_weights(flash);
    }
    flash_consume_tiles(flash, &c.warp, consume_tile, &c);
}
