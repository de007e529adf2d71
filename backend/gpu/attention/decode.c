/* Attention for a few rows, as in decoding, where reading K and V is all the cost. This is flash-decoding
 * (Dao and others, 2023): the keys are split among blocks (split-KV), whose softmaxes are then merged.
 *
 *   for each step of this block's keys:       # a team of lanes takes a few keys, a vector of the head each
 *       load K and V into registers
 *       scores = sum over the team of q * k
 *       probs = online softmax of the scores;  acc += probs * v
 *   merge the warps in shared memory
 *   merge the blocks, in a cluster or through global memory, and store */
#include <math.h>

#include "backend/emit/split.h"
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/split_k.h"

enum {
    THREADS = 256,
    WIDTH = 8, /* of a lane's vector */
    MAX_ROWS = 4,
    FEW_ROWS = 2 * MAX_ROWS,
    KEYS_IN_FLIGHT = 4,
    STEPS_PER_SPLIT = 2, /* at least, since merging through memory takes about as long */
    MAX_SPLITS = 64,
    MAX_CLUSTER_STEPS = 8,
    PARTS_TOGETHER = 8 /* that one merge takes, which is also the most warps and the largest cluster */
};

typedef struct {
    Emitter *e;
    Attention attention;
    int rows, lanes, columns, step_keys;
    Scheduler scheduler;
    Point origin;
    Value splits; /* that have keys */
    RegTile scores, probs, acc;
    Softmax softmax; /* each warp has its own */
    Value queries[MAX_ROWS];
} Cta;

static Point row_point(const Cta *b, Point origin, int row)
{
    return tile_point(b->e, origin, ROLE_ROW, expr_int(b->e->ctx, row), 1);
}

/* Moves a point to this lane's vector of the head. */
static Point vector_point(const Cta *b, Point point, Role role)
{
    return tile_point(b->e, point, role, reg_tile_position(b->e->ctx, &b->acc, 0).column, WIDTH);
}

/* Gives this lane's vector of a query, a key or a value, with zeros past the edges. */
static Value read_vector(const Cta *b, Point point, Role role, Scalar operand)
{
    Gen *g = b->e->g;
    point = vector_point(b, point, role);
    Value vector = gen_splat(g, emit_scalar(b->e, &point, operand), WIDTH);
    Value inside = gen_both(g, point.inside[role], point.inside[ROLE_KEY]);
    return gen_select(g, inside, vector, gen_zero(g, type_of(vector)));
}

/* A cluster's last steps may lie wholly past the end. */
static void place_keys(const Cta *b, Value step, Point *points)
{
    Emitter *e = b->e;
    int cluster = e->launch->cluster;
    Expr steps = expr_scale(e->ctx, tile_count(e->ctx, e->kernel, ROLE_KEY, cluster * b->step_keys), cluster);
    Point origin =
        point_at(b->origin, ROLE_KEY, expr_scale(e->ctx, emit_leaf(e, step, steps), b->step_keys), NULL);
    for (int i = 0; i < KEYS_IN_FLIGHT; i++)
        points[i] = tile_point(e, origin, ROLE_KEY, reg_tile_position(e->ctx, &b->scores, i).column, 1);
}

static Value dot(Gen *g, Value a, Value b)
{
    Value sum = gen_f32(g, 0);
    for (int i = 0; i < WIDTH; i++) {
        Value x = gen_element(g, a, i);
        sum = gen_fma(g, x, gen_element(g, b, i), sum);
    }
    return sum;
}

static void attend_step(const Cta *b, Value step)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    const Attention *attention = &b->attention;
    Value keys[KEYS_IN_FLIGHT], values[KEYS_IN_FLIGHT];
    Point points[KEYS_IN_FLIGHT];
    place_keys(b, step, points);
    for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
        keys[i] = read_vector(b, points[i], ROLE_K, attention->key);
        values[i] = read_vector(b, points[i], ROLE_COLUMN, attention->value);
    }
    for (int vector = 0; vector < b->scores.count; vector++) {
        int row = vector / KEYS_IN_FLIGHT, i = vector % KEYS_IN_FLIGHT;
        Point point = row_point(b, points[i], row);
        Value query = emit_convert(g, b->queries[row], attention->query->dtype, DTYPE_F32);
        Value own = dot(g, query, emit_convert(g, keys[i], attention->key->dtype, DTYPE_F32));
        emit_define(e, &point, attention->matmul, gpu_reduce_lanes(g, OP_ADD, own, b->lanes - 1));
        Value score = emit_scalar(e, &point, attention->score);
        reg_tile_set(g, &b->scores, vector,
                     gen_select(g, point.inside[ROLE_KEY], score, gen_f32(g, -INFINITY)));
    }
    softmax_step(&b->softmax, NULL);
    for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
        Value value = emit_convert(g, values[i], attention->value->dtype, DTYPE_F32);
        for (int row = 0; row < b->rows; row++) {
            Value prob = reg_tile_get(g, &b->probs, row * KEYS_IN_FLIGHT + i);
            reg_tile_set(g, &b->acc, row, gen_fma(g, prob, value, reg_tile_get(g, &b->acc, row)));
        }
    }
}

/* The blocks of a tile take the steps round-robin. */
static void walk_keys(const Cta *b, KeyRange keys)
{
    Gen *g = b->e->g;
    Value own = gen_add(g, b->scheduler.split, gen_opi(g, OP_UDIV, keys.first, b->step_keys));
    Value end = gen_opi(g, OP_UDIV, gen_opi(g, OP_ADD, keys.end, b->step_keys - 1), b->step_keys);
    GEN_FOR (g, step, own, end, b->splits)
        attend_step(b, step);
}

static Expr begin_block(Cta *b, Lowering *lowering, Expr splits)
{
    Emitter *e = b->e = launch_begin(lowering, THREADS);
    Gen *g = e->g;
    e->launch->resident_blocks = 2;
    b->scheduler = (Scheduler){e, {[ROLE_ROW] = b->rows}, ROLE_ROW, ROLE_COLUMN, .splits = splits};
    Expr blocks = scheduler_begin(&b->scheduler), thread = thread_leaf(e);
    b->origin = scheduler_origin(&b->scheduler, b->scheduler.first_job);
    int teams = THREADS / b->lanes;
    RegLayout keys = {{{b->lanes, 0, 0}, {teams, 0, 1}}, {{KEYS_IN_FLIGHT, 0, teams}, {b->rows, 1, 0}}, 1};
    b->scores = reg_tile_new(g, keys, thread, ROLE_ROW, ROLE_KEY, DTYPE_F32);
    b->probs = reg_tile_new(g, keys, thread, ROLE_ROW, ROLE_KEY, DTYPE_F32);
    b->acc = reg_tile_new(g, (RegLayout){{{b->lanes, 0, WIDTH}}, {{b->rows, 1, 0}}, WIDTH}, thread, ROLE_ROW,
                          ROLE_COLUMN, DTYPE_F32);
    b->softmax = (Softmax){e, &b->scores, &b->probs, .acc = &b->acc};
    softmax_begin(&b->softmax);
    return blocks;
}

static void load_queries(Cta *b)
{
    gpu_grid_dependency_wait(b->e);
    for (int row = 0; row < b->rows; row++) {
        Point point = row_point(b, b->origin, row);
        b->queries[row] = read_vector(b, point, ROLE_K, b->attention.query);
        emit_invariants(b->e, &point, b->attention.score, ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW));
    }
}

/* A warp's part for a row is the acc of each column, and then the max and the sum. */
static int row_bytes(const Cta *b)
{
    return b->lanes * WIDTH * WORD_BYTES + VECTOR_BYTES;
}

static SplitK share_warps(const Cta *b)
{
    Gen *g = b->e->g;
    int warps = THREADS / warp_size(g), bytes = row_bytes(b);
    SplitK parts = {b->e, SPLIT_IN_BLOCK, warps, b->rows * bytes,
                    .shared = gpu_shared(b->e, warps * b->rows * bytes, VECTOR_BYTES)};
    Value warp = gpu_thread(g), lane = divmod_by(g, &warp, warp_size(g));
    for (int row = 0; row < b->rows; row++) {
        SoftmaxPart own = softmax_row(&b->softmax, row);
        Value acc = gpu_reduce_lanes(g, OP_ADD, reg_tile_get(g, &b->acc, row),
                                     layout_row_lanes(g, &b->scores.layout));
        GEN_IF (g, gen_opi(g, OP_LT, lane, b->lanes))
            split_k_put(&parts, warp,
                        (SharedPlace){gen_opi(g, OP_MUL, lane, WIDTH * WORD_BYTES), row * bytes, NULL}, acc);
        GEN_IF (g, gen_is_zero(g, lane))
            split_k_put(&parts, warp, (SharedPlace){gen_int(g, 0), (row + 1) * bytes - VECTOR_BYTES, NULL},
                        gen_join(g, (Value[]){own.max, own.sum}, 2));
    }
    split_k_arrive(&parts, NULL, NULL);
    return parts;
}

/* From here on a thread takes an item, which is one column of one row. */
static SoftmaxPart merge_warps(const Cta *b, const SplitK *warps, Value item)
{
    Gen *g = b->e->g;
    Value row = item, column = divmod_by(g, &row, b->columns), start = gen_opi(g, OP_MUL, row, row_bytes(b));
    SharedPlace statistics = {start, row_bytes(b) - VECTOR_BYTES, NULL},
                acc = {.address = gen_mad(g, column, WORD_BYTES, start)};
    SoftmaxPart parts[PARTS_TOGETHER];
    ASSERT(warps->splits <= PARTS_TOGETHER);
    for (int warp = 0; warp < warps->splits; warp++) {
        Value pair = split_k_get(warps, gen_int(g, warp), statistics, (VectorType){ELEMENT_F32, 2}, NULL);
        parts[warp].max = gen_element(g, pair, 0);
        parts[warp].sum = gen_element(g, pair, 1);
        parts[warp].acc = split_k_get(warps, gen_int(g, warp), acc, (VectorType){ELEMENT_F32, 1}, NULL);
    }
    return softmax_merge(g, parts, warps->splits);
}

static void store_item(const Cta *b, Value item, SoftmaxPart whole)
{
    Emitter *e = b->e;
    Gen *g = e->g;
    Mode items[MAX_MODES] = {{b->columns, 0, 1}, {b->rows, 1, 0}};
    Position position = modes_at(e->ctx, items, emit_leaf(e, item, expr_int(e->ctx, b->rows * b->columns)));
    Point point =
        tile_point(e, tile_point(e, b->origin, ROLE_ROW, position.row, 1), ROLE_COLUMN, position.column, 1);
    Value result = gen_mul(g, whole.acc, softmax_scale(g, &b->attention, whole.sum));
    emit_define(e, &point, b->attention.result,
                emit_convert(g, result, DTYPE_F32, b->attention.result->dtype));
    emit_stores(e, &point, 1, STORES_BY_POINT);
}

/* A block's part for an item travels as one vector. */
static Value packed(Gen *g, SoftmaxPart part)
{
    return gen_join(g, (Value[]){part.max, part.sum, part.acc, part.acc}, VECTOR_WORDS);
}

static SoftmaxPart unpacked(Gen *g, Value vector)
{
    Value max = gen_element(g, vector, 0), sum = gen_element(g, vector, 1);
    return (SoftmaxPart){max, sum, gen_element(g, vector, 2)};
}

static SharedPlace item_place(Gen *g, Value item, Value rank)
{
    return (SharedPlace){gen_opi(g, OP_MUL, item, VECTOR_BYTES), 0, rank};
}

static SoftmaxPart merge_splits(const Cta *b, const SplitK *blocks, Value item)
{
    Gen *g = b->e->g;
    Variable so_far = gen_variable(
        g, "merged", packed(g, (SoftmaxPart){gen_f32(g, -INFINITY), gen_f32(g, 0), gen_f32(g, 0)}));
    GEN_FOR (g, first, gen_int(g, 0), b->splits, gen_int(g, PARTS_TOGETHER)) {
        SoftmaxPart parts[1 + PARTS_TOGETHER] = {unpacked(g, gen_get(g, so_far))};
        for (int i = 0; i < PARTS_TOGETHER; i++) {
            Value split = gen_opi(g, OP_ADD, first, i), exists = gen_op(g, OP_LT, split, b->splits);
            parts[1 + i] =
                unpacked(g, split_k_get(blocks, split, item_place(g, item, NULL), so_far.type, exists));
            parts[1 + i].max = gen_select(g, exists, parts[1 + i].max, gen_f32(g, -INFINITY));
        }
        gen_set(g, so_far, packed(g, softmax_merge(g, parts, COUNT_OF(parts))));
    }
    return unpacked(g, gen_get(g, so_far));
}

static void merge_through_memory(const Cta *b)
{
    Emitter *e = b->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const Scheduler *scheduler = &b->scheduler;
    SplitK warps = share_warps(b);
    Value thread = gpu_thread(g), items = gen_int(g, b->rows * b->columns), threads = gen_int(g, THREADS);
    GEN_IF (g, scheduler->splits->max > 1 ? gen_opi(g, OP_EQ, b->splits, 1) : ALWAYS)
        GEN_FOR (g, item, thread, items, threads)
            store_item(b, item, merge_warps(b, &warps, item));
    if (scheduler->splits->max == 1)
        return;
    Expr parts =
        expr_mul(ctx, expr_min(ctx, scheduler->jobs, expr_int(ctx, g->target.sm_count)), scheduler->splits);
    SplitK blocks = split_k_in_memory(e, parts, b->rows * b->columns * VECTOR_BYTES,
                                      gen_mul(g, scheduler->first_job, emit_word(e, scheduler->splits)));
    GEN_IF (g, gen_opi(g, OP_GT, b->splits, 1)) {
        GEN_FOR (g, item, thread, items, threads) {
            Value part = packed(g, merge_warps(b, &warps, item));
            split_k_put(&blocks, scheduler->split, item_place(g, item, NULL), part);
        }
        GEN_IF (g, split_k_arrive(&blocks, scheduler->first_job, b->splits))
            GEN_FOR (g, item, thread, items, threads)
                store_item(b, item, merge_splits(b, &blocks, item));
    }
}

/* There are enough splits for two blocks on each SM. A mask may leave some of them without keys. */
static Expr lower_streaming(Cta *b, Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    while (b->rows < MAX_ROWS && b->rows < kernel->extents[ROLE_ROW]->max)
        b->rows *= 2;
    int split_keys = STEPS_PER_SPLIT * b->step_keys;
    Expr one = expr_int(ctx, 1),
         tiles = expr_mul(ctx, tile_count(ctx, kernel, ROLE_ROW, b->rows), kernel->extents[ROLE_BATCH]);
    Expr room = expr_div(ctx, expr_int(ctx, 2 * lowering->target.sm_count), expr_max(ctx, tiles, one));
    Expr splits = expr_min(ctx, room, tile_count(ctx, kernel, ROLE_KEY, split_keys));
    int most = lowering->target.has_grid_sync ? MAX_SPLITS : 1;
    splits = expr_max(ctx, expr_min(ctx, splits, expr_int(ctx, most)), one);

    Expr blocks = begin_block(b, lowering, splits);
    Gen *g = b->e->g;
    load_queries(b);
    KeyRange keys = visible_keys(b->e, b->origin, b->rows);
    Value last = gen_opi(g, OP_SUB, gen_sub(g, keys.end, keys.first), 1);
    Value wanted = gen_opi(g, OP_MAX, gen_opi(g, OP_ADD, gen_opi(g, OP_DIV, last, split_keys), 1), 1);
    b->splits = gen_op(g, OP_MIN, wanted, emit_word(b->e, splits));
    GEN_IF (g, gen_op(g, OP_LT, b->scheduler.split, b->splits)) {
        walk_keys(b, keys);
        merge_through_memory(b);
    }
    return blocks;
}

static void prefetch_step(const Cta *b, Value step)
{
    Point points[KEYS_IN_FLIGHT];
    place_keys(b, step, points);
    for (int i = 0; i < KEYS_IN_FLIGHT; i++) {
        Point key = vector_point(b, points[i], ROLE_K), value = vector_point(b, points[i], ROLE_COLUMN);
        emit_prefetch(b->e, &key, b->attention.key, ROLE_BIT(ROLE_KEY));
        emit_prefetch(b->e, &value, b->attention.value, ROLE_BIT(ROLE_KEY));
    }
}

/* A cluster has one row, whose columns are dealt out to its blocks. */
static void merge_in_cluster(const Cta *b, const SplitK *blocks)
{
    Gen *g = b->e->g;
    int share = b->columns / blocks->splits;
    SplitK warps = share_warps(b);
    Value thread = gpu_thread(g);
    GEN_IF (g, gen_opi(g, OP_LT, thread, b->columns)) {
        Value owner = thread, item = divmod_by(g, &owner, share),
              part = packed(g, merge_warps(b, &warps, thread));
        split_k_put(blocks, b->scheduler.split, item_place(g, item, owner), part);
    }
    GEN_IF (g, gen_opi(g, OP_LT, thread, share)) {
        split_k_arrive(blocks, NULL, NULL);
        SoftmaxPart parts[PARTS_TOGETHER];
        for (int i = 0; i < blocks->splits; i++)
            parts[i] = unpacked(g, split_k_get(blocks, gen_int(g, i), item_place(g, thread, NULL),
                                               (VectorType){ELEMENT_F32, VECTOR_WORDS}, NULL));
        SoftmaxPart whole = softmax_merge(g, parts, blocks->splits);
        store_item(b, gen_mad(g, b->scheduler.split, share, thread), whole);
    }
}

/* With so little work only the latency counts, so each row gets a cluster, and a block that has just one step
 * takes it without first asking which keys are visible. */
static Expr lower_clustered(Cta *b, Lowering *lowering, int cluster)
{
    ASSERT(b->columns % cluster == 0 && b->columns <= THREADS);
    Expr blocks = begin_block(b, lowering, expr_int(lowering->ctx, cluster));
    Emitter *e = b->e;
    e->launch->cluster = cluster;
    b->splits = gen_int(e->g, cluster);
    prefetch_step(b, b->scheduler.split);
    SplitK parts = split_k_by_mailbox(e, cluster, b->columns / cluster * VECTOR_BYTES);
    mbarrier_publish(e);
    load_queries(b);
    if (e->kernel->extents[ROLE_KEY]->max <= cluster * b->step_keys)
        attend_step(b, b->scheduler.split);
    else
        walk_keys(b, visible_keys(e, b->origin, 1));
    merge_in_cluster(b, &parts);
    return blocks;
}

static int team_lanes(const Kernel *kernel)
{
    const Expr *extents = kernel->extents;
    int lanes = 1;
    while (lanes * WIDTH < extents[ROLE_COLUMN]->constant || lanes * WIDTH < extents[ROLE_K]->constant)
        lanes *= 2;
    return lanes;
}

/* Gives the blocks of each row's cluster, or 1 where there is too much work for that. */
static int brief_cluster(const Lowering *lowering)
{
    const Target *target = &lowering->target;
    const Kernel *kernel = lowering->kernel;
    int64_t rows = expr_mul(lowering->ctx, kernel->extents[ROLE_BATCH], kernel->extents[ROLE_ROW])->max,
            steps = tile_count(lowering->ctx, kernel, ROLE_KEY, KEYS_IN_FLIGHT * THREADS / team_lanes(kernel))
                        ->max;
    int cluster = 1;
    while (cluster < target->max_cluster && cluster < PARTS_TOGETHER && cluster < steps &&
           rows <= target->sm_count / cluster)
        cluster *= 2;
    return steps <= cluster * MAX_CLUSTER_STEPS ? cluster : 1;
}

static void lower_rows(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    Cta b = {.attention = attention_of(ctx, lowering->kernel),
             .rows = 1,
             .lanes = team_lanes(lowering->kernel),
             .columns = (int)lowering->kernel->extents[ROLE_COLUMN]->constant};
    ASSERT(b.lanes <= lowering->target.warp_size);
    b.step_keys = KEYS_IN_FLIGHT * THREADS / b.lanes;
    int cluster = brief_cluster(lowering);
    Expr blocks = cluster > 1 ? lower_clustered(&b, lowering, cluster) : lower_streaming(&b, lowering);
    launch_describe(b.e, "flash-decoding, merged %s", cluster > 1 ? "in a cluster" : "through memory");
    launch_end(b.e, expr_mul(ctx, serves, blocks));
}

/* Heads that share their keys and values (grouped-query attention) become the rows of one block. */
static const Kernel *group_heads(Context *ctx, const Kernel *kernel)
{
    if (!expr_is(kernel->extents[ROLE_ROW], 1))
        return kernel;
    const Kernel *grouped = kernel_split_inward(ctx, kernel, ROLE_BATCH, ROLE_ROW);
    Attention attention = attention_of(ctx, grouped);
    return (attention.key->roles | attention.value->roles) & ROLE_BIT(ROLE_ROW) ? kernel : grouped;
}

/* Brief work, as for one text, ends soonest without the tensor cores. Heads are then grouped only once there
 * is enough to read.
 */
void gpu_decode_attention(Lowering *lowering, Expr serves)
{
    enum { MANY_KEYS = 1 << 17 };
    Context *ctx = lowering->ctx;
    const Kernel *given = lowering->kernel;
    Expr rows = expr_mul(ctx, given->extents[ROLE_BATCH], given->extents[ROLE_ROW]);
    bool is_brief = rows->max <= lowering->target.sm_count / 2 && brief_cluster(lowering) > 1;
    lowering->kernel = group_heads(ctx, given);
    if (!is_brief)
        serves = expr_mul(ctx, serves, expr_not(ctx, gpu_sm90_decode_attention(lowering, serves)));
    if (expr_mul(ctx, given->extents[ROLE_BATCH], given->extents[ROLE_KEY])->max < MANY_KEYS)
        lowering->kernel = given;
    if (!expr_is(serves, 0))
        lower_rows(lowering, serves);
    lowering->kernel = given;
}

/* The kernel keeps no statistics, and needs scores that some mask has not made constant. */
Expr attention_is_decode(const Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    if (kernel->kind != KERNEL_ATTENTION || kernel_find(ctx, kernel, SCALAR_STATISTIC).count ||
        !kernel_find(ctx, kernel, SCALAR_MATMUL).count || attention_of(ctx, kernel).spared)
        return expr_int(ctx, 0);
    return expr_less_equal(ctx, kernel->extents[ROLE_ROW], expr_int(ctx, FEW_ROWS));
}
