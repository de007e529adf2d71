#include "backend/gpu/mma_rows.h"

static int padded_extent(const Kernel *kernel, Role role)
{
    return (int)(kernel->extents[role]->max + MMA_SIZE - 1) / MMA_SIZE * MMA_SIZE;
}

int row_block_head(const Kernel *kernel)
{
    int inner = padded_extent(kernel, ROLE_INNER), columns = padded_extent(kernel, ROLE_COLUMN);
    return inner > columns ? inner : columns;
}

RowBlock row_block_begin(Lowering *lowering, int blocks_down, int keys)
{
    Emitter *e = launch_begin(lowering, ROW_BLOCK_WARPS * WARP_SIZE);
    Gen *g = e->g;
    RowBlock block = {.e = e,
                      .blocks_down = blocks_down,
                      .sizes = {[ROLE_ROW] = ROW_BLOCK_WARPS * blocks_down * MMA_SIZE,
                                [ROLE_COLUMN] = padded_extent(e->kernel, ROLE_COLUMN),
                                [ROLE_INNER] = padded_extent(e->kernel, ROLE_INNER),
                                [ROLE_KEY] = keys}};
    /* The last rows come first, since under a causal mask they take the longest. */
    Expr tiles = tile_count(e->ctx, e->kernel, ROLE_ROW, block.sizes[ROLE_ROW]);
    Value batch = gpu_block(g), from_end = take_digit(e, &batch, tiles);
    Value tile = gen_sub(g, emit_index(e, expr_offset(e->ctx, tiles, -1)), from_end);
    block.batch = point_in_span(e, point_origin(e), ROLE_BATCH, (Span){batch, 0, 1, 1});
    block.starts[ROLE_ROW] = tile_start(e, ROLE_ROW, tile, block.sizes[ROLE_ROW]);
    block.starts[ROLE_COLUMN] = block.starts[ROLE_INNER] = gen_int(g, 0);
    block.warp_row =
        gen_opi(g, OP_MUL, gen_opi(g, OP_UDIV, gpu_thread(g), WARP_SIZE), blocks_down * MMA_SIZE);
    gpu_follow_previous(e);
    return block;
}

StagedTile row_block_stage(const RowBlock *block, Scalar operand, Role inner, Role outer)
{
    SharedTile tile =
        tile_of_operand(block->e->lowering, operand, operand->dtype, inner, outer, block->sizes);
    return (StagedTile){tile, gpu_shared(block->e, tile_bytes(&tile), VECTOR_BYTES), operand};
}

void row_block_fill(const RowBlock *block, const StagedTile *staged)
{
    tile_fill(block->e, &staged->tile, staged->address, staged->operand, block->batch, block->starts);
    gpu_copy_async_commit(block->e->g);
}

void row_block_await(const RowBlock *block)
{
    gpu_copy_async_wait(block->e->g, 0);
    gpu_sync(block->e);
}

Point row_block_point(const RowBlock *block, int row)
{
    Gen *g = block->e->g;
    Value line = gen_opi(g, OP_UDIV, gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE), ROW_LANES);
    Value first = gen_add(g, block->starts[ROLE_ROW], gen_add(g, block->warp_row, line));
    return point_in_span(block->e, block->batch, ROLE_ROW,
                         (Span){first, row * FRAGMENT_ROWS, 1, block->sizes[ROLE_ROW]});
}

KeyRange row_block_keys(const RowBlock *block)
{
    KeyRange keys = visible_keys(block->e, block->batch, block->starts[ROLE_ROW], block->sizes[ROLE_ROW]);
    keys.first = gen_opi(block->e->g, OP_AND, keys.first, -block->sizes[ROLE_KEY]);
    return keys;
}

MmaSums row_block_multiply(const RowBlock *block, const StagedTile *left, const StagedTile *right)
{
    Gen *g = block->e->g;
    Value own_rows = gen_mad(g, block->warp_row, tile_stride(&left->tile, ROLE_ROW), left->address);
    MmaReader a = mma_reader(g, &left->tile, own_rows, ROLE_ROW, false);
    MmaReader b = mma_reader(g, &right->tile, right->address, ROLE_KEY, true);
    MmaSums products = mma_sums(g, block->blocks_down, block->sizes[ROLE_KEY] / MMA_SIZE);
    mma_multiply(g, &products, &a, &b, block->sizes[ROLE_INNER]);
    return products;
}

/* The results take the place of all the operands. */
void row_block_end(const RowBlock *block, ScalarList results, const MmaSums *sums, Expr serves)
{
    Emitter *e = block->e;
    Context *ctx = e->ctx;
    SharedTile tile = tile_of_results(e->lowering, DTYPE_F32, block->sizes);
    Addends *addends = NEW_ARRAY(&ctx->arena, Addends, results.count);
    int operand_bytes = e->launch->shared_bytes;
    e->launch->shared_bytes = 0;
    row_block_await(block);
    for (int i = 0; i < results.count; i++) {
        addends[i] = (Addends){results.items[i], gpu_shared(e, tile_bytes(&tile), VECTOR_BYTES), 1};
        mma_spill(e->g, &sums[i], &tile,
                  gen_mad(e->g, block->warp_row, tile_stride(&tile, ROLE_ROW), addends[i].address));
    }
    if (operand_bytes > e->launch->shared_bytes)
        e->launch->shared_bytes = operand_bytes;
    gpu_sync(e);
    tile_finish(e, &tile, addends, results.count, block->batch, block->starts);
    Expr tiles = tile_count(ctx, e->kernel, ROLE_ROW, block->sizes[ROLE_ROW]);
    launch_end(e, expr_mul(ctx, serves, expr_mul(ctx, tiles, e->kernel->extents[ROLE_BATCH])));
}
