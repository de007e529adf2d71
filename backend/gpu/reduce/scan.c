/* Scans. A block holds a tile in registers. A row's columns in the tile go to segments (each within one
 * warp), within a segment to `vectors` steps, then to lanes, and last to the elements of a vector:
 *
 *     scan each vector;  scan the vectors' totals over the lanes;  join the segments through shared memory
 *     combine each result with the prefix of the tiles before, and store
 *
 * Where rows are many or short, a block walks along its rows tile by tile, and carries that prefix. Where
 * they are few and long, blocks take tiles by ticket and find it by decoupled look-back (see scan_warp.c), if
 * the target lets blocks wait for each other. */
#include "backend/emit/split.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/reduce/scan_warp.h"
#include "backend/gpu/vectors.h"

enum {
    BLOCK_THREADS = 256,
    THREAD_WORDS = 32,    /* of a tile, that each thread holds */
    WALKING_COLUMNS = 16, /* of a tile, that each thread of a walking block holds */
    MAX_VECTORS = 16,
    LONG_ROW_TILES = 4,   /* a row of no more tiles is always walked */
    LOOK_BACK_BLOCKS = 4, /* on each SM, where their registers allow it */
    TILES_AHEAD = 96      /* the distance of the prefetch, in tickets */
};

typedef struct {
    int rows, segments, vectors, lanes, width;
    bool is_across; /* neighbouring threads take neighbouring rows */
} Tiling;

typedef struct {
    Emitter *e;
    Tiling tiling;
    Value row, segment, lane; /* of this thread, in the block */
    Point point;
} Scanner;

/* This is what a thread holds of a tile. */
typedef struct {
    Point points[MAX_VECTORS];
    Tuple scanned[MAX_VECTORS]; /* within each vector, and at last within the tile */
    Prefix before[MAX_VECTORS]; /* within the segment */
    Prefix before_segment;
    Tuple total;
} Held;

static int tile_columns(Tiling tiling)
{
    return tiling.segments * tiling.vectors * tiling.lanes * tiling.width;
}

static Tiling choose_tiling(const Lowering *lowering, bool is_across, int most_columns)
{
    const Kernel *kernel = lowering->kernel;
    int64_t columns = kernel->extents[ROLE_COLUMN]->max;
    int vector_bytes = lowering->target.vector_bytes, lanes = lowering->target.warp_size;
    int share = most_columns;
    while (share > 1 && share * scan_word_count(lowering->ctx, kernel) > THREAD_WORDS)
        share /= 2;
    int narrowest = vector_bytes / 2;
    VEC_EACH (argument, kernel->arguments)
        if (dtype_bytes(argument->dtype) < narrowest)
            narrowest = dtype_bytes(argument->dtype);
    Tiling t = {.segments = 1, .vectors = 1, .lanes = 1, .width = 1, .is_across = is_across};
    if (!is_across) {
        t.width = dividing_width(kernel, ROLE_COLUMN, power_of_2_within(vector_bytes / narrowest, 1, share));
        t.lanes = power_of_2_within(ceil_div(columns, t.width), 1, lanes);
    }
    int most_vectors = power_of_2_within(share / t.width, 1, MAX_VECTORS);
    if (t.lanes > 1 && !lowering->target.has_shuffles) /* Each vector would cost a dozen barriers. */
        most_vectors = 1;
    t.vectors = power_of_2_within(ceil_div(columns, tile_columns(t)), 1, most_vectors);
    t.segments = power_of_2_within(ceil_div(columns, tile_columns(t)), 1, BLOCK_THREADS / lanes);
    t.rows = BLOCK_THREADS / (t.segments * t.lanes);
    return t;
}

static Scanner scanner_begin(Lowering *lowering, Tiling tiling)
{
    Scanner s = {.e = launch_begin(lowering, BLOCK_THREADS), .tiling = tiling};
    Gen *g = s.e->g;
    gpu_grid_dependency_wait(s.e);
    Value rest = gpu_thread(g);
    s.lane = divmod_by(g, &rest, tiling.lanes);
    Value digit = divmod_by(g, &rest, tiling.is_across ? tiling.rows : tiling.segments);
    s.row = tiling.is_across ? digit : rest;
    s.segment = tiling.is_across ? rest : digit;
    return s;
}

static void place_rows(Scanner *s, Value group)
{
    Value row = gen_add(s->e->g, tile_start(s->e, ROLE_ROW, group, s->tiling.rows), s->row);
    s->point = point_in_tile(s->e, point_origin(s->e), ROLE_ROW, (Positions){row, 0, 1, s->tiling.rows});
}

/* Scans the elements of a vector in place, and returns the last. */
static Tuple scan_vector(Emitter *e, Tuple vector, int width)
{
    Tuple elements[VECTOR_BYTES];
    ASSERT(width <= COUNT_OF(elements));
    for (int j = 0; j < width; j++) {
        elements[j] = tuple_new(e, vector.count);
        for (int i = 0; i < vector.count; i++)
            elements[j].items[i] = gen_element(e->g, vector.items[i], j);
        if (j)
            elements[j] = scan_combine(e, elements[j - 1], elements[j]);
    }
    for (int i = 0; i < vector.count; i++) {
        Value parts[VECTOR_BYTES];
        for (int j = 0; j < width; j++)
            parts[j] = elements[j].items[i];
        vector.items[i] = gen_join(e->g, parts, width);
    }
    return elements[width - 1];
}

static void scan_segment(const Scanner *s, Held *held)
{
    Emitter *e = s->e;
    Gen *g = e->g;
    int lanes = s->tiling.lanes;
    Value thread = gpu_thread(g);
    Prefix running = {0};
    for (int i = 0; i < s->tiling.vectors; i++) {
        Tuple total = warp_scan(e, scan_vector(e, held->scanned[i], s->tiling.width), lanes);
        Prefix before_lane = {0};
        if (lanes > 1) {
            before_lane.value = tuple_shuffle(e, total, gen_opi(g, OP_SUB, thread, 1));
            before_lane.is_there = gen_opi(g, OP_GT, s->lane, 0);
            total = tuple_shuffle(e, total, gen_opi(g, OP_OR, thread, lanes - 1));
        }
        held->before[i] = prefix_join(e, running, before_lane);
        running = prefix_join(e, running, (Prefix){total, NULL});
    }
    held->total = running.value;
}

static void put_shared(Emitter *e, Value address, int pitch, Tuple tuple)
{
    Tuple words = tuple_to_words(e, tuple);
    for (int i = 0; i < words.count; i++)
        gpu_shared_store(e->g, address, i * pitch, words.items[i]);
}

static Tuple get_shared(Emitter *e, Value address, int pitch, Tuple model)
{
    Tuple words = tuple_new(e, scan_word_count(e->ctx, e->kernel));
    for (int i = 0; i < words.count; i++)
        words.items[i] = gpu_shared_load(e->g, (VectorType){ELEMENT_I32, 1}, address, i * pitch);
    return tuple_from_words(e, words, model);
}

static void join_segments(const Scanner *s, Held *held)
{
    Emitter *e = s->e;
    Gen *g = e->g;
    int segment_bytes = s->tiling.rows * WORD_BYTES, pitch = s->tiling.segments * segment_bytes;
    Value totals = gpu_shared(e, scan_word_count(e->ctx, e->kernel) * pitch, WORD_BYTES);
    totals = gen_mad(g, s->row, WORD_BYTES, totals);
    GEN_IF (g, gen_is_zero(g, s->lane))
        put_shared(e, gen_mad(g, s->segment, segment_bytes, totals), pitch, held->total);
    gpu_sync(e);
    held->total = get_shared(e, totals, pitch, held->total);
    held->before_segment = (Prefix){held->total, gen_opi(g, OP_GT, s->segment, 0)};
    for (int i = 1; i < s->tiling.segments; i++) {
        Tuple next = get_shared(e, gen_opi(g, OP_ADD, totals, i * segment_bytes), pitch, held->total);
        held->total = scan_combine(e, held->total, next);
        held->before_segment.value =
            tuple_select(e, gen_opi(g, OP_GT, s->segment, i), held->total, held->before_segment.value);
    }
}

static void place_columns(const Scanner *s, Value tile, int bound, Point *points)
{
    Emitter *e = s->e;
    Tiling t = s->tiling;
    int stride = t.lanes * t.width;
    Value first =
        gen_mad(e->g, s->segment, t.vectors * stride, tile_start(e, ROLE_COLUMN, tile, tile_columns(t)));
    first = gen_mad(e->g, s->lane, t.width, first);
    for (int i = 0; i < t.vectors; i++)
        points[i] = point_in_tile(e, s->point, ROLE_COLUMN, (Positions){first, i * stride, t.width, bound});
}

/* Prefetching a later tile keeps memory busy while the current tile waits for those before it. */
static void prefetch_tile(Scanner s, Value ticket)
{
    Emitter *e = s.e;
    Point points[MAX_VECTORS];
    place_rows(&s, divmod(e, &ticket, e->kernel->extents[ROLE_ROW]));
    place_columns(&s, ticket, 0, points);
    for (int i = 0; i < s.tiling.vectors; i++)
        emit_prefetch(e, &points[i], scan_of(e->ctx, e->kernel), ROLE_BIT(ROLE_COLUMN));
}

static Held scan_tile(const Scanner *s, Value tile)
{
    Emitter *e = s->e;
    Tiling t = s->tiling;
    Held held = {0};
    place_columns(s, tile, tile_columns(t), held.points);
    for (int i = 0; i < t.vectors; i++)
        held.scanned[i] = scan_operands(e, &held.points[i]);
    scan_segment(s, &held);
    if (t.segments > 1)
        join_segments(s, &held);
    for (int i = 0; i < t.vectors; i++) {
        Prefix before = prefix_join(e, held.before_segment, held.before[i]);
        held.scanned[i] = prefix_join(e, before, (Prefix){held.scanned[i], NULL}).value;
    }
    return held;
}

static void store_tile(const Scanner *s, const Held *held, Prefix before_tile)
{
    Emitter *e = s->e;
    for (int i = 0; i < s->tiling.vectors; i++)
        scan_define(e, &held->points[i], prefix_join(e, before_tile, (Prefix){held->scanned[i], NULL}).value);
    emit_stores(e, held->points, s->tiling.vectors, STORES_BY_POINT);
}

static void lower_walking(Lowering *lowering, Tiling tiling, Expr serves)
{
    Context *ctx = lowering->ctx;
    Scanner s = scanner_begin(lowering, tiling);
    Emitter *e = s.e;
    Gen *g = e->g;
    place_rows(&s, gpu_block(g));
    Expr tiles = tile_count(ctx, e->kernel, ROLE_COLUMN, tile_columns(tiling));
    Scalar scan = scan_of(ctx, e->kernel);
    Tuple zeros = tuple_new(e, scan->count);
    for (int i = 0; i < scan->count; i++)
        zeros.items[i] = gen_zero(g, (VectorType){element_for(scan->operands[i]->dtype), 1});
    TupleVariable carry = tuple_variable(e, zeros);
    Value count = emit_index(e, tiles);
    GEN_FOR (g, tile, gen_int(g, 0), count, gen_int(g, 1)) {
        Held held = scan_tile(&s, tile);
        Prefix before = {.value = tuple_get(e, carry)};
        before.is_there = gen_opi(g, OP_GT, tile, 0);
        store_tile(&s, &held, before);
        tuple_set(e, carry, prefix_join(e, before, (Prefix){held.total, NULL}).value);
        if (tiling.segments > 1 && tiles->max > 1)
            gpu_sync(e);
    }
    launch_end(e, expr_mul(ctx, serves, tile_count(ctx, lowering->kernel, ROLE_ROW, tiling.rows)));
}

/* Has the values computed by this point, so that their operands hold no registers during the look-back. */
static void pin(Gen *g, Tuple tuple)
{
    for (int i = 0; i < tuple.count; i++)
        if (element_size(type_of(tuple.items[i]).element) == WORD_BYTES)
            tuple.items[i] = gpu_pin(g, tuple.items[i]);
}

/* Takes a ticket, which only thread 0 knows until share_ticket. */
static Value take_ticket(Emitter *e, const LookBack *look_back)
{
    Gen *g = e->g;
    Variable ticket = gen_variable(g, "ticket", gen_int(g, 0));
    GEN_IF (g, gen_is_zero(g, gpu_thread(g)))
        gen_set(g, ticket, look_back_ticket(e, look_back));
    return gen_get(g, ticket);
}

/* Gives every thread the ticket of thread 0. */
static Value share_ticket(Emitter *e, Value ticket)
{
    Gen *g = e->g;
    Value shared = gpu_shared(e, WORD_BYTES, WORD_BYTES);
    GEN_IF (g, gen_is_zero(g, gpu_thread(g)))
        gpu_shared_store(g, shared, 0, ticket);
    gpu_sync(e);
    return gpu_shared_load(g, (VectorType){ELEMENT_I32, 1}, shared, 0);
}

/* Scans the tile of that ticket, and returns the block's next ticket, whose latency the stores hide. */
static Value scan_ticket(Scanner s, const LookBack *look_back, Value ticket)
{
    Emitter *e = s.e;
    Gen *g = e->g;
    prefetch_tile(s, gen_opi(g, OP_ADD, ticket, TILES_AHEAD));
    Value tile = ticket, row = divmod(e, &tile, e->kernel->extents[ROLE_ROW]);
    place_rows(&s, row);
    Held held = scan_tile(&s, tile);
    for (int i = 0; i < s.tiling.vectors; i++)
        pin(g, held.scanned[i]);
    Value shared = gpu_shared(e, scan_word_count(e->ctx, e->kernel) * WORD_BYTES, WORD_BYTES);
    GEN_IF (g, gen_is_zero(g, s.segment)) {
        Tuple before = look_back_prefix(e, look_back, row, tile, held.total);
        GEN_IF (g, gen_is_zero(g, s.lane))
            put_shared(e, shared, WORD_BYTES, before);
    }
    gpu_sync(e);
    Tuple before = get_shared(e, shared, WORD_BYTES, held.total);
    Value next = take_ticket(e, look_back);
    store_tile(&s, &held, (Prefix){before, gen_opi(g, OP_GT, tile, 0)});
    return share_ticket(e, next);
}

/* Blocks take tiles by ticket until none is left, so a tile waits only for blocks that are running. A block
 * takes many tiles so that it can hide the latency of each ticket after its first. */
static void lower_look_back(Lowering *lowering, Tiling tiling, Expr serves)
{
    Context *ctx = lowering->ctx;
    LookBack look_back = look_back_begin(
        lowering, tile_count(ctx, lowering->kernel, ROLE_COLUMN, tile_columns(tiling)), serves);
    Scanner s = scanner_begin(lowering, tiling);
    Emitter *e = s.e;
    Gen *g = e->g;
    ASSERT(tiling.rows == 1 && tiling.lanes == warp_size(g)); /* Segment 0 is the warp that looks back. */
    e->launch->resident_blocks =
        tiling.width > 1 && scan_word_count(ctx, e->kernel) == 1 ? LOOK_BACK_BLOCKS : 0;
    Value first = take_ticket(e, &look_back);
    prefetch_tile(s, gpu_block(g)); /* Some block's first ticket will be for this tile. */
    Variable ticket = gen_variable(g, "ticket", share_ticket(e, first));
    Expr tiles = expr_mul(ctx, e->kernel->extents[ROLE_ROW], look_back.tiles);
    Value count = gen_cast(g, emit_index(e, tiles), ELEMENT_I32);
    GEN_WHILE (g, gen_op(g, OP_LT, gen_get(g, ticket), count))
        gen_set(g, ticket, scan_ticket(s, &look_back, gen_get(g, ticket)));
    Expr blocks = expr_min(ctx, tiles, expr_scale(ctx, size_sm_count(ctx), LOOK_BACK_BLOCKS));
    launch_end(e, expr_mul(ctx, serves, blocks));
}

/* The loads decide, unless they are all small beside the stores, as where a scan runs over a broadcast. */
static bool goes_across(Context *ctx, const Kernel *kernel)
{
    TrafficList accesses = main_traffic(ctx, kernel);
    VEC_EACH (access, accesses)
        if (access->load)
            return scalar_favours(ctx, kernel, scan_of(ctx, kernel), ROLE_ROW, ROLE_COLUMN);
    return stores_favour_rows(ctx, kernel);
}

void gpu_scan(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    bool is_across = goes_across(ctx, kernel);
    Tiling walking = choose_tiling(lowering, is_across, WALKING_COLUMNS),
           single_pass = choose_tiling(lowering, false, THREAD_WORDS);
    /* Look-back tiles read badly where neighbours in memory are different rows, so there they are the last
     * resort. */
    int few = is_across ? lowering->target.sm_count / 8 : lowering->target.sm_count * 4;
    Expr are_few = expr_less(ctx, tile_count(ctx, kernel, ROLE_ROW, walking.rows), expr_int(ctx, few));
    Expr are_long = expr_less(ctx, expr_int(ctx, LONG_ROW_TILES * tile_columns(single_pass)),
                              kernel->extents[ROLE_COLUMN]);
    Expr looks_back = lowering->target.has_grid_sync ? expr_mul(ctx, are_few, are_long) : expr_int(ctx, 0);
    if (!expr_is(looks_back, 1))
        lower_walking(lowering, walking, expr_not(ctx, looks_back));
    if (!expr_is(looks_back, 0))
        lower_look_back(lowering, single_pass, looks_back);
}
