/* Chooses what Hopper's attention kernel stages, the size of its tiles, and the depth of its pipelines. */
#include "backend/gpu/attention/sm90.h"
#include "backend/gpu/vectors.h"

#include <math.h>

enum {
    GRAIN = 16, /* of every size but the rows */
    MOST_BLOCK_KEYS = 128,
    NARROW_HEAD = 64,
    WIDE_HEAD = 128,
    MANY_CONSUMERS = 4,
    MOST_STAGES = 4,
    BARRIER_ROOM = 1024
};

/* This is the time of a row with MANY_CONSUMERS, over its time with two. */
static const double MANY_CONSUMERS_COST = 0.85;

static int round_up(int64_t value, int multiple)
{
    return (int)ceil_div(value, multiple) * multiple;
}

static bool add_source(const Lowering *lowering, Feed *feed, Scalar operand, Role outer, Role k)
{
    ASSERT(feed->source_count < COUNT_OF(feed->sources));
    return dtype_is_half(operand->dtype) &&
           source_by_tma(lowering, operand, outer, k, &feed->sources[feed->source_count++]);
}

static void find_biases(const Lowering *lowering, AttentionPlan *plan, Feed *feed)
{
    uint64_t both = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_KEY);
    ScalarList parts = scalar_parts(lowering->ctx, plan->flash.mods[0], true);
    VEC_EACH (s, parts) {
        TileSource bias;
        if (((*s)->roles & both) == both && feed->source_count < plan->first_bias + MAX_BIASES &&
            dtype_is_half((*s)->dtype) && source_by_tma(lowering, *s, ROLE_ROW, ROLE_KEY, &bias))
            feed->sources[feed->source_count++] = bias;
    }
}

/* `seen` has the scalars that have been looked at, or are to be passed over. */
static void collect_vectors(Context *ctx, Feed *feed, Scalar s, Map *seen)
{
    if (map_get(seen, s) || scalar_is_root(s) || s->kind == SCALAR_INDEX)
        return;
    map_put(&ctx->arena, seen, s, s);
    if (dtype_bytes(s->dtype) <= WORD_BYTES && is_function_of(ctx, s, feed->role) &&
        feed->vectors.count < MAX_SCORE_VECTORS) {
        VEC_PUSH(&ctx->arena, feed->vectors, s);
        return;
    }
    for (int i = 0; i < s->count; i++)
        collect_vectors(ctx, feed, s->operands[i], seen);
}

static void find_vectors(Context *ctx, const Flash *flash, Feed *feed, Role role)
{
    Map seen = {0};
    feed->role = role;
    if (flash->power) {
        map_put(&ctx->arena, &seen, flash->power, flash->power);
        collect_vectors(ctx, feed, flash->exponent, &seen);
    }
    for (int i = 0; i < flash->results.count; i++)
        collect_vectors(ctx, feed, flash->mods[i], &seen);
}

static bool describe(const Lowering *lowering, AttentionPlan *plan)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    Flash *flash = &plan->flash;
    *plan = (AttentionPlan){.flash = flash_plan(ctx, kernel, true)};
    flash->softmax.is_lazy = !flash_shows_row_max(kernel);
    plan->feed_count = flash->has_softmax ? FEED_COUNT : FEED_VALUES;
    plan->epilogue = warp_epilogue_plan(ctx, flash_epilogue_kernel(ctx, kernel), flash->results);
    Feed *last = &plan->feeds[plan->feed_count - 1];
    bool fits = flash->matmuls.count;
    VEC_EACH (matmul, flash->matmuls)
        fits = fits &&
               add_source(lowering, &plan->feeds[FEED_ROWS], (*matmul)->operands[0], ROLE_ROW, ROLE_K) &&
               add_source(lowering, &plan->feeds[FEED_KEYS], (*matmul)->operands[1], ROLE_KEY, ROLE_K);
    plan->first_value = last->source_count;
    VEC_EACH (result, flash->results)
        fits = fits && add_source(lowering, last, (*result)->operands[1], ROLE_COLUMN, ROLE_KEY);
    plan->first_bias = last->source_count;
    last->key_mask = flash->key_mask;
    find_vectors(ctx, flash, last, ROLE_KEY);
    find_biases(lowering, plan, last);
    if (!flash->has_softmax)
        find_vectors(ctx, flash, &plan->feeds[FEED_ROWS], ROLE_ROW);
    return fits;
}

static void size_feed(const Lowering *lowering, AttentionPlan *plan, int number)
{
    Feed *feed = &plan->feeds[number];
    int warps = warpgroup_warps(&lowering->target);
    feed->tile_bytes = 0;
    for (int i = 0; i < feed->source_count; i++) {
        if (number == FEED_KEYS && i >= plan->flash.matmuls.count)
            flash_place_values(&plan->flash, lowering, &feed->sources[i], feed->sources, plan->sizes,
                               &feed->tile_bytes);
        else
            source_place(&feed->sources[i], plan->sizes, &feed->tile_bytes);
    }
    feed->vectors_offset = feed->tile_bytes + (feed->key_mask ? VECTOR_BYTES : 0);
    int bytes = feed->vectors_offset + feed->vectors.count * plan->sizes[feed->role] * WORD_BYTES;
    feed->pipeline = (Pipeline){1, round_up(bytes, SWIZZLE_PERIOD),
                                .producers = 1 + (feed_needs_threads(feed) ? warps : 0),
                                .consumers = plan->consumers * warps, .multicast = 1};
}

/* Gives each pipeline in order one more stage, while there is room and use for it. Returns whether the values
 * got the second that they had use for. */
static bool deal_forward_stages(AttentionPlan *plan, int room, int64_t key_blocks, bool has_many_tiles)
{
    static const int ORDER[] = {FEED_KEYS, FEED_VALUES, FEED_ROWS};
    for (int stages = 2; stages <= MOST_STAGES; stages++) {
        for (int i = 0; i < COUNT_OF(ORDER); i++) {
            Pipeline *pipeline = &plan->feeds[ORDER[i]].pipeline;
            bool is_useful = ORDER[i] == FEED_ROWS ? has_many_tiles && stages == 2
                                                   : has_many_tiles || key_blocks >= stages;
            if (is_useful && pipeline->stage_bytes <= room) {
                pipeline->stages++;
                room -= pipeline->stage_bytes;
            }
        }
    }
    return room >= 0 &&
           (plan->feeds[FEED_VALUES].pipeline.stages > 1 || (!has_many_tiles && key_blocks == 1));
}

/* The rows get a second stage if that leaves the keys three. Returns whether the keys got two. */
static bool deal_b2b_stages(AttentionPlan *plan, int room)
{
    Pipeline *rows = &plan->feeds[FEED_ROWS].pipeline, *keys = &plan->feeds[FEED_KEYS].pipeline;
    if (room >= rows->stage_bytes + (MOST_STAGES - 2) * keys->stage_bytes) {
        rows->stages++;
        room -= rows->stage_bytes;
    }
    for (; keys->stages < MOST_STAGES && room >= keys->stage_bytes; room -= keys->stage_bytes)
        keys->stages++;
    return keys->stages > 1;
}

/* The blocks of keys are as even as they can be. */
static int block_keys(const Lowering *lowering, int most_keys)
{
    int64_t keys = lowering->kernel->extents[ROLE_KEY]->max;
    return round_up(ceil_div(keys, ceil_div(keys, most_keys)), GRAIN);
}

/* The count is a float, since the product of sizes without bounds passes 64 bits. */
static double most_tiles(const Lowering *lowering, int tile_rows)
{
    const Expr *extents = lowering->kernel->extents;
    return (double)extents[ROLE_BATCH]->max * (double)ceil_div(extents[ROLE_ROW]->max, tile_rows);
}

static bool straddles_pages(const Feed *feed, int keys)
{
    for (int i = 0; i < feed->source_count; i++)
        if (feed->sources[i].view.page_lines % keys)
            return true;
    return false;
}

static bool try_shape(const Lowering *lowering, AttentionPlan *plan, int most_consumers, int most_keys)
{
    const Target *target = &lowering->target;
    const Expr *extents = lowering->kernel->extents;
    bool has_many_rows = extents[ROLE_ROW]->max > WGMMA.m && most_tiles(lowering, WGMMA.m) > target->sm_count;
    plan->consumers = has_many_rows ? most_consumers : 1;
    plan->sizes[ROLE_ROW] = plan->consumers * WGMMA.m;
    plan->sizes[ROLE_KEY] = block_keys(lowering, most_keys);
    plan->sizes[ROLE_K] = round_up(extents[ROLE_K]->constant, GRAIN);
    plan->sizes[ROLE_COLUMN] = round_up(extents[ROLE_COLUMN]->constant, GRAIN);
    bool has_many_tiles = most_tiles(lowering, plan->sizes[ROLE_ROW]) > target->sm_count;
    plan->pairs_tiles = has_many_tiles && expr_uses(plan->flash.masks[0], ROLE_ROW);
    int room = target->block_shared_bytes - BARRIER_ROOM -
               warp_epilogue_bytes(&plan->epilogue, plan->consumers * warpgroup_warps(target));
    for (int i = 0; i < plan->feed_count; i++) {
        if (straddles_pages(&plan->feeds[i], plan->sizes[ROLE_KEY]))
            return false;
        size_feed(lowering, plan, i);
        room -= plan->feeds[i].pipeline.stage_bytes;
    }
    return plan->flash.has_softmax
               ? deal_forward_stages(plan, room, ceil_div(extents[ROLE_KEY]->max, most_keys), has_many_tiles)
               : deal_b2b_stages(plan, room);
}

/* Counts the scores of the busiest SM. */
static double work_with(const Lowering *lowering, int consumers, int most_keys)
{
    const Expr *extents = lowering->kernel->extents;
    return ceil(most_tiles(lowering, consumers * WGMMA.m) / lowering->target.sm_count) * consumers *
           (double)ceil_div(extents[ROLE_KEY]->max, most_keys) * block_keys(lowering, most_keys);
}

/* With a narrow head the exponentials take longer than the matmuls, and more warps hide that better. Each
 * then has registers only for the plainest scores and stores, of sizes that are known. */
static bool suits_many_consumers(const Lowering *lowering, const AttentionPlan *plan)
{
    const Kernel *kernel = lowering->kernel;
    Scalar stored = kernel->stores.items[0].value;
    bool holds = !flash_has_score_mod(&plan->flash) && expr_is(plan->flash.masks[0], 1) &&
                 kernel->stores.count == 1 && stored->kind == SCALAR_APPLY && stored->prim == PRIM_CONVERT &&
                 stored->operands[0] == plan->flash.results.items[0] && plan->epilogue.staged.count == 1;
    for (int role = 0; role < ROLE_COUNT; role++)
        holds = holds && expr_is_constant(kernel->extents[role]);
    return holds && MANY_CONSUMERS_COST * work_with(lowering, MANY_CONSUMERS, MOST_BLOCK_KEYS / 2) <
                        work_with(lowering, 2, MOST_BLOCK_KEYS);
}

/* A wider head takes more registers for acc, and half as many keys leave room for it. */
bool sm90_attention_plan(const Lowering *lowering, AttentionPlan *plan)
{
    if (!lowering->target.wgmma || !describe(lowering, plan))
        return false;
    const Expr *extents = lowering->kernel->extents;
    int64_t head = expr_max(lowering->ctx, extents[ROLE_K], extents[ROLE_COLUMN])->max;
    if (!plan->flash.has_softmax) {
        int most_keys = head <= NARROW_HEAD ? MOST_BLOCK_KEYS : MOST_BLOCK_KEYS / 2;
        return try_shape(lowering, plan, 2, most_keys) || try_shape(lowering, plan, 2, most_keys / 2);
    }
    if (head <= NARROW_HEAD && suits_many_consumers(lowering, plan))
        return try_shape(lowering, plan, MANY_CONSUMERS, MOST_BLOCK_KEYS / 2);
    return (head <= WIDE_HEAD && try_shape(lowering, plan, 2, MOST_BLOCK_KEYS)) ||
           try_shape(lowering, plan, 2, MOST_BLOCK_KEYS / 2) ||
           try_shape(lowering, plan, 1, MOST_BLOCK_KEYS / 2);
}
