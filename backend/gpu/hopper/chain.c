/* Chains on Hopper, such as the gradients of attention: up to two products of a tile of rows with a block of
 * keys become weights in registers, for up to two more. This file plans the kernel and writes its producer.
 */
#include "backend/gpu/hopper/chain.h"

#include "backend/gpu/general_grid.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/vectors.h"

enum {
    NARROW_HEAD = 64, /* past which half as many keys leave room for the sums */
    MOST_NOTES = 4,
    MOST_STAGES = 4,
    STAGE_ALIGNMENT = 1024
};

static Weighing weighing_of(Context *ctx, const Kernel *kernel, Scalar result)
{
    Weighing weighing = {.core = result->operands[0], .mask = expr_int(ctx, 1)};
    for (Scalar s = weighing.core; s->kind == SCALAR_APPLY && s->prim == PRIM_WHERE; s = weighing.core) {
        const Scalar *x = s->operands;
        if (x[0]->kind != SCALAR_INDEX || !is_linear_mask(ctx, kernel, x[0]->index) ||
            x[2]->kind != SCALAR_CONSTANT || x[2]->value.f != 0)
            break;
        weighing.mask = expr_mul(ctx, weighing.mask, x[0]->index);
        weighing.core = x[1];
    }
    return weighing;
}

static void find_notes(Context *ctx, Scalar s, ScalarList *notes, Map *seen)
{
    if (map_get(seen, s) || scalar_is_collective(s) || !(s->roles & ROLE_BIT(ROLE_KEY)))
        return;
    map_put(&ctx->arena, seen, s, s);
    if (s->dtype == DTYPE_F32 && !(s->roles & ROLE_BIT(ROLE_ROW)) && notes->count < MOST_NOTES) {
        VEC_PUSH(&ctx->arena, *notes, s);
        return;
    }
    for (int i = 0; i < s->count; i++)
        find_notes(ctx, s->operands[i], notes, seen);
}

static bool describe(Context *ctx, const Kernel *kernel, Chained *chain)
{
    chain->products = kernel_find(ctx, kernel, SCALAR_PRODUCT);
    chain->results = kernel_find(ctx, kernel, SCALAR_CHAIN);
    chain->flash.epilogue = epilogue_plan(ctx, kernel, chain->results);
    bool fits = flash_can_count(kernel);
    for (int i = 0; i < chain->products.count; i++) {
        const Scalar *x = chain->products.items[i]->operands;
        fits = fits && tile_describe(ctx, kernel, x[0], ROLE_ROW, ROLE_INNER, &chain->lefts[i].tile) &&
               tile_describe(ctx, kernel, x[1], ROLE_KEY, ROLE_INNER, &chain->rights[i].tile);
    }
    Map seen = {0};
    for (int i = 0; i < chain->results.count; i++) {
        Scalar result = chain->results.items[i];
        Weighing *weighing = &chain->weighings[i];
        *weighing = weighing_of(ctx, kernel, result);
        find_notes(ctx, weighing->core, &chain->notes, &seen);
        fits = fits &&
               tile_describe(ctx, kernel, result->operands[1], ROLE_COLUMN, ROLE_KEY, &weighing->values.tile);
    }
    return fits;
}

static void add_slot(Slot *slot, int *bytes)
{
    slot->offset = *bytes;
    *bytes += tile_shared_bytes(&slot->tile);
}

static void size_slot(Slot *slot, int lines, int depth)
{
    slot->tile.lines = lines;
    slot->tile.depth = depth;
}

/* The product's operand that is the same matrix as the values, and so lies in shared memory just as they
 * would. */
static const Slot *twin_of(Context *ctx, const Kernel *kernel, const Chained *chain, const Tile *values)
{
    Expr index = index_replace(ctx, values->load->index, ROLE_COLUMN, kernel_var(ctx, kernel, ROLE_INNER));
    for (int i = 0; i < chain->products.count && kernel->extents[ROLE_COLUMN] == kernel->extents[ROLE_INNER];
         i++) {
        const Tile *right = &chain->rights[i].tile;
        if (right->load->number == values->load->number && right->load->index == index &&
            right->view.is_transposed != values->view.is_transposed)
            return &chain->rights[i];
    }
    return NULL;
}

static bool deal_stages(Chained *chain, int left_bytes)
{
    Flash *flash = &chain->flash;
    int warps = flash->consumers * WARPGROUP_WARPS;
    int bytes =
        round_up(chain->notes_offset + chain->notes.count * flash->block_keys * NOTE_BYTES, STAGE_ALIGNMENT);
    Ring *lefts = &flash->queries.ring, *stream = &flash->keys.ring;
    *lefts = (Ring){.stages = 1, .stage_bytes = left_bytes, .fillers = 1, .readers = warps, .cluster = 1};
    *stream = (Ring){.stage_bytes = bytes, .fillers = 1 + WARPGROUP_WARPS, .readers = warps, .cluster = 1};
    int room =
        MAX_SHARED_BYTES - STAGE_ALIGNMENT - epilogue_shared_bytes(&flash->epilogue, warps) - left_bytes;
    if (room >= left_bytes + (MOST_STAGES - 1) * bytes) {
        lefts->stages++;
        room -= left_bytes;
    }
    stream->stages = room / bytes < MOST_STAGES ? room / bytes : MOST_STAGES;
    return stream->stages >= 2;
}

static bool choose_shape(const Lowering *lowering, Chained *chain)
{
    const Kernel *kernel = lowering->kernel;
    Flash *flash = &chain->flash;
    int depth = round_up(kernel->extents[ROLE_INNER]->constant, WGMMA_DEPTH);
    int columns = round_up(kernel->extents[ROLE_COLUMN]->constant, WGMMA_DEPTH), left_bytes = 0;
    int most_keys = depth > NARROW_HEAD || columns > NARROW_HEAD ? MOST_BLOCK_KEYS / 2 : MOST_BLOCK_KEYS;
    flash_divide(lowering, flash, most_keys, chain->weighings[0].mask);
    for (int i = 0; i < chain->products.count; i++) {
        size_slot(&chain->lefts[i], flash->consumers * WGMMA_ROWS, depth);
        add_slot(&chain->lefts[i], &left_bytes);
        size_slot(&chain->rights[i], flash->block_keys, depth);
        add_slot(&chain->rights[i], &chain->notes_offset);
    }
    for (int i = 0; i < chain->results.count; i++) {
        Slot *values = &chain->weighings[i].values;
        const Slot *twin = twin_of(lowering->ctx, kernel, chain, &values->tile);
        size_slot(values, columns, flash->block_keys);
        if (twin)
            values->offset = twin->offset;
        else
            add_slot(values, &chain->notes_offset);
    }
    return deal_stages(chain, left_bytes);
}

static void load_slot(Emitter *e, const Slot *slot, const Ring *ring, Value turn, TileOrigin origin)
{
    Value target = gen_opi(e->g, OP_ADD, ring_stage(e->g, ring, turn), slot->offset);
    if (slot->tile.map)
        tile_load(e, &slot->tile, target, origin, ring_full_barrier(e->g, ring, turn));
}

/* Each thread of the warpgroup notes one key. */
static void produce_block(const Chained *chain, Point batch, Value turn, Value key)
{
    Emitter *e = chain->flash.e;
    Gen *g = e->g;
    const Ring *ring = &chain->flash.keys.ring;
    int keys = chain->flash.block_keys;
    Value zero = gen_int(g, 0), thread = gen_opi(g, OP_UREM, gpu_thread(g), WARPGROUP);
    ring_wait_empty(g, ring, turn);
    GEN_IF (g, gen_is_zero(g, thread)) {
        mbarrier_expect(g, ring_full_barrier(g, ring, turn), chain->notes_offset);
        for (int i = 0; i < chain->products.count; i++)
            load_slot(e, &chain->rights[i], ring, turn, (TileOrigin){batch, key, zero});
        for (int i = 0; i < chain->results.count; i++)
            load_slot(e, &chain->weighings[i].values, ring, turn, (TileOrigin){batch, zero, key});
    }
    GEN_IF (g, gen_opi(g, OP_LT, thread, keys)) {
        Point point = point_in_span(e, batch, ROLE_KEY, (Span){gen_add(g, key, thread), 0, 1, keys});
        Value address = gen_mad(g, thread, NOTE_BYTES, ring_stage(g, ring, turn)), notes[MOST_NOTES];
        for (int i = 0; i < chain->notes.count; i++)
            notes[i] = emit_scalar(e, &point, chain->notes.items[i]);
        for (int i = 0; i < chain->notes.count; i++)
            gpu_shared_store(g, address, chain->notes_offset + i * keys * NOTE_BYTES, notes[i]);
    }
    gpu_warp_sync(g);
    GEN_IF (g, gen_is_zero(g, gen_opi(g, OP_UREM, thread, WARP_SIZE)))
        mbarrier_arrive(g, ring_full_barrier(g, ring, turn), NULL);
}

static void produce_tile(void *data, const FlashTile *tile)
{
    const Chained *chain = data;
    Emitter *e = chain->flash.e;
    Gen *g = e->g;
    const Ring *ring = &chain->flash.queries.ring;
    GEN_IF (g, gen_is_zero(g, gen_opi(g, OP_UREM, gpu_thread(g), WARPGROUP))) {
        TileOrigin origin = {tile->batch, gen_cast(g, emit_index(e, tile->row), LANE_I32), gen_int(g, 0)};
        ring_wait_empty(g, ring, tile->query_turn);
        mbarrier_expect(g, ring_full_barrier(g, ring, tile->query_turn), ring->stage_bytes);
        for (int i = 0; i < chain->products.count; i++)
            load_slot(e, &chain->lefts[i], ring, tile->query_turn, origin);
    }
    GEN_FOR (g, block, tile->first_block, tile->end_block, gen_int(g, 1)) {
        Value turn = gen_add(g, tile->first_turn, gen_sub(g, block, tile->first_block));
        produce_block(chain, tile->batch, turn, gen_opi(g, OP_MUL, block, chain->flash.block_keys));
    }
}

static void allocate(Chained *chain)
{
    Flash *flash = &chain->flash;
    Emitter *e = flash->e;
    int producer = flash->consumers * WARPGROUP;
    Ring *rings[] = {&flash->queries.ring, &flash->keys.ring};
    for (int i = 0; i < COUNT_OF(rings); i++)
        ring_allocate(e, rings[i]);
    for (int i = 0; i < chain->products.count; i++) {
        tile_map(e, &chain->lefts[i].tile, producer);
        tile_map(e, &chain->rights[i].tile, producer);
    }
    for (int i = 0; i < chain->results.count; i++)
        if (!twin_of(e->ctx, e->kernel, chain, &chain->weighings[i].values.tile))
            tile_map(e, &chain->weighings[i].values.tile, producer);
    epilogue_allocate(e, &flash->epilogue, flash->consumers * WARPGROUP_WARPS, SPARE_WORDS);
    rings_start(e, rings, COUNT_OF(rings));
}

bool gpu_wgmma_chain(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Chained chain = {0};
    Flash *flash = &chain.flash;
    if (!lowering->target.has_wgmma || !describe(ctx, lowering->kernel, &chain) ||
        !choose_shape(lowering, &chain))
        return false;
    Emitter *e = flash->e = launch_begin(lowering, (flash->consumers + 1) * WARPGROUP);
    Gen *g = e->g;
    e->launch->resident_blocks = 1;
    allocate(&chain);
    Value warp = gpu_warp(g);
    gpu_follow_previous(e);
    GEN_IF (g, gen_opi(g, OP_GE, warp, flash->consumers * WARPGROUP_WARPS)) {
        if (flash->consumers > 1)
            gpu_set_registers(g, PRODUCER_REGISTERS, false);
        flash_each_tile(flash, produce_tile, &chain);
        gen_else(g);
        if (flash->consumers > 1)
            gpu_set_registers(g, CONSUMER_REGISTERS, true);
        chain_consume(&chain, warp);
    }
    launch_end(e, expr_min(ctx, flash->jobs, size_processors(ctx)));
    return true;
}
