/* Chains for any operands and any GPU. A block keeps its rows of each left operand in shared memory and walks
 * along the keys, and each warp turns its products into weights in the registers of mma.sync. */
#include "backend/gpu/gpu.h"
#include "backend/gpu/mma_rows.h"

enum { MAX_LINKS = 2, KEYS = 64, SMALL_HEAD = 64, LANE_ROWS = 2 };

typedef struct {
    RowBlock block;
    ScalarList products, results;
    StagedTile lefts[MAX_LINKS], rights[MAX_LINKS], values[MAX_LINKS];
    Point rows[LANE_ROWS];
    MmaSums sums[MAX_LINKS];
} Chained;

/* Adds one block of 16 keys. */
static void weigh(const Chained *c, const MmaSums *products, Value own_key, int number)
{
    Emitter *e = c->block.e;
    Gen *g = e->g;
    Value words[MAX_LINKS][FRAGMENT_LANES];
    for (int word = 0; word < FRAGMENT_LANES; word++) {
        int row = word % LANE_ROWS, fragment = 2 * number + word / LANE_ROWS;
        Point point =
            point_in_span(e, c->rows[row], ROLE_KEY,
                          (Span){own_key, fragment * FRAGMENT_COLUMNS, 2, c->block.sizes[ROLE_KEY]});
        for (int i = 0; i < c->products.count; i++)
            emit_define(e, &point, c->products.items[i],
                        gen_lanes(g, gen_get(g, mma_fragment(&products[i], 0, fragment)), 2 * row, 2));
        for (int i = 0; i < c->results.count; i++) {
            Value weights = gen_splat(g, emit_scalar(e, &point, c->results.items[i]->operands[0]), 2);
            weights = gen_select(g, point.inside[ROLE_KEY], weights, gen_zero(g, form_of(weights)));
            words[i][word] = gen_bitcast(g, weights, LANE_I32);
        }
    }
    for (int i = 0; i < c->results.count; i++) {
        Value left = gen_join(g, words[i], FRAGMENT_LANES);
        MmaReader right = mma_reader(g, &c->values[i].tile, c->values[i].address, ROLE_COLUMN, true);
        mma_accumulate(g, &c->sums[i], &left, &right, number);
    }
}

static void add_keys(Chained *c, Value first_key)
{
    RowBlock *block = &c->block;
    Gen *g = block->e->g;
    block->starts[ROLE_KEY] = first_key;
    gpu_sync(block->e);
    for (int i = 0; i < c->products.count; i++)
        row_block_fill(block, &c->rights[i]);
    for (int i = 0; i < c->results.count; i++)
        row_block_fill(block, &c->values[i]);
    row_block_await(block);
    MmaSums products[MAX_LINKS];
    for (int i = 0; i < c->products.count; i++)
        products[i] = row_block_multiply(block, &c->lefts[i], &c->rights[i]);
    Value own_key = gen_mad(g, gen_opi(g, OP_UREM, gpu_thread(g), ROW_LANES), 2, first_key);
    for (int i = 0; i < block->sizes[ROLE_KEY] / MMA_SIZE; i++)
        weigh(c, products, own_key, i);
}

void gpu_mma_chain(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Chained c = {.products = kernel_find(ctx, lowering->kernel, SCALAR_PRODUCT),
                 .results = kernel_find(ctx, lowering->kernel, SCALAR_CHAIN)};
    RowBlock *block = &c.block;
    *block = row_block_begin(lowering, 1, row_block_head(lowering->kernel) > SMALL_HEAD ? KEYS / 2 : KEYS);
    Emitter *e = block->e;
    Gen *g = e->g;
    for (int i = 0; i < c.products.count; i++) {
        c.lefts[i] = row_block_stage(block, c.products.items[i]->operands[0], ROLE_INNER, ROLE_ROW);
        c.rights[i] = row_block_stage(block, c.products.items[i]->operands[1], ROLE_INNER, ROLE_KEY);
        row_block_fill(block, &c.lefts[i]);
    }
    for (int row = 0; row < LANE_ROWS; row++)
        c.rows[row] = row_block_point(block, row);
    for (int i = 0; i < c.results.count; i++) {
        c.values[i] = row_block_stage(block, c.results.items[i]->operands[1], ROLE_KEY, ROLE_COLUMN);
        c.sums[i] = mma_sums(g, 1, block->sizes[ROLE_COLUMN] / MMA_SIZE);
        for (int row = 0; row < LANE_ROWS; row++)
            emit_invariants(e, &c.rows[row], c.results.items[i]->operands[0],
                            ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
    KeyRange keys = row_block_keys(block);
    GEN_FOR (g, key, keys.first, keys.end, gen_int(g, block->sizes[ROLE_KEY]))
        add_keys(&c, key);
    row_block_end(block, c.results, c.sums, expr_int(ctx, 1));
}
