/* A block keeps a tile of queries in shared memory and walks along the keys, with the softmax done online in
 * the registers of mma.sync. The values arrive while the scores are multiplied, and the next keys while the
 * values are. */
#include "backend/gpu/gpu.h"

#include <math.h>

#include "backend/gpu/mma_product.h"
#include "backend/gpu/scores.h"

enum { WARPS = 4, MAX_BLOCKS_DOWN = 2, KEYS = 64, SMALL_HEAD = 64, LARGE_HEAD = 128 };

/* A lane has two rows of each block. */
enum { MAX_ROWS = 2 * MAX_BLOCKS_DOWN, MAX_PAIRS = KEYS / FRAGMENT_COLUMNS };

typedef struct {
    SharedTile tile;
    Value address;
    Scalar operand;
} Staged;

typedef struct {
    Emitter *e;
    Attention attention;
    int sizes[ROLE_COUNT], blocks_down;
    Value starts[ROLE_COUNT];
    Point batch;
    Staged query, key, value;
    Value warp_row;
    Point rows[MAX_ROWS];
    Variable tops[MAX_ROWS], totals[MAX_ROWS]; /* the totals are each lane's own until the end */
    MmaSums sums;
} Block;

static void fill(const Block *b, const Staged *staged)
{
    tile_fill(b->e, &staged->tile, staged->address, staged->operand, b->batch, b->starts);
    gpu_copy_async_commit(b->e->g);
}

static void await_fills(const Block *b)
{
    gpu_copy_async_wait(b->e->g, 0);
    gpu_sync(b->e);
}

static Value across_row(Gen *g, Op op, Value value)
{
    for (int mask = 1; mask < ROW_LANES; mask *= 2)
        value = gen_op(g, op, value, gpu_shuffle_xor(g, value, mask));
    return value;
}

/* Multiplies the sums of each of the lane's rows by its factor. */
static void scale_sums(const Block *b, const Value *factors)
{
    Gen *g = b->e->g;
    for (int down = 0; down < b->blocks_down; down++) {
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
    Emitter *e = b->e;
    Gen *g = e->g;
    int pairs = 2 * products->blocks_across;
    Value scores[MAX_PAIRS], before = gen_get(g, b->tops[row]), top = before;
    for (int i = 0; i < pairs; i++) {
        Point point = point_in_span(e, b->rows[row], ROLE_KEY,
                                    (Span){first_key, i * FRAGMENT_COLUMNS, 2, b->sizes[ROLE_KEY]});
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
    Gen *g = b->e->g;
    int keys = b->sizes[ROLE_KEY];
    await_fills(b);
    b->starts[ROLE_KEY] = first_key;
    fill(b, &b->value);
    Value own_queries = gen_mad(g, b->warp_row, tile_stride(&b->query.tile, ROLE_ROW), b->query.address);
    MmaReader left = mma_reader(g, &b->query.tile, own_queries, ROLE_ROW, false);
    MmaReader right = mma_reader(g, &b->key.tile, b->key.address, ROLE_KEY, true);
    MmaSums products = mma_sums(g, b->blocks_down, keys / MMA_SIZE);
    mma_multiply(g, &products, &left, &right, b->sizes[ROLE_INNER]);

    await_fills(b);
    b->starts[ROLE_KEY] = gen_opi(g, OP_ADD, first_key, keys);
    GEN_IF (g, gen_op(g, OP_LT, b->starts[ROLE_KEY], end))
        fill(b, &b->key);
    Value own_key = gen_mad(g, gen_opi(g, OP_UREM, gpu_thread(g), ROW_LANES), 2, first_key);
    Value weights[MAX_ROWS][MAX_PAIRS], factors[MAX_ROWS];
    for (int row = 0; row < 2 * b->blocks_down; row++)
        factors[row] = weigh_row(b, &products, row, own_key, weights[row]);
    scale_sums(b, factors);
    MmaReader values = mma_reader(g, &b->value.tile, b->value.address, ROLE_COLUMN, true);
    for (int i = 0; i < keys / MMA_SIZE; i++) {
        Value blocks[MAX_BLOCKS_DOWN];
        for (int down = 0; down < b->blocks_down; down++) {
            const Value *upper = &weights[2 * down][2 * i], *lower = &weights[2 * down + 1][2 * i];
            blocks[down] = gen_join(g, (Value[]){upper[0], lower[0], upper[1], lower[1]}, FRAGMENT_LANES);
        }
        mma_accumulate(g, &b->sums, blocks, &values, i);
    }
}

static void begin_rows(Block *b)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Value warp = gen_opi(g, OP_UDIV, gpu_thread(g), ROW_LANES),
          line = take_fixed_digit(g, &warp, FRAGMENT_ROWS);
    b->warp_row = gen_opi(g, OP_MUL, warp, b->blocks_down * MMA_SIZE);
    Value first = gen_add(g, b->starts[ROLE_ROW], gen_add(g, b->warp_row, line));
    for (int row = 0; row < 2 * b->blocks_down; row++) {
        b->rows[row] =
            point_in_span(e, b->batch, ROLE_ROW, (Span){first, row * FRAGMENT_ROWS, 1, b->sizes[ROLE_ROW]});
        b->tops[row] = gen_variable(g, "top", gen_f32(g, -INFINITY));
        b->totals[row] = gen_variable(g, "total", gen_f32(g, 0));
        emit_invariants(e, &b->rows[row], b->attention.score, ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
    b->sums = mma_sums(g, b->blocks_down, b->sizes[ROLE_COLUMN] / MMA_SIZE);
}

/* The results take the place of all the operands. */
static void finish_rows(const Block *b, const SharedTile *results)
{
    Gen *g = b->e->g;
    Value factors[MAX_ROWS], address = b->query.address;
    for (int row = 0; row < 2 * b->blocks_down; row++)
        factors[row] = softmax_scale(g, &b->attention, across_row(g, OP_ADD, gen_get(g, b->totals[row])));
    scale_sums(b, factors);
    await_fills(b);
    mma_spill(g, &b->sums, results, gen_mad(g, b->warp_row, tile_stride(results, ROLE_ROW), address));
    gpu_sync(b->e);
    tile_finish(b->e, results, &(Addends){b->attention.result, address, 1}, 1, b->batch, b->starts);
}

static Staged stage(const Block *b, Scalar operand, Role inner, Role outer)
{
    SharedTile tile = tile_of_operand(b->e->lowering, operand, operand->dtype, inner, outer, b->sizes);
    return (Staged){tile, gpu_shared(b->e, tile_bytes(&tile), VECTOR_BYTES), operand};
}

static void choose_sizes(Block *b, const Kernel *kernel)
{
    int head = 0;
    for (Role role = ROLE_COLUMN; role <= ROLE_INNER; role++) {
        b->sizes[role] = (int)(kernel->extents[role]->max + MMA_SIZE - 1) / MMA_SIZE * MMA_SIZE;
        head = b->sizes[role] > head ? b->sizes[role] : head;
    }
    b->blocks_down =
        head <= SMALL_HEAD && kernel->extents[ROLE_ROW]->max > 4 * WARPS * MMA_SIZE ? MAX_BLOCKS_DOWN : 1;
    b->sizes[ROLE_ROW] = WARPS * b->blocks_down * MMA_SIZE;
    b->sizes[ROLE_KEY] = head > LARGE_HEAD ? KEYS / 2 : KEYS;
}

void gpu_mma_attention(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    Emitter *e = launch_begin(lowering, WARPS * WARP_SIZE);
    Gen *g = e->g;
    Block b = {.e = e, .attention = attention_of(ctx, e->kernel)};
    choose_sizes(&b, e->kernel);
    b.query = stage(&b, b.attention.query, ROLE_INNER, ROLE_ROW);
    b.key = stage(&b, b.attention.key, ROLE_INNER, ROLE_KEY);
    b.value = stage(&b, b.attention.value, ROLE_KEY, ROLE_COLUMN);
    SharedTile results = tile_of_results(lowering, DTYPE_F32, b.sizes);
    if (tile_bytes(&results) > e->launch->shared_bytes)
        gpu_shared(e, tile_bytes(&results) - e->launch->shared_bytes, VECTOR_BYTES);

    /* The last rows come first, since under a causal mask they take the longest. */
    Expr tiles = tile_count(ctx, e->kernel, ROLE_ROW, b.sizes[ROLE_ROW]);
    Value batch = gpu_block(g), from_end = take_digit(e, &batch, tiles);
    Value tile = gen_sub(g, emit_index(e, expr_offset(ctx, tiles, -1)), from_end);
    b.batch = point_in_span(e, point_origin(e), ROLE_BATCH, (Span){batch, 0, 1, 1});
    b.starts[ROLE_ROW] = tile_start(e, ROLE_ROW, tile, b.sizes[ROLE_ROW]);
    b.starts[ROLE_COLUMN] = b.starts[ROLE_INNER] = gen_int(g, 0);
    gpu_follow_previous(e);
    fill(&b, &b.query);
    KeyRange keys = visible_keys(e, b.batch, b.starts[ROLE_ROW], b.sizes[ROLE_ROW]);
    Value first = b.starts[ROLE_KEY] = gen_opi(g, OP_AND, keys.first, -b.sizes[ROLE_KEY]);
    GEN_IF (g, gen_op(g, OP_LT, first, keys.end))
        fill(&b, &b.key);
    begin_rows(&b);
    GEN_FOR (g, key, first, keys.end, gen_int(g, b.sizes[ROLE_KEY]))
        attend_to_tile(&b, key, keys.end);
    finish_rows(&b, &results);
    launch_end(e, expr_mul(ctx, serves, expr_mul(ctx, tiles, e->kernel->extents[ROLE_BATCH])));
}
