/* Attention's consumers. While the tensor cores weigh one block's values, the warpgroup takes the next
 * block's softmax; and the warpgroups take turns to start their products, so that one's softmax meets the
 * other's. */
#include "backend/gpu/hopper/attention.h"

enum { FIRST_TURN_BARRIER = 1, WORDS_PER_STEP = 4 };

typedef struct {
    const Flash *flash;
    Value group;
    Expr row, lane; /* of the warp in the tile, and of the thread in the warp */
    Fragment scores, sums;
    Variable *weights; /* rounded, two to a word */
} Consumer;

static void start_scores(const Consumer *c, Value query_turn, Value turn)
{
    const Flash *flash = c->flash;
    Gen *g = flash->e->g;
    const Tile *queries = &flash->queries.tile, *keys = &flash->keys.tile;
    Value line = gen_opi(g, OP_MUL, c->group, WGMMA_ROWS);
    WgmmaOperand a = tile_operand(g, queries, ring_stage(g, &flash->queries.ring, query_turn), line);
    WgmmaOperand b = tile_operand(g, keys, ring_stage(g, &flash->keys.ring, turn), NULL);
    fragment_discard(g, c->scores);
    wgmma_fence(g);
    for (int depth = 0; depth < keys->depth; depth += WGMMA_DEPTH) {
        WgmmaOperand rows = tile_advance(g, queries, a, 0, depth);
        wgmma(g, c->scores, keys->load->dtype, rows, tile_advance(g, keys, b, 0, depth),
              gen_integer(g, LANE_I1, depth > 0));
    }
    wgmma_commit(g);
}

static void start_weighing(const Consumer *c, Value turn, Value accumulates)
{
    const Flash *flash = c->flash;
    Gen *g = flash->e->g;
    const Tile *values = &flash->values.tile;
    ring_wait_full(g, &flash->values.ring, turn);
    WgmmaOperand b = tile_operand(g, values, ring_stage(g, &flash->values.ring, turn), NULL);
    wgmma_fence(g);
    for (int step = 0; step < values->depth / WGMMA_DEPTH; step++) {
        Value words[WORDS_PER_STEP];
        for (int i = 0; i < WORDS_PER_STEP; i++)
            words[i] = gen_get(g, c->weights[step * WORDS_PER_STEP + i]);
        wgmma(g, c->sums, values->load->dtype, (WgmmaOperand){.words = words},
              tile_advance(g, values, b, 0, step * WGMMA_DEPTH), step ? NULL : accumulates);
    }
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
    Expr blocks = expr_ceil_div(e->ctx, e->kernel->extents[ROLE_KEY], expr_int(e->ctx, flash->block_keys));
    patch.column = expr_scale(e->ctx, emit_leaf(e, block, blocks), flash->block_keys);
    patch.columns = flash->block_keys;
    softmax_add_block(softmax, &patch, c->scores);
    fragment_pin(g, c->scores);
}

/* A fragment's pairs lie just as a left operand's words do. */
static void round_weights(const Consumer *c)
{
    Gen *g = c->flash->e->g;
    for (int pair = 0; pair < c->flash->block_keys / WORDS_PER_STEP; pair++) {
        Value halves =
            emit_convert(g, fragment_pair(g, c->scores, pair), DTYPE_F32, c->flash->values.tile.load->dtype);
        gen_set(g, c->weights[pair], gen_bitcast(g, halves, LANE_I32));
    }
}

static void await_turn(const Consumer *c)
{
    Gen *g = c->flash->e->g;
    if (c->flash->consumers > 1)
        gpu_barrier(g, gen_opi(g, OP_ADD, c->group, FIRST_TURN_BARRIER), 2 * WARPGROUP);
}

static void pass_turn(const Consumer *c)
{
    Gen *g = c->flash->e->g;
    Value next = gen_opi(g, OP_UREM, gen_opi(g, OP_ADD, c->group, 1), c->flash->consumers);
    if (c->flash->consumers > 1)
        gpu_barrier_arrive(g, gen_opi(g, OP_ADD, next, FIRST_TURN_BARRIER), 2 * WARPGROUP);
}

static void consume_tile(void *data, const FlashTile *tile)
{
    const Consumer *c = data;
    const Flash *flash = c->flash;
    Emitter *e = flash->e;
    Gen *g = e->g;
    Patch patch = {tile->batch, expr_add(e->ctx, tile->row, c->row), expr_int(e->ctx, 0), c->sums.columns,
                   c->lane};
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
        await_turn(c);
        start_scores(c, tile->query_turn, turn);
        start_weighing(c, previous, gen_opi(g, OP_GT, done, 1));
        pass_turn(c);
        finish_scores(c, &softmax, patch, gen_add(g, tile->first_block, done), turn, 1);
        finish_weighing(c, previous);
        softmax_rescale(&softmax, c->sums);
        round_weights(c);
    }
    ring_release(g, &flash->queries.ring, tile->query_turn);
    Value last = gen_opi(g, OP_SUB, gen_add(g, tile->first_turn, count), 1);
    start_weighing(c, last, gen_opi(g, OP_GT, count, 1));
    finish_weighing(c, last);
    softmax_finish(&softmax, c->sums);
    epilogue_run(&flash->epilogue, &patch, &c->sums);
}

void flash_consume(const Flash *flash, Value warp)
{
    Emitter *e = flash->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Consumer c = {flash, .group = gen_opi(g, OP_UDIV, warp, WARPGROUP_WARPS)};
    c.lane = emit_leaf(e, gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE), expr_int(ctx, WARP_SIZE));
    c.row = expr_scale(ctx, emit_leaf(e, warp, expr_int(ctx, flash->consumers * WARPGROUP_WARPS)), WARP_ROWS);
    c.scores = fragment_new(g, flash->block_keys);
    c.sums = fragment_new(g, flash->values.tile.lines);
    c.weights = NEW_ARRAY(&ctx->arena, Variable, flash->block_keys / WORDS_PER_STEP);
    for (int i = 0; i < flash->block_keys / WORDS_PER_STEP; i++)
        c.weights[i] = gen_variable(g, "weights", gen_int(g, 0));
    GEN_IF (g, gen_opi(g, OP_EQ, c.group, flash->consumers - 1))
        pass_turn(&c);
    flash_each_tile(flash, consume_tile, &c);
    GEN_IF (g, gen_is_zero(g, c.group))
        await_turn(&c);
}
