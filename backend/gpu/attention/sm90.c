/* Attention and its backward pass on Hopper, after FlashAttention-3 (Shah and others, 2024). The kernel is
 * persistent and warp-specialized.
 *
 *   producer                                    consumer (one to four warpgroups, each with 64 rows)
 *   for each tile of rows:                      scores = Q * K^T, for the first block of the first tile
 *       find its visible blocks of keys         for each tile that arrives:
 *       load Q, and post a ticket beside it         for each of its blocks of keys:
 *       for each of those blocks:                       probs = f(scores)                       # flash.h
 *           load K                                      take the tensor cores
 *           load V                                      acc += probs * V;  scores = Q * next K^T
 *                                                       pass the tensor cores on, and wait for both
 *                                                   run each warp's epilogue
 *
 * The consumers take the tensor cores in a circle (ping-pong), so one makes its probs while another
 * multiplies. The next K may be the next tile's. A ticket tells the consumers where a tile lies and which
 * keys it sees, which may depend on data. */
#include "backend/gpu/attention/sm90.h"

#include <limits.h>

#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/scheduler.h"

/* These are the registers of a thread. */
enum {
    PRODUCER_REGISTERS = 24,
    CONSUMER_REGISTERS = 240,
    MANY_CONSUMERS_REGISTERS = 112,
    SPARE_REGISTERS = 32 /* for the epilogue's early loads */
};

enum { FIRST_PINGPONG_BARRIER = 1 };

/* These are the words of a ticket. TICKET_ROW is twice the tile's number, plus 1 if another ticket follows.
 */
enum { TICKET_BATCH, TICKET_ROW, TICKET_FIRST_BLOCK, TICKET_END_BLOCK, TICKET_WORDS };

typedef struct {
    Emitter *e;
    AttentionPlan *plan;
    Flash *flash;
    const Feed *rows, *keys, *values; /* the last two may be one */
    Scheduler scheduler;
    Value tickets; /* one for each stage of rows */
    Expr thread;   /* of a producer, in its warpgroup */
    Value warp, warpgroup;
    Expr warp_row;      /* of a consumer, in the tile */
    Variable iteration; /* of the keys and the values */
} Cta;

/* A tile of rows, and the blocks of keys that it sees: at least one. */
typedef struct {
    Point origin;
    Value first_block, end_block;
    Value iteration; /* of the rows */
    Value has_next;
} RowTile;

static Point tile_origin(const Cta *b, Value batch, Value number)
{
    Point origin = origin_at(b->e, point_origin(b->e), ROLE_BATCH, batch, 1);
    return origin_at(b->e, origin, ROLE_ROW, number, b->plan->sizes[ROLE_ROW]);
}

static SharedPlace ticket_place(const Cta *b, Value iteration)
{
    Gen *g = b->e->g;
    return (SharedPlace){.address = gen_mad(g, gen_opi(g, OP_UREM, iteration, b->rows->pipeline.stages),
                                            VECTOR_BYTES, b->tickets)};
}

/* Gives the place of a score vector's word for the row or the key at `position` in the tile. */
static SharedPlace vector_place(const Cta *b, const Feed *feed, Value stage, int number, Expr position)
{
    Emitter *e = b->e;
    int constant = (int)expr_terms(position).constant;
    Value address = gen_mad(e->g, emit_index(e, expr_offset(e->ctx, position, -constant)), WORD_BYTES, stage);
    return (SharedPlace){
        address, feed->vectors_offset + (number * b->plan->sizes[feed->role] + constant) * WORD_BYTES, NULL};
}

/* The producer */

static Value is_leader(const Cta *b)
{
    return gen_is_zero(b->e->g, emit_index(b->e, b->thread));
}

/* Gives this thread's point of the score vectors, and starts its loads. They travel while it waits for the
 * stage. */
static Point prepare_vectors(const Cta *b, const Feed *feed, Point origin)
{
    Emitter *e = b->e;
    Point point =
        tile_point(e, origin, feed->role,
                   expr_min(e->ctx, b->thread, expr_int(e->ctx, b->plan->sizes[feed->role] - 1)), 1);
    VEC_EACH (s, feed->vectors)
        emit_scalar(e, &point, *s);
    if (feed->key_mask)
        emit_scalar(e, &point, feed->key_mask);
    return point;
}

/* Each warp writes its words and its bits, and then arrives. */
static void write_vectors(const Cta *b, const Feed *feed, const Point *point, Value stage, Value barrier)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Value thread = emit_index(e, b->thread), is_first_lane = gen_is_zero(g, gpu_lane(g));
    if (feed->key_mask) {
        Value bits = gpu_ballot(g, emit_scalar(e, point, feed->key_mask));
        GEN_IF (g, is_first_lane)
            gpu_shared_store(g, gen_add(g, stage, gen_opi(g, OP_UDIV, thread, CHAR_BIT)), feed->tile_bytes,
                             bits);
    }
    GEN_IF (g, gen_opi(g, OP_LT, thread, b->plan->sizes[feed->role])) {
        for (int i = 0; i < feed->vectors.count; i++) {
            Value word = emit_scalar(e, point, feed->vectors.items[i]);
            word = type_of(word).element == ELEMENT_F32 ? word : gen_cast(g, word, ELEMENT_I32);
            shared_store(g, vector_place(b, feed, stage, i, b->thread), word);
        }
    }
    gpu_warp_sync(g);
    GEN_IF (g, is_first_lane)
        gpu_do(g, GPU_MBARRIER_ARRIVE, VALUES(barrier));
}

/* `ticket` is NULL unless the stage is one of rows. */
static void fill_stage(const Cta *b, const Feed *feed, Point origin, Value iteration, Value ticket)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    GEN_IF (g, feed_needs_threads(feed) ? ALWAYS : is_leader(b)) {
        Point point = prepare_vectors(b, feed, origin);
        pipeline_acquire(g, &feed->pipeline, iteration);
        Value stage = pipeline_stage(g, &feed->pipeline, iteration),
              barrier = pipeline_full_barrier(g, &feed->pipeline, iteration);
        GEN_IF (g, is_leader(b)) {
            if (ticket)
                shared_store(g, ticket_place(b, iteration), ticket);
            pipeline_expect(g, &feed->pipeline, iteration, feed->tile_bytes);
            for (const TileSource *source = feed->sources; source < feed->sources + feed->source_count;
                 source++)
                if (!source->is_alias)
                    source_load_by_tma(e, source, stage, origin, barrier);
        }
        if (feed_needs_threads(feed))
            write_vectors(b, feed, &point, stage, barrier);
    }
}

static void produce_tile(const Cta *b, Value batch, Value number, Value iteration, Value has_next)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    int block_keys = b->plan->sizes[ROLE_KEY];
    Point rows = tile_origin(b, batch, number);
    KeyRange keys = visible_keys(e, rows, b->plan->sizes[ROLE_ROW]);
    Value last_key = gen_opi(g, OP_MAX, gen_opi(g, OP_SUB, keys.end, 1), 0);
    Value first = gpu_uniform(g, gen_opi(g, OP_UDIV, gen_op(g, OP_MIN, keys.first, last_key), block_keys));
    Value end = gpu_uniform(g, gen_opi(g, OP_ADD, gen_opi(g, OP_UDIV, last_key, block_keys), 1));
    Value row = gen_mad(g, number, 2, gen_cast(g, has_next, ELEMENT_I32));
    Value iteration_of_block_0 = gen_sub(g, gen_get(g, b->iteration), first);
    gen_set(g, b->iteration, gen_add(g, iteration_of_block_0, end));
    fill_stage(b, b->rows, rows, iteration, gen_join(g, (Value[]){batch, row, first, end}, TICKET_WORDS));
    GEN_IF (g, feed_needs_threads(b->values) ? ALWAYS : is_leader(b)) {
        for (const Feed *feed = b->keys; feed <= b->values; feed++)
            source_resolve(e, feed->sources, feed->source_count, rows);
        GEN_FOR (g, counter, first, end, gen_int(g, 1)) {
            /* Else LLVM gives each address an induction variable, for which a producer has no registers. */
            Value block = gpu_pin(g, counter);
            Point origin = origin_at(e, rows, ROLE_KEY, block, block_keys);
            /* This starts the loads before the wait for K's stage. The emitter remembers them. */
            prepare_vectors(b, b->values, origin);
            for (const Feed *feed = b->keys; feed <= b->values; feed++)
                fill_stage(b, feed, origin, gen_add(g, iteration_of_block_0, block), NULL);
        }
    }
    gpu_warp_sync(g);
}

/* A job is one tile, counted from the end, and with pairs_tiles then also the one as far from the start. */
static void produce(Cta *b)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Scheduler *scheduler = &b->scheduler;
    Value zero = gen_int(g, 0), one = gen_int(g, 1),
          jobs = gen_cast(g, launch_size(e, scheduler->jobs), ELEMENT_I32);
    Value last_tile = gen_opi(
        g, OP_SUB, emit_word(e, tile_count(e->ctx, e->kernel, ROLE_ROW, b->plan->sizes[ROLE_ROW])), 1);
    Variable tiles = gen_variable(g, "tiles", zero);
    b->iteration = gen_variable(g, "iteration", zero);
    b->thread =
        emit_leaf(e, gen_opi(g, OP_UREM, gpu_thread(g), WGMMA.threads), expr_int(e->ctx, WGMMA.threads));
    GEN_FOR (g, job, scheduler->first_job, jobs, scheduler->job_stride) {
        Point origin = scheduler_origin(scheduler, job);
        Value early =
            emit_word(e, expr_div(e->ctx, origin.at[ROLE_ROW], expr_int(e->ctx, scheduler->sizes[ROLE_ROW])));
        Value late = gen_sub(g, last_tile, early), batch = emit_word(e, origin.at[ROLE_BATCH]);
        Value count = b->plan->pairs_tiles ? gen_add(g, one, gen_op(g, OP_NE, early, late)) : one;
        GEN_FOR (g, half, zero, count, one) {
            Value has_job = gen_op(g, OP_LT, gen_add(g, job, scheduler->job_stride), jobs);
            Value has_next = gen_op(g, OP_OR, has_job, gen_op(g, OP_LT, gen_add(g, half, one), count));
            Value iteration = gen_get(g, tiles);
            gen_set(g, tiles, gen_add(g, iteration, one));
            produce_tile(b, batch, gen_select(g, gen_is_zero(g, half), late, early), iteration, has_next);
        }
    }
}

/* The consumers */

static RowTile take_ticket(const Cta *b, Value iteration)
{
    Gen *g = b->e->g;
    Value ticket =
        gpu_uniform(g, shared_load(g, (VectorType){ELEMENT_I32, TICKET_WORDS}, ticket_place(b, iteration)));
    Value row = gen_element(g, ticket, TICKET_ROW), batch = gen_element(g, ticket, TICKET_BATCH);
    RowTile tile = {tile_origin(b, batch, gen_opi(g, OP_UDIV, row, 2)), .iteration = iteration};
    tile.origin.at[ROLE_ROW] = expr_add(b->e->ctx, tile.origin.at[ROLE_ROW], b->warp_row);
    tile.first_block = gen_element(g, ticket, TICKET_FIRST_BLOCK);
    tile.end_block = gen_element(g, ticket, TICKET_END_BLOCK);
    tile.has_next = gen_opi(g, OP_NE, gen_opi(g, OP_AND, row, 1), 0);
    return tile;
}

static void take_tensor_cores(const Cta *b)
{
    Gen *g = b->e->g;
    if (b->plan->consumers > 1)
        gpu_barrier(g, gen_opi(g, OP_ADD, b->warpgroup, FIRST_PINGPONG_BARRIER), 2 * WGMMA.threads);
}

static void pass_tensor_cores(const Cta *b)
{
    Gen *g = b->e->g;
    Value next = gen_opi(g, OP_UREM, gen_opi(g, OP_ADD, b->warpgroup, 1), b->plan->consumers);
    if (b->plan->consumers > 1)
        gpu_barrier_arrive(g, gen_opi(g, OP_ADD, next, FIRST_PINGPONG_BARRIER), 2 * WGMMA.threads);
}

/* Issues scores = Q * K^T. With two matmuls, the second's scores need the registers that hold the probs, so
 * it first waits for the P * V in flight. */
static void start_qk_matmuls(const Cta *b, Value row_iteration, Value iteration)
{
    Gen *g = b->e->g;
    for (int i = 0; i < b->flash->matmuls.count; i++) {
        MmaOperand q =
            source_operand(g, &b->rows->sources[i], pipeline_stage(g, &b->rows->pipeline, row_iteration));
        q = mma_operand_moved(g, q, ROLE_ROW, b->warpgroup, WGMMA.m);
        MmaOperand k =
            source_operand(g, &b->keys->sources[i], pipeline_stage(g, &b->keys->pipeline, iteration));
        if (i)
            wgmma_wait(g, 1);
        reg_tile_fill(g, &b->flash->scores[i], gen_undefined(g, ELEMENT_F32));
        wgmma_fence(g);
        tile_mma(b->e, &WGMMA, &b->flash->scores[i], q, k, b->plan->sizes[ROLE_K],
                 gen_integer(g, ELEMENT_I1, 0));
        wgmma_commit(g);
    }
}

/* Issues acc += probs * V. */
static void start_pv_matmuls(const Cta *b, Value stage, Value accumulates)
{
    Gen *g = b->e->g;
    wgmma_fence(g);
    for (int i = 0; i < b->flash->results.count; i++) {
        MmaOperand v = source_operand(g, &b->values->sources[b->plan->first_value + i], stage);
        tile_mma(b->e, &WGMMA, &b->flash->acc[i], (MmaOperand){.registers = &b->flash->probs[i]}, v,
                 b->plan->sizes[ROLE_KEY], accumulates);
    }
    wgmma_commit(g);
}

static void pin_all(Gen *g, const RegTile *tiles, int count)
{
    for (int i = 0; i < count; i++)
        reg_tile_pin(g, &tiles[i]);
}

/* Defines a feed's score vectors at a point, whose row or first key is at `position` in the tile. That serves
 * every point with the same row, or the same keys. */
static void read_vectors(const Cta *b, const Feed *feed, Value stage, const Point *point, Expr position)
{
    Gen *g = b->e->g;
    for (int i = 0; i < feed->vectors.count; i++) {
        Scalar s = feed->vectors.items[i];
        VectorType type = {s->dtype == DTYPE_F32 ? ELEMENT_F32 : ELEMENT_I32,
                           feed->role == ROLE_KEY ? point->width : 1};
        Value words = shared_load(g, type, vector_place(b, feed, stage, i, position));
        emit_define(b->e, point, s,
                    s->dtype == DTYPE_BOOL ? gen_opi(g, OP_NE, words, 0)
                                           : gen_cast(g, words, element_for(s->dtype)));
    }
}

/* Defines a bias at the four points of one ldmatrix, which has the 16 keys from `key` on. */
static void read_bias(const Cta *b, const TileSource *bias, Value stage, const Point *points, int key)
{
    Emitter *e = b->e;
    static const Mode LINES[][MAX_MODES] = {{{16, 1, 0}, {2, 0, 8}}, {{8, 0, 1}, {2, 8, 0}, {2, 0, 8}}};
    bool is_transposed = bias->tile.along == ROLE_ROW;
    Position line = modes_at(e->ctx, LINES[is_transposed], b->flash->scores->thread);
    SharedPlace place =
        shared_tile_place(e, &bias->tile, stage, ROLE_ROW, expr_add(e->ctx, b->warp_row, line.row),
                          expr_offset(e->ctx, line.column, key));
    place.offset += bias->offset;
    Value words = device_ops(e->g)->load_matrices(e->g, place, is_transposed);
    for (int i = 0; i < VECTOR_WORDS; i++)
        emit_define(e, &points[i], bias->scalar, gen_bitcast(e->g, gen_element(e->g, words, i), ELEMENT_I16));
}

/* A score mod that chooses by position may be proven to ignore some of the scores. */
static bool may_ignore_scores(const Cta *b)
{
    for (int i = 0; i < b->flash->results.count; i++) {
        ScalarList parts = scalar_parts(b->e->ctx, b->flash->mods[i], true);
        VEC_EACH (part, parts)
            if ((*part)->kind == SCALAR_INDEX && (*part)->roles & (ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_KEY)))
                return true;
    }
    return false;
}

static void apply_score_mods(const Cta *b, Point origin, Value stage)
{
    Emitter *e = b->e;
    const RegTile *scores = b->flash->scores;
    for (int i = 0; i < b->flash->matmuls.count && may_ignore_scores(b); i++)
        reg_tile_keep_alive(e, &scores[i]);
    for (int first = 0; first < scores->count; first += VECTOR_WORDS) {
        Point points[VECTOR_WORDS];
        for (int i = 0; i < VECTOR_WORDS; i++)
            points[i] = reg_tile_point(e, scores, origin, first + i);
        for (int i = b->plan->first_bias; i < b->values->source_count; i++)
            read_bias(b, &b->values->sources[i], stage, points, first / 2 * WGMMA.n);
        for (int i = 0; i < VECTOR_WORDS; i++) {
            if (reg_tile_row(scores, first + i) == 0)
                read_vectors(b, b->values, stage, &points[i],
                             reg_tile_position(e->ctx, scores, first + i).column);
            flash_apply_score_mods(b->flash, first + i, &points[i]);
        }
    }
}

/* Says where the operands of the Q * K^T lie that follows a block. */
typedef struct {
    Value row_iteration, iteration;
    Value ends_tile; /* NULL if the block never does */
} NextKeyBlock;

/* The pipelines are waited for while the tensor cores are busy. `next` is NULL for a tile's last block, if no
 * Q * K^T follows it. */
static void consume_block(const Cta *b, const RowTile *tile, Value block, const NextKeyBlock *next)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Flash *flash = b->flash;
    Value iteration = gen_get(g, b->iteration), is_first = gen_op(g, OP_EQ, block, tile->first_block);
    gen_set(g, b->iteration, gen_opi(g, OP_ADD, iteration, 1));
    /* This block's Q * K^T was finished by the block before, or by start_afresh. So K is free, and after a
     * tile's last block so is Q. */
    if (b->values != b->keys)
        pipeline_release(g, &b->keys->pipeline, iteration);
    if (!next || next->ends_tile)
        GEN_IF (g, next ? next->ends_tile : ALWAYS)
            pipeline_release(g, &b->rows->pipeline, tile->iteration);

    Point origin = origin_at(e, tile->origin, ROLE_KEY, block, b->plan->sizes[ROLE_KEY]);
    Value stage = pipeline_stage(g, &b->values->pipeline, iteration);
    if (flash_has_score_mod(flash))
        apply_score_mods(b, origin, stage);
    flash_apply_masks(flash, origin);
    if (flash->key_mask)
        flash_apply_key_bits(
            flash, gpu_shared_load(g, (VectorType){ELEMENT_I32, VECTOR_WORDS}, stage, b->values->tile_bytes));
    flash_make_probs(flash, origin, is_first);

    take_tensor_cores(b);
    start_pv_matmuls(b, stage, gen_not(g, is_first));
    if (next && next->ends_tile)
        GEN_IF (g, next->ends_tile)
            pipeline_wait(e, &b->rows->pipeline, next->row_iteration);
    if (next) {
        pipeline_wait(e, &b->keys->pipeline, next->iteration);
        start_qk_matmuls(b, next->row_iteration, next->iteration);
    }
    pass_tensor_cores(b);
    /* The next block's biases and score vectors lie in its stage of values, which is waited for before this
     * block's is released. */
    ASSERT(!next || b->values->pipeline.stages > 1);
    if (next && b->values != b->keys)
        pipeline_wait(e, &b->values->pipeline, next->iteration);
    wgmma_wait(g, 0);
    pin_all(g, flash->scores, next ? flash->matmuls.count : 0);
    pin_all(g, flash->acc, flash->results.count);
    pipeline_release(g, &b->values->pipeline, iteration);
}

/* The very last block repeats its own Q * K^T and drops the result, since ptxas finds no registers for one in
 * a branch. It has released those stages, but the producer has nothing more to load into them. */
static void walk_into_next_tile(const Cta *b, const RowTile *tile)
{
    Gen *g = b->e->g;
    GEN_FOR (g, block, tile->first_block, tile->end_block, gen_int(g, 1)) {
        Value is_last = gen_op(g, OP_EQ, gen_opi(g, OP_ADD, block, 1), tile->end_block);
        Value goes_on = gen_cast(g, gen_op(g, OP_OR, tile->has_next, gen_not(g, is_last)), ELEMENT_I32);
        NextKeyBlock next = {.iteration = gen_add(g, gen_get(g, b->iteration), goes_on),
                             .ends_tile = is_last};
        next.row_iteration =
            gen_add(g, tile->iteration, gen_cast(g, gen_both(g, is_last, tile->has_next), ELEMENT_I32));
        consume_block(b, tile, block, &next);
    }
}

static void walk_to_end(const Cta *b, const RowTile *tile)
{
    Gen *g = b->e->g;
    Value last = gen_opi(g, OP_SUB, tile->end_block, 1);
    if (b->e->kernel->extents[ROLE_KEY]->max > b->plan->sizes[ROLE_KEY])
        GEN_FOR (g, block, tile->first_block, last, gen_int(g, 1))
            consume_block(
                b, tile, block,
                &(NextKeyBlock){tile->iteration, gen_opi(g, OP_ADD, gen_get(g, b->iteration), 1), NULL});
    consume_block(b, tile, last, NULL);
}

/* Computes a tile's first scores, where no earlier block has. */
static void start_afresh(const Cta *b, Value row_iteration)
{
    Emitter *e = b->e;
    Value iteration = gen_get(e->g, b->iteration);
    pipeline_wait(e, &b->rows->pipeline, row_iteration);
    pipeline_wait(e, &b->keys->pipeline, iteration);
    start_qk_matmuls(b, row_iteration, iteration);
    pipeline_wait(e, &b->values->pipeline, iteration);
    wgmma_wait(e->g, 0);
    pin_all(e->g, b->flash->scores, b->flash->matmuls.count);
}

/* With one stage, the next tile's rows are still on their way while this one ends. */
static bool overlaps_tiles(const Cta *b)
{
    return b->rows->pipeline.stages > 1;
}

/* Returns whether another tile follows. */
static Value consume_tile(const Cta *b, Value iteration)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Flash *flash = b->flash;
    RowTile tile = take_ticket(b, iteration);
    for (int row = 0; row < reg_tile_row_count(flash->acc); row++) {
        Expr position = reg_tile_position(e->ctx, flash->acc, reg_tile_row_start(flash->acc, row)).row;
        Point point = tile_point(e, tile.origin, ROLE_ROW, position, 1);
        read_vectors(b, b->rows, pipeline_stage(g, &b->rows->pipeline, iteration), &point,
                     expr_add(e->ctx, b->warp_row, position));
    }
    flash_begin_tile(flash, tile.origin);
    gpu_warp_sync(g); /* all lanes have read the stage before one releases it */
    for (int i = 0; i < flash->results.count; i++)
        wgmma_clear(g, &flash->acc[i]);
    (overlaps_tiles(b) ? walk_into_next_tile : walk_to_end)(b, &tile);
    flash_end_tile(flash, tile.origin);
    warp_epilogue_run(&b->plan->epilogue, tile.origin, flash->acc);
    return tile.has_next;
}

static void consume(Cta *b)
{
    Emitter *e = b->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const int *sizes = b->plan->sizes;
    int warps = warpgroup_warps(&g->target);
    Value zero = gen_int(g, 0);
    Expr lane = emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g)));
    flash_allocate(e, b->flash, accumulator_layout(&WGMMA, 1, sizes[ROLE_KEY]),
                   accumulator_layout(&WGMMA, 1, sizes[ROLE_COLUMN]), lane);
    b->plan->epilogue.shape = b->flash->acc[0];
    b->warpgroup = gen_opi(g, OP_UDIV, b->warp, warps);
    b->warp_row =
        expr_scale(ctx, emit_leaf(e, b->warp, expr_int(ctx, b->plan->consumers * warps)), WGMMA.m / warps);
    b->iteration = gen_variable(g, "iteration", zero);
    Variable tiles = gen_variable(g, "tiles", zero),
             goes_on = gen_variable(g, "goes_on", gen_integer(g, ELEMENT_I1, 1));
    /* The last consumer gives the first its first go, and the first takes the very last pass. */
    GEN_IF (g, gen_opi(g, OP_EQ, b->warpgroup, b->plan->consumers - 1))
        pass_tensor_cores(b);
    if (overlaps_tiles(b))
        start_afresh(b, zero);
    GEN_WHILE (g, gen_get(g, goes_on)) {
        Value iteration = gen_get(g, tiles);
        gen_set(g, tiles, gen_opi(g, OP_ADD, iteration, 1));
        if (!overlaps_tiles(b))
            start_afresh(b, iteration);
        gen_set(g, goes_on, consume_tile(b, iteration));
    }
    GEN_IF (g, gen_is_zero(g, b->warpgroup))
        take_tensor_cores(b);
}

/* The launch */

static void allocate(Cta *b, int consumer_warps)
{
    Emitter *e = b->e;
    AttentionPlan *plan = b->plan;
    Pipeline *pipelines[FEED_COUNT];
    for (int i = 0; i < plan->feed_count; i++) {
        Feed *feed = &plan->feeds[i];
        pipelines[i] = &feed->pipeline;
        feed->pipeline.memory =
            gpu_shared(e, feed->pipeline.stages * feed->pipeline.stage_bytes, SWIZZLE_PERIOD);
        for (TileSource *source = feed->sources; source < feed->sources + feed->source_count; source++)
            if (!source->is_alias)
                source_map(e, source, consumer_warps * warp_size(e->g));
    }
    warp_epilogue_allocate(e, &plan->epilogue, consumer_warps, SPARE_REGISTERS);
    b->tickets = gpu_shared(e, b->rows->pipeline.stages * VECTOR_BYTES, VECTOR_BYTES);
    pipelines_start(e, pipelines, plan->feed_count);
}

/* One warp produces, unless a feed needs a warpgroup. Only a whole warpgroup can give its registers away. */
bool gpu_sm90_attention(Lowering *lowering, Expr serves)
{
    AttentionPlan plan;
    if (!sm90_attention_plan(lowering, &plan))
        return false;
    Cta b = {NULL,
             &plan,
             &plan.flash,
             &plan.feeds[FEED_ROWS],
             &plan.feeds[FEED_KEYS],
             .values = &plan.feeds[plan.feed_count - 1]};
    bool needs_threads = feed_needs_threads(b.rows) || feed_needs_threads(b.values),
         moves_registers = plan.consumers > 1;
    int rows = plan.sizes[ROLE_ROW], consumer_warps = plan.consumers * warpgroup_warps(&lowering->target);
    Emitter *e = b.e = launch_begin(
        lowering, plan.consumers * WGMMA.threads +
                      (needs_threads || moves_registers ? WGMMA.threads : lowering->target.warp_size));
    Gen *g = e->g;
    e->launch->resident_blocks = 1;
    launch_describe(e, "wgmma %s, %d-row tiles%s", plan.flash.has_softmax ? "attention" : "b2b matmul", rows,
                    plan.pairs_tiles ? ", two to a job" : "");
    allocate(&b, consumer_warps);
    b.scheduler = (Scheduler){
        e, {[ROLE_ROW] = plan.pairs_tiles ? 2 * rows : rows}, ROLE_ROW, ROLE_COLUMN, .is_persistent = true};
    Expr blocks = scheduler_begin(&b.scheduler);
    b.warp = gpu_uniform_warp(g);
    gpu_grid_dependency_wait(e);
    GEN_IF (g, gen_opi(g, OP_GE, b.warp, consumer_warps)) {
        if (moves_registers)
            gpu_do(g, GPU_YIELD_REGISTERS, VALUES(gen_int(g, PRODUCER_REGISTERS)));
        GEN_IF (g, needs_threads ? ALWAYS : gen_opi(g, OP_EQ, b.warp, consumer_warps))
            produce(&b);
        gen_else(g);
        if (moves_registers)
            gpu_do(g, GPU_TAKE_REGISTERS,
                   VALUES(gen_int(g, plan.consumers > 2 ? MANY_CONSUMERS_REGISTERS : CONSUMER_REGISTERS)));
        consume(&b);
    }
    launch_end(e, expr_mul(e->ctx, serves, blocks));
    return true;
}
