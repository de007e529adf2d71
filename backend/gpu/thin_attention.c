/* Attention for a few rows, as in decoding, where reading the keys and values is all the cost. A team of
 * lanes takes one key at a time, a vector each. The keys are dealt out to the teams of a block and, when
 * there are many, to several blocks, of which the last to finish merges what they found. */
#include <math.h>

#include "backend/emit/split.h"
#include "backend/gpu/general_grid.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/scores.h"

enum {
    THREADS = 256,
    WARPS = THREADS / WARP_SIZE,
    WIDTH = 8,
    MAX_ROWS = 4, /* of a block */
    FEW_ROWS = 2 * MAX_ROWS,
    KEYS_IN_FLIGHT = 4,
    STEPS_PER_SPLIT = 2, /* at least, since merging takes about as long */
    MAX_SPLITS = 64,
    SPLITS_IN_FLIGHT = 8,
    WORD_BYTES = 4,
    SAVED_WORDS = 4
};

/* The softmax of some of a row's keys: their highest score, and two sums of weights relative to it. */
typedef struct {
    Value top, total, sum;
} Partial;

typedef struct {
    Variable top, total, sum;
} Running;

typedef struct {
    Emitter *e;
    Attention attention;
    int rows, lanes, columns, step_keys;
    Value team, position; /* of this thread; the position is within a key or a value */
    Value tile, split, splits, first_row;
    Point batch, row_points[MAX_ROWS];
    Value queries[MAX_ROWS];
    Running running[MAX_ROWS]; /* a warp shares its tops */
} Block;

static Running running_begin(Gen *g, int width)
{
    Running running = {.top = gen_variable(g, "top", gen_f32(g, -INFINITY))};
    running.total = gen_variable(g, "total", gen_f32(g, 0));
    running.sum = gen_variable(g, "sum", gen_zero(g, (Form){LANE_F32, width}));
    return running;
}

static Partial running_get(Gen *g, Running running)
{
    Value top = gen_get(g, running.top), total = gen_get(g, running.total);
    return (Partial){top, total, gen_get(g, running.sum)};
}

static Value across_lanes(Gen *g, Op op, Value value, int first_mask, int lanes)
{
    for (int mask = first_mask; mask < lanes; mask *= 2)
        value = gen_op(g, op, value, gpu_shuffle_xor(g, value, mask));
    return value;
}

/* Each `stride`th lane of the warp comes to have the same top. */
static void running_add(Gen *g, Running running, const Partial *parts, int count, int stride)
{
    Partial before = running_get(g, running);
    Value top = before.top;
    for (int i = 0; i < count; i++)
        top = gen_op(g, OP_MAX, top, parts[i].top);
    top = across_lanes(g, OP_MAX, top, stride, WARP_SIZE);
    Value factor = softmax_weight(g, before.top, top);
    Value total = gen_mul(g, before.total, factor), sum = gen_mul(g, before.sum, factor);
    for (int i = 0; i < count; i++) {
        Value weight = softmax_weight(g, parts[i].top, top);
        total = gen_fma(g, weight, parts[i].total, total);
        sum = gen_fma(g, weight, parts[i].sum, sum);
    }
    gen_set(g, running.top, top);
    gen_set(g, running.total, total);
    gen_set(g, running.sum, sum);
}

/* This thread's vector of a query, a key or a value, with zeros past the edges. */
static Value read_vector(const Block *b, Point point, Role role, Scalar operand)
{
    Gen *g = b->e->g;
    point = point_in_span(b->e, point, role, (Span){b->position, 0, WIDTH, b->lanes * WIDTH});
    Value vector = gen_splat(g, emit_scalar(b->e, &point, operand), WIDTH);
    Value inside = gen_both(g, point.inside[role], point.inside[ROLE_KEY]);
    return gen_select(g, inside, vector, gen_zero(g, form_of(vector)));
}

static Value dot(Gen *g, Value a, Value b)
{
    Value sum = gen_f32(g, 0);
    for (int lane = 0; lane < WIDTH; lane++) {
        Value x = gen_lane(g, a, lane);
        sum = gen_fma(g, x, gen_lane(g, b, lane), sum);
    }
    return sum;
}

static void attend_step(const Block *b, Value first_key)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Attention *attention = &b->attention;
    Value own = gen_add(g, first_key, b->team), keys[KEYS_IN_FLIGHT], values[KEYS_IN_FLIGHT];
    Point points[KEYS_IN_FLIGHT];
    for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
        points[i] =
            point_in_span(e, b->batch, ROLE_KEY, (Span){own, i * THREADS / b->lanes, 1, b->step_keys});
        keys[i] = read_vector(b, points[i], ROLE_INNER, attention->key);
        values[i] = read_vector(b, points[i], ROLE_COLUMN, attention->value);
    }
    for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
        keys[i] = emit_convert(g, keys[i], attention->key->dtype, DTYPE_F32);
        values[i] = emit_convert(g, values[i], attention->value->dtype, DTYPE_F32);
    }
    for (int row = 0; row < b->rows; row++) {
        Partial parts[KEYS_IN_FLIGHT];
        for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
            Point point =
                point_at(b->row_points[row], ROLE_KEY, points[i].at[ROLE_KEY], points[i].inside[ROLE_KEY]);
            Value query = emit_convert(g, b->queries[row], attention->query->dtype, DTYPE_F32);
            emit_define(e, &point, attention->product,
                        across_lanes(g, OP_ADD, dot(g, query, keys[i]), 1, b->lanes));
            Value score = emit_scalar(e, &point, attention->score);
            parts[i] = (Partial){gen_select(g, point.inside[ROLE_KEY], score, gen_f32(g, -INFINITY)),
                                 gen_f32(g, 1), values[i]};
        }
        running_add(g, b->running[row], parts, KEYS_IN_FLIGHT, b->lanes);
    }
}

/* A warp's findings for a row lie in shared memory as the sums, and then the top and the total. */
static int record_bytes(const Block *b)
{
    return b->lanes * WIDTH * WORD_BYTES + VECTOR_BYTES;
}

static Value share_findings(const Block *b)
{
    Gen *g = b->e->g;
    int bytes = record_bytes(b);
    Value records = gpu_shared(b->e, b->rows * WARPS * bytes, VECTOR_BYTES);
    Value warp = gpu_thread(g), lane = take_fixed_digit(g, &warp, WARP_SIZE);
    for (int row = 0; row < b->rows; row++) {
        Partial found = running_get(g, b->running[row]);
        Value total = across_lanes(g, OP_ADD, found.total, b->lanes, WARP_SIZE);
        Value sum = across_lanes(g, OP_ADD, found.sum, b->lanes, WARP_SIZE);
        Value record = gen_mad(g, gen_opi(g, OP_ADD, warp, row * WARPS), bytes, records);
        GEN_IF (g, gen_opi(g, OP_LT, lane, b->lanes))
            gpu_shared_store(g, gen_mad(g, b->position, WORD_BYTES, record), 0, sum);
        GEN_IF (g, gen_is_zero(g, lane))
            gpu_shared_store(g, record, bytes - VECTOR_BYTES, gen_join(g, (Value[]){found.top, total}, 2));
    }
    gpu_sync(b->e);
    return records;
}

/* From here on a thread takes an item, which is one column of one row. */
static Partial merge_warps(const Block *b, Value records, Value item)
{
    Gen *g = b->e->g;
    int bytes = record_bytes(b);
    Value row = item, column = take_fixed_digit(g, &row, b->columns);
    Value record = gen_mad(g, row, WARPS * bytes, records), sums = gen_mad(g, column, WORD_BYTES, record);
    Partial parts[WARPS];
    for (int warp = 0; warp < WARPS; warp++) {
        Value pair = gpu_shared_load(g, (Form){LANE_F32, 2}, record, (warp + 1) * bytes - VECTOR_BYTES);
        parts[warp].top = gen_lane(g, pair, 0);
        parts[warp].total = gen_lane(g, pair, 1);
        parts[warp].sum = gpu_shared_load(g, (Form){LANE_F32, 1}, sums, warp * bytes);
    }
    Running running = running_begin(g, 1);
    running_add(g, running, parts, WARPS, WARP_SIZE);
    return running_get(g, running);
}

static void store_item(const Block *b, Value item, Partial found)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Value row = item, column = take_fixed_digit(g, &row, b->columns);
    Point point = point_in_span(e, b->batch, ROLE_ROW, (Span){gen_add(g, b->first_row, row), 0, 1, b->rows});
    point = point_in_span(e, point, ROLE_COLUMN, (Span){column, 0, 1, 1});
    Value result = gen_mul(g, found.sum, softmax_scale(g, &b->attention, found.total));
    emit_define(e, &point, b->attention.result,
                emit_convert(g, result, DTYPE_F32, b->attention.result->dtype));
    emit_stores(e, &point, 1, STORES_BY_POINT);
}

/* Where the blocks of a tile leave their findings for each other. */
typedef struct {
    Memory memory;
    Value first_block;
} Exchange;

static Place saved_place(const Block *b, Exchange exchange, Value split, Value item)
{
    Gen *g = b->e->g;
    Value index = gen_mad(g, gen_add(g, exchange.first_block, split), b->rows * b->columns, item);
    Place place = {
        .index = gen_opi(g, OP_MUL, index, SAVED_WORDS), .width = SAVED_WORDS, .alignment = SAVED_WORDS};
    place.mask = gen_op(g, OP_LT, split, b->splits);
    return place;
}

static Partial merge_splits(const Block *b, Exchange exchange, Value item)
{
    Gen *g = b->e->g;
    Running running = running_begin(g, 1);
    GEN_FOR (g, first, gen_int(g, 0), b->splits, gen_int(g, SPLITS_IN_FLIGHT)) {
        Partial parts[SPLITS_IN_FLIGHT];
        for (int i = 0; i < SPLITS_IN_FLIGHT; i++) {
            Place place = saved_place(b, exchange, gen_opi(g, OP_ADD, first, i), item);
            Value saved = memory_load(g, exchange.memory, place);
            parts[i].top = gen_select(g, place.mask, gen_lane(g, saved, 0), gen_f32(g, -INFINITY));
            parts[i].total = gen_lane(g, saved, 1);
            parts[i].sum = gen_lane(g, saved, 2);
        }
        running_add(g, running, parts, SPLITS_IN_FLIGHT, WARP_SIZE);
    }
    return running_get(g, running);
}

/* Counts this block, and tells all its threads whether it was the tile's last. */
static Value arrives_last(const Block *b)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Memory counters = launch_counters(e, e->lowering->target.processors);
    Value shared = gpu_shared(e, WORD_BYTES, WORD_BYTES), last = gen_opi(g, OP_SUB, b->splits, 1);
    gpu_sync(e);
    GEN_IF (g, gen_is_zero(g, gpu_thread(g))) {
        gpu_fence(g);
        Value before = gen_atomic_add(g, memory_atomic_address(g, counters, b->tile), gen_int(g, 1));
        gpu_fence(g);
        memory_store(g, counters,
                     (Place){.index = b->tile, .width = 1, .mask = gen_op(g, OP_EQ, before, last)},
                     gen_int(g, 0));
        gpu_shared_store(g, shared, 0, before);
    }
    gpu_sync(e);
    return gen_op(g, OP_EQ, gpu_shared_load(g, (Form){LANE_I32, 1}, shared, 0), last);
}

static void finish(const Block *b, Expr tiles, Expr splits)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    int items = b->rows * b->columns;
    Value records = share_findings(b), thread = gpu_thread(g);
    GEN_IF (g, splits->max > 1 ? gen_opi(g, OP_EQ, b->splits, 1) : NULL)
        GEN_FOR (g, item, thread, gen_int(g, items), gen_int(g, THREADS))
            store_item(b, item, merge_warps(b, records, item));
    if (splits->max == 1)
        return;
    Expr blocks =
        expr_mul(e->ctx, expr_min(e->ctx, tiles, expr_int(e->ctx, e->lowering->target.processors)), splits);
    int scratch = lowering_scratch(e->lowering, expr_scale(e->ctx, blocks, items * SAVED_WORDS * WORD_BYTES));
    Exchange exchange = {.memory = launch_scratch(e, scratch, LANE_F32)};
    exchange.memory.caching = CACHE_COHERENT;
    exchange.first_block = gen_mul(g, b->tile, emit_index(e, splits));
    GEN_IF (g, gen_opi(g, OP_GT, b->splits, 1)) {
        GEN_FOR (g, item, thread, gen_int(g, items), gen_int(g, THREADS)) {
            Partial found = merge_warps(b, records, item);
            Value saved = gen_join(g, (Value[]){found.top, found.total, found.sum, found.sum}, SAVED_WORDS);
            memory_store(g, exchange.memory, saved_place(b, exchange, b->split, item), saved);
        }
        GEN_IF (g, arrives_last(b))
            GEN_FOR (g, item, thread, gen_int(g, items), gen_int(g, THREADS))
                store_item(b, item, merge_splits(b, exchange, item));
    }
}

static void begin_rows(Block *b, Expr row_tiles, Expr splits)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    b->team = gpu_thread(g);
    b->position = gen_opi(g, OP_MUL, take_fixed_digit(g, &b->team, b->lanes), WIDTH);
    b->tile = gpu_block(g);
    b->split = take_digit(e, &b->tile, splits);
    Value batch = b->tile;
    b->first_row = tile_start(e, ROLE_ROW, take_digit(e, &batch, row_tiles), b->rows);
    b->batch = point_in_span(e, point_origin(e), ROLE_BATCH, (Span){batch, 0, 1, 1});
    gpu_follow_previous(e);
    for (int row = 0; row < b->rows; row++) {
        b->row_points[row] = point_in_span(e, b->batch, ROLE_ROW, (Span){b->first_row, row, 1, b->rows});
        b->queries[row] = read_vector(b, b->row_points[row], ROLE_INNER, b->attention.query);
        b->running[row] = running_begin(g, WIDTH);
        emit_invariants(e, &b->row_points[row], b->attention.score,
                        ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
}

static void lower_rows(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    Emitter *e = launch_begin(lowering, THREADS);
    Gen *g = e->g;
    Block b = {e, attention_of(ctx, e->kernel), .rows = 1, .lanes = 1,
               .columns = (int)extents[ROLE_COLUMN]->constant};
    while (b.rows < MAX_ROWS && b.rows < extents[ROLE_ROW]->max)
        b.rows *= 2;
    while (b.lanes * WIDTH < b.columns || b.lanes * WIDTH < extents[ROLE_INNER]->constant)
        b.lanes *= 2;
    b.step_keys = KEYS_IN_FLIGHT * THREADS / b.lanes;
    Expr one = expr_int(ctx, 1), row_tiles = tile_count(ctx, e->kernel, ROLE_ROW, b.rows);
    Expr tiles = expr_mul(ctx, row_tiles, extents[ROLE_BATCH]);
    Expr room = expr_div(ctx, expr_int(ctx, 2 * lowering->target.processors), expr_max(ctx, tiles, one));
    Expr splits = expr_min(ctx, room, tile_count(ctx, e->kernel, ROLE_KEY, STEPS_PER_SPLIT * b.step_keys));
    splits = expr_max(ctx, expr_min(ctx, splits, expr_int(ctx, MAX_SPLITS)), one);

    begin_rows(&b, row_tiles, splits);
    KeyRange keys = visible_keys(e, b.batch, b.first_row, b.rows);
    Value first = gen_opi(g, OP_AND, keys.first, -b.step_keys);
    Value wanted =
        gen_opi(g, OP_DIV, gen_opi(g, OP_SUB, gen_sub(g, keys.end, first), 1), STEPS_PER_SPLIT * b.step_keys);
    wanted = gen_opi(g, OP_MAX, gen_opi(g, OP_ADD, wanted, 1), 1);
    b.splits = gen_op(g, OP_MIN, wanted, emit_index(e, splits));
    GEN_IF (g, gen_op(g, OP_LT, b.split, b.splits)) {
        Value own = gen_mad(g, b.split, b.step_keys, first);
        GEN_FOR (g, key, own, keys.end, gen_opi(g, OP_MUL, b.splits, b.step_keys))
            attend_step(&b, key);
        finish(&b, tiles, splits);
    }
    launch_end(e, expr_mul(ctx, serves, expr_mul(ctx, tiles, splits)));
}

/* Heads that share their keys and values become the rows of one block, once there is enough to read. */
static const Kernel *group_heads(Context *ctx, const Kernel *kernel)
{
    enum { MANY_KEYS = 1 << 17 };
    const Expr *extents = kernel->extents;
    if (!expr_is(extents[ROLE_ROW], 1) ||
        expr_mul(ctx, extents[ROLE_BATCH], extents[ROLE_KEY])->max < MANY_KEYS)
        return kernel;
    const Kernel *grouped = kernel_split_inward(ctx, kernel, ROLE_BATCH, ROLE_ROW);
    Attention attention = attention_of(ctx, grouped);
    return (attention.key->roles | attention.value->roles) & ROLE_BIT(ROLE_ROW) ? kernel : grouped;
}

void gpu_thin_attention(Lowering *lowering, Expr serves)
{
    const Kernel *given = lowering->kernel;
    lowering->kernel = group_heads(lowering->ctx, given);
    lower_rows(lowering, serves);
    lowering->kernel = given;
}

Expr attention_is_thin(const Lowering *lowering)
{
    return expr_less_equal(lowering->ctx, lowering->kernel->extents[ROLE_ROW],
                           expr_int(lowering->ctx, FEW_ROWS));
}
