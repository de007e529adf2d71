/* A block keeps a tile of queries in shared memory and walks along the keys, with the softmax done online in
 * the registers of mma.sync. The values arrive while the scores are multiplied, and the next keys while the
 * values are. */
#include "backend/gpu/gpu.h"

#include <math.h>

#include "backend/gpu/mma_rows.h"

enum { MAX_BLOCKS_DOWN = 2, KEYS = 64, SMALL_HEAD = 64, LARGE_HEAD = 128 };

/* A lane has two rows of each block. */
enum { MAX_ROWS = 2 * MAX_BLOCKS_DOWN, MAX_PAIRS = KEYS / FRAGMENT_COLUMNS };

typedef struct {
    RowBlock block;
    Attention attention;
    StagedTile query, key, value;
    Point rows[MAX_ROWS];
    Variable tops[MAX_ROWS], totals[MAX_ROWS]; /* the totals are each lane's own until the end */
    MmaSums sums;
} Block;

static Value across_row(Gen *g, Op op, Value value)
{
    for (int mask = 1; mask < ROW_LANES; mask *= 2)
        value = gen_op(g, op, value, gpu_shuffle_xor(g, value, mask));
    return value;
}

/* Multiplies the sums of each of the lane's rows by its factor. */
static void scale_sums(const Block *b, const Value *factors)
{
    Gen *g = b->block.e->g;
    for (int down = 0; down < b->block.blocks_down; down++) {
        Value upper = factors[2 * down], lower = factors[2 * down + 1];
        Value lanes = gen_join(g, (Value[]){upper, upper, lower, lower}, FRAGMENT_LANES);
        for (int across = 0; across < 2 * b->sums.blocks_across; across++) {
            Variable fragment = mma_fragment(&b->sums, down, across);
            gen_set(g, fragment, gen_mul(g, gen_get(g, fragment), lanes));
        }
    }
}

/* Gives the weights of one row, two in each word, and returns the factor for what was summed before. */
static Value weigh_row(const Block *b, const MmaSums *products, int row, Value first_key, Value *weights)
{
    Emitter *e = b->block.e;
    Gen *g = e->g;
    int pairs = 2 * products->blocks_across;
    Value scores[MAX_PAIRS], before = gen_get(g, b->tops[row]), top = before;
    for (int i = 0; i < pairs; i++) {
        Point point = point_in_span(e, b->rows[row], ROLE_KEY,
                                    (Span){first_key, i * FRAGMENT_COLUMNS, 2, b->block.sizes[ROLE_KEY]});
        Value fragment = gen_get(g, mma_fragment(products, row / 2, i));
        emit_define(e, &point, b->attention.product, gen_lanes(g, fragment, row % 2 * 2, 2));
        Value score = gen_splat(g, emit_scalar(e, &point, b->attention.score), 2);
        scores[i] = gen_select(g, point.inside[ROLE_KEY], score, gen_f32(g, -INFINITY));
        top = gen_op(g, OP_MAX, top, emit_fold_lanes(g, PRIM_MAXIMUM, DTYPE_F32, scores[i]));
    }
    top = across_row(g, OP_MAX, top);
    Value factor = softmax_weight(g, before, top), total = gen_mul(g, gen_get(g, b->totals[row]), factor);
    for (int i = 0; i < pairs; i++) {
        Value pair = softmax_weight(g, scores[i], top);
        total = gen_add(g, total, emit_fold_lanes(g, PRIM_ADD, DTYPE_F32, pair));
        weights[i] = gen_bitcast(g, emit_convert(g, pair, DTYPE_F32, b->value.tile.dtype), LANE_I32);
    }
    gen_set(g, b->tops[row], top);
    gen_set(g, b->totals[row], total);
    return factor;
}

static void attend_to_tile(Block *b, Value first_key, Value end)
{
    Gen *g = b->block.e->g;
    int keys = b->block.sizes[ROLE_KEY];
    row_block_await(&b->block);
    b->block.starts[ROLE_KEY] = first_key;
    row_block_fill(&b->block, &b->value);
    MmaSums products = row_block_multiply(&b->block, &b->query, &b->key);

    row_block_await(&b->block);
    b->block.starts[ROLE_KEY] = gen_opi(g, OP_ADD, first_key, keys);
    GEN_IF (g, gen_op(g, OP_LT, b->block.starts[ROLE_KEY], end))
        row_block_fill(&b->block, &b->key);
    Value own_key = gen_mad(g, gen_opi(g, OP_UREM, gpu_thread(g), ROW_LANES), 2, first_key);
    Value weights[MAX_ROWS][MAX_PAIRS], factors[MAX_ROWS];
    for (int row = 0; row < 2 * b->block.blocks_down; row++)
        factors[row] = weigh_row(b, &products, row, own_key, weights[row]);
    scale_sums(b, factors);
    MmaReader values = mma_reader(g, &b->value.tile, b->value.address, ROLE_COLUMN, true);
    for (int i = 0; i < keys / MMA_SIZE; i++) {
        Value blocks[MAX_BLOCKS_DOWN];
        for (int down = 0; down < b->block.blocks_down; down++) {
            const Value *upper = &weights[2 * down][2 * i], *lower = &weights[2 * down + 1][2 * i];
            blocks[down] = gen_join(g, (Value[]){upper[0], lower[0], upper[1], lower[1]}, FRAGMENT_LANES);
        }
        mma_accumulate(g, &b->sums, blocks, &values, i);
    }
}

static void begin_rows(Block *b)
{
    Emitter *e = b->block.e;
    Gen *g = e->g;
    for (int row = 0; row < 2 * b->block.blocks_down; row++) {
        b->rows[row] = row_block_point(&b->block, row);
        b->tops[row] = gen_variable(g, "top", gen_f32(g, -INFINITY));
        b->totals[row] = gen_variable(g, "total", gen_f32(g, 0));
        emit_invariants(e, &b->rows[row], b->attention.score, ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
    b->sums = mma_sums(g, b->block.blocks_down, b->block.sizes[ROLE_COLUMN] / MMA_SIZE);
}

static void finish_rows(const Block *b)
{
    Gen *g = b->block.e->g;
    Value factors[MAX_ROWS];
    for (int row = 0; row < 2 * b->block.blocks_down; row++) {
        Value total = across_row(g, OP_ADD, gen_get(g, b->totals[row]));
        store_statistics(b->block.e, b->rows[row], gen_get(g, b->tops[row]), total);
        factors[row] = softmax_scale(g, &b->attention, total);
    }
    scale_sums(b, factors);
}

void gpu_mma_attention(Lowering *lowering, Expr serves)
{
    const Kernel *kernel = lowering->kernel;
    int head = row_block_head(kernel);
    bool is_tall = head <= SMALL_HEAD && kernel->extents[ROLE_ROW]->max > 4 * ROW_BLOCK_WARPS * MMA_SIZE;
    Block b = {.attention = attention_of(lowering->ctx, kernel)};
    RowBlock *block = &b.block;
    *block = row_block_begin(lowering, is_tall ? MAX_BLOCKS_DOWN : 1, head > LARGE_HEAD ? KEYS / 2 : KEYS);
    Gen *g = block->e->g;
    b.query = row_block_stage(block, b.attention.query, ROLE_INNER, ROLE_ROW);
    b.key = row_block_stage(block, b.attention.key, ROLE_INNER, ROLE_KEY);
    b.value = row_block_stage(block, b.attention.value, ROLE_KEY, ROLE_COLUMN);
    row_block_fill(block, &b.query);
    KeyRange keys = row_block_keys(block);
    block->starts[ROLE_KEY] = keys.first;
    GEN_IF (g, gen_op(g, OP_LT, keys.first, keys.end))
        row_block_fill(block, &b.key);
    begin_rows(&b);
    GEN_FOR (g, key, keys.first, keys.end, gen_int(g, block->sizes[ROLE_KEY]))
        attend_to_tile(&b, key, keys.end);
    finish_rows(&b);
    row_block_end(block, kernel_find(lowering->ctx, kernel, SCALAR_ATTENTION), &b.sums, serves);
}
