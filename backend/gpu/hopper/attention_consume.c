/* Attention's consumers. While the tensor cores weigh one block's values, the warpgroup takes the next
 * block's softmax; and the warpgroups take turns to start their products, so that one's softmax meets the
 * other's. */
#include "backend/gpu/hopper/attention.h"

typedef struct {
    const Flash *flash;
    FlashWarp warp;
    Fragment scores, sums;
    Variable *weights; /* rounded, two to a word */
} Consumer;

static void start_scores(const Consumer *c, Value query_turn, Value turn)
{
    const Flash *flash = c->flash;
    Gen *g = flash->e->g;
    const Tile *queries = &flash->queries.tile, *keys = &flash->keys.tile;
    Value line = gen_opi(g, OP_MUL, c->warp.group, WGMMA_ROWS);
    WgmmaOperand a = tile_operand(g, queries, ring_stage(g, &flash->queries.ring, query_turn), line);
    WgmmaOperand b = tile_operand(g, keys, ring_stage(g, &flash->keys.ring, turn), NULL);
    start_tile_product(g, c->scores, queries, a, keys, b);
}

static void start_weighing(const Consumer *c, Value turn, Value accumulates)
{
    const Flash *flash = c->flash;
    Gen *g = flash->e->g;
    const Tile *values = &flash->values.tile;
    ring_wait_full(g, &flash->values.ring, turn);
    WgmmaOperand b = tile_operand(g, values, ring_stage(g, &flash->values.ring, turn), NULL);
    wgmma_fence(g);
    add_weighted_tile(g, c->sums, c->weights, values, b, accumulates);
    wgmma_commit(g);
}

static void finish_weighing(const Consumer *c, Value turn)
{
    Gen *g = c->flash->e->g;
    wgmma_wait(g, 0);
    fragment_pin(g, c->sums);
    ring_release(g, &c->flash->values.ring, turn);
}

static void finish_scores(const Consumer *c, Softmax *softmax, Patch patch, Value block, Value turn,
                          int pending)
{
    const Flash *flash = c->flash;
    Emitter *e = flash->e;
    Gen *g = e->g;
    wgmma_wait(g, pending);
    fragment_pin(g, c->scores);
    ring_release(g, &flash->keys.ring, turn);
    patch = flash_key_patch(flash, patch, block);
    softmax_add_block(softmax, &patch, c->scores);
    fragment_pin(g, c->scores);
}

/* A fragment's pairs lie just as a left operand's words do. */
static void round_weights(const Consumer *c)
{
    Gen *g = c->flash->e->g;
    for (int pair = 0; pair < c->flash->block_keys / WEIGHT_WORDS; pair++) {
        Value halves =
            emit_convert(g, fragment_pair(g, c->scores, pair), DTYPE_F32, c->flash->values.tile.load->dtype);
        gen_set(g, c->weights[pair], gen_bitcast(g, halves, LANE_I32));
    }
}

static void consume_tile(void *data, const FlashTile *tile)
{
    const Consumer *c = data;
    const Flash *flash = c->flash;
    Emitter *e = flash->e;
    Gen *g = e->g;
    Patch patch = flash_patch(flash, &c->warp, tile, c->sums.columns);
    Softmax softmax = softmax_begin(e, &flash->form);
    Value count = gen_sub(g, tile->end_block, tile->first_block);
    ring_wait_full(g, &flash->queries.ring, tile->query_turn);
    ring_wait_full(g, &flash->keys.ring, tile->first_turn);
    start_scores(c, tile->query_turn, tile->first_turn);
    finish_scores(c, &softmax, patch, tile->first_block, tile->first_turn, 0);
    round_weights(c);
    fragment_discard(g, c->sums);
    GEN_FOR (g, done, gen_int(g, 1), count, gen_int(g, 1)) {
        Value turn = gen_add(g, tile->first_turn, done), previous = gen_opi(g, OP_SUB, turn, 1);
        ring_wait_full(g, &flash->keys.ring, turn);
        flash_await_turn(flash, &c->warp);
        start_scores(c, tile->query_turn, turn);
        start_weighing(c, previous, gen_opi(g, OP_GT, done, 1));
        flash_pass_turn(flash, &c->warp);
        finish_scores(c, &softmax, patch, gen_add(g, tile->first_block, done), turn, 1);
        finish_weighing(c, previous);
        softmax_rescale(&softmax, c->sums);
        round_weights(c);
    }
    ring_release(g, &flash->queries.ring, tile->query_turn);
    Value last = gen_opi(g, OP_SUB, gen_add(g, tile->first_turn, count), 1);
    start_weighing(c, last, gen_opi(g, OP_GT, count, 1));
    finish_weighing(c, last);
    softmax_finish(&softmax, &patch, c->sums);
    epilogue_run(&flash->epilogue, &patch, &c->sums);
}

void flash_consume(const Flash *flash, Value warp)
{
    Gen *g = flash->e->g;
    Consumer c = {flash, .warp = flash_warp(flash, warp)};
    c.scores = fragment_new(g, flash->block_keys);
    c.sums = fragment_new(g, flash->values.tile.lines);
    c.weights = flash_weights(flash);
    flash_consume_tiles(flash, &c.warp, consume_tile, &c);
}
