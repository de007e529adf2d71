/* Sorts: a bitonic sort (Batcher, 1968) of each run of a row, and then a merge sort of the runs.
 *
 *     first launch:  a block sorts one run, or several short rows, in shared memory; a thread orders pairs
 *     each merge:    a thread takes one item, counts the smaller items in the other runs of its group by
 *                    binary search, and stores the item at that rank in the other scratch half
 *
 * The launch that completes a row makes the kernel's stores instead. Where long runs would leave SMs idle,
 * the runs are short and one merge takes them all. */
#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/grid.h"
#include "backend/gpu/vectors.h"

enum {
    LONGEST_RUN = 2048,
    FEWEST_ITEMS = 512,
    MOST_THREADS = 512,
    MERGE_THREADS = 128,
    MERGED_RUNS = 4,
    MOST_MERGED_RUNS = 16
};

/* An item is a vector of a key and the column that it came from. No two items of a row are equal, which makes
 * the sort stable. */
typedef struct {
    Lowering *lowering;
    Scalar sort;
    VectorType item;
    int item_bytes;
    int run;     /* the length of the runs that the first launch sorts */
    int merged;  /* the runs that become one in each merge */
    int scratch; /* two halves, each with an item for each point; only when a row may outgrow a run */
    Expr points;
} Sorter;

static Value comes_before(Gen *g, Value a, Value b)
{
    Value is_less = gen_op(g, OP_LT, a, b), is_equal = gen_op(g, OP_EQ, a, b);
    Value by_key = gen_element(g, is_less, 0), by_column = gen_element(g, is_less, 1);
    return gen_select(g, gen_element(g, is_equal, 0), by_column, by_key);
}

/* Each thread orders pairs whose positions differ by `flip`, of which `distance` is the highest bit. */
static void compare_and_swap(Emitter *e, const Sorter *s, Value items, int count, Value distance, Value flip)
{
    Gen *g = e->g;
    Value thread = gpu_thread(g);
    ASSERT(!(count & (count - 1)) && count / 2 % e->launch->threads == 0);
    for (int first = 0; first < count / 2; first += e->launch->threads) {
        Value pair = gen_opi(g, OP_ADD, thread, first);
        Value low = gen_add(g, pair, gen_op(g, OP_AND, pair, gen_negate(g, distance)));
        Value at_low = gen_mad(g, low, s->item_bytes, items);
        Value at_high = gen_mad(g, gen_op(g, OP_XOR, low, flip), s->item_bytes, items);
        Value a = gpu_shared_load(g, s->item, at_low, 0), b = gpu_shared_load(g, s->item, at_high, 0);
        GEN_IF (g, comes_before(g, b, a)) {
            gpu_shared_store(g, at_low, 0, b);
            gpu_shared_store(g, at_high, 0, a);
        }
    }
    gpu_sync(e);
}

/* Every pair is put in ascending order, so the padding stays at the end of a run and needs no steps. */
static void sort_runs(Emitter *e, const Sorter *s, Value items, int count)
{
    Gen *g = e->g;
    Value length = emit_index(e, expr_min(e->ctx, e->kernel->extents[ROLE_COLUMN], expr_int(e->ctx, s->run)));
    Variable sorted = gen_variable(g, "sorted", gen_int(g, 1));
    GEN_WHILE (g, gen_op(g, OP_LT, gen_get(g, sorted), length)) {
        Value half = gen_get(g, sorted), whole = gen_add(g, half, half);
        Variable distance = gen_variable(g, "distance", half);
        Variable flip = gen_variable(g, "flip", gen_opi(g, OP_SUB, whole, 1));
        GEN_WHILE (g, gen_opi(g, OP_GT, gen_get(g, distance), 0)) {
            Value now = gen_get(g, distance), next = gen_opi(g, OP_USHR, now, 1);
            compare_and_swap(e, s, items, count, now, gen_get(g, flip));
            gen_set(g, distance, next);
            gen_set(g, flip, next);
        }
        gen_set(g, sorted, whole);
    }
}

/* A spot is a thread's place in the domain. */
typedef struct {
    Value row, column;
    Point point;
    Value inside;
} Spot;

static Spot spot_at(Emitter *e, Value row, int rows, Value column, int columns)
{
    Point point = point_in_tile(e, point_origin(e), ROLE_ROW, (Positions){row, 0, 1, rows});
    point = point_in_tile(e, point, ROLE_COLUMN, (Positions){column, 0, 1, columns});
    return (Spot){row, column, point, gen_both(e->g, point.inside[ROLE_ROW], point.inside[ROLE_COLUMN])};
}

static Place scratch_place(Emitter *e, const Sorter *s, Expr half, Value row, Value column, Value mask)
{
    Gen *g = e->g;
    Value start = gen_mul(g, row, launch_size(e, e->kernel->extents[ROLE_COLUMN]));
    start = gen_add(g, start, launch_size(e, expr_mul(e->ctx, half, s->points)));
    return (Place){
        .index = gen_opi(g, OP_MUL, gen_add(g, start, column), 2), .width = 2, .alignment = 2, .mask = mask};
}

static Value load_item(Emitter *e, const Sorter *s, Expr half, Value row, Value column, Value mask)
{
    Place place = scratch_place(e, s, half, row, column, mask);
    return memory_load(e->g, launch_scratch(e, s->scratch, s->item.element), place);
}

static void store_item(Emitter *e, const Sorter *s, Expr half, Spot spot, Value item)
{
    Place place = scratch_place(e, s, half, spot.row, spot.column, spot.inside);
    memory_store(e->g, launch_scratch(e, s->scratch, s->item.element), place, item);
}

static void store_result(Emitter *e, const Sorter *s, Spot spot, Value item)
{
    GEN_IF (e->g, spot.inside) {
        emit_define(e, &spot.point, s->sort, gen_cast(e->g, gen_element(e->g, item, 1), ELEMENT_I64));
        emit_stores(e, &spot.point, 1, STORES_BY_POINT);
    }
}

/* Stores an item of a run that is sorted and may have `run` items. */
static void store_sorted(Emitter *e, const Sorter *s, int64_t run, int half, Spot spot, Value item)
{
    Expr is_whole = expr_less_equal(e->ctx, e->kernel->extents[ROLE_COLUMN], expr_int(e->ctx, run));
    if (!expr_is(is_whole, 0))
        GEN_IF (e->g, emit_condition(e, is_whole))
            store_result(e, s, spot, item);
    if (!expr_is(is_whole, 1))
        GEN_IF (e->g, emit_condition(e, expr_not(e->ctx, is_whole)))
            store_item(e, s, expr_int(e->ctx, half), spot, item);
}

static Spot spot_in_runs(Emitter *e, const Sorter *s, int count, Value position)
{
    Gen *g = e->g;
    Value group = gpu_block(g), run = divmod(e, &group, tile_count(e->ctx, e->kernel, ROLE_COLUMN, s->run));
    Value column = divmod_by(g, &position, s->run);
    column = gen_add(g, tile_start(e, ROLE_COLUMN, run, s->run), column);
    Value row = gen_add(g, tile_start(e, ROLE_ROW, group, count / s->run), position);
    return spot_at(e, row, count / s->run, column, s->run);
}

static int most_threads(const Target *target)
{
    return target->block_threads < MOST_THREADS ? target->block_threads : MOST_THREADS;
}

static void lower_runs(const Sorter *s)
{
    Context *ctx = s->lowering->ctx;
    int count = s->run > FEWEST_ITEMS ? s->run : FEWEST_ITEMS;
    int most = most_threads(&s->lowering->target);
    Emitter *e = launch_begin(s->lowering, count / 2 < most ? count / 2 : most);
    Gen *g = e->g;
    gpu_grid_dependency_wait(e);
    Value items = gpu_shared(e, count * s->item_bytes, VECTOR_BYTES), thread = gpu_thread(g);
    Value last_key = gen_integer(g, s->item.element, s->item.element == ELEMENT_I64 ? INT64_MAX : INT32_MAX);
    GEN_FOR (g, position, thread, gen_int(g, count), gen_int(g, e->launch->threads)) {
        Spot spot = spot_in_runs(e, s, count, position);
        Value key = gen_cast(g, sort_key(e, &spot.point, s->sort), s->item.element);
        Value elements[] = {gen_select(g, spot.inside, key, last_key),
                            gen_cast(g, spot.column, s->item.element)};
        Value item = gen_join(g, elements, COUNT_OF(elements));
        gpu_shared_store(g, gen_mad(g, position, s->item_bytes, items), 0, item);
    }
    gpu_sync(e);
    sort_runs(e, s, items, count);
    GEN_FOR (g, position, thread, gen_int(g, count), gen_int(g, e->launch->threads)) {
        Spot spot = spot_in_runs(e, s, count, position);
        Value item = gpu_shared_load(g, s->item, gen_mad(g, position, s->item_bytes, items), 0);
        store_sorted(e, s, s->run, 0, spot, item);
    }
    Expr groups = tile_count(ctx, e->kernel, ROLE_ROW, count / s->run);
    launch_end(e, expr_mul(ctx, groups, tile_count(ctx, e->kernel, ROLE_COLUMN, s->run)));
}

/* Gives the thread's spot in a launch that has a thread for each point. */
static Spot own_spot(Emitter *e)
{
    Gen *g = e->g;
    gpu_grid_dependency_wait(e);
    Value row = gpu_block(g),
          tile = divmod(e, &row, tile_count(e->ctx, e->kernel, ROLE_COLUMN, MERGE_THREADS));
    Value first = tile_start(e, ROLE_COLUMN, tile, MERGE_THREADS);
    return spot_at(e, row, 1, gen_add(g, first, gpu_thread(g)), MERGE_THREADS);
}

static void end_with_all_points(Emitter *e, Expr serves)
{
    Expr tiles = tile_count(e->ctx, e->kernel, ROLE_COLUMN, MERGE_THREADS);
    launch_end(e, expr_mul(e->ctx, serves, expr_mul(e->ctx, tiles, e->kernel->extents[ROLE_ROW])));
}

/* The searches of all the other runs go in step, so that their loads are in flight together. */
static void lower_merge(const Sorter *s, int64_t run, int from, Expr serves)
{
    Emitter *e = launch_begin(s->lowering, MERGE_THREADS);
    Gen *g = e->g;
    Expr source = expr_int(e->ctx, from);
    Spot spot = own_spot(e);
    Value item = load_item(e, s, source, spot.row, spot.column, spot.inside);
    Value column = gen_cast(g, spot.column, ELEMENT_I64),
          length = launch_size(e, e->kernel->extents[ROLE_COLUMN]);
    Value zero = gen_integer(g, ELEMENT_I64, 0), own_start = gen_opi(g, OP_AND, column, -run),
          starts[MOST_MERGED_RUNS];
    Variable earlier[MOST_MERGED_RUNS], step = gen_variable(g, "step", gen_integer(g, ELEMENT_I64, run));
    for (int i = 1; i < s->merged; i++) {
        starts[i] = gen_opi(g, OP_XOR, own_start, i * run);
        earlier[i] = gen_variable(g, "earlier", zero);
    }
    GEN_WHILE (g, gen_opi(g, OP_GT, gen_get(g, step), 0)) {
        Value size = gen_get(g, step), exists[MOST_MERGED_RUNS], others[MOST_MERGED_RUNS];
        for (int i = 1; i < s->merged; i++) {
            Value tried = gen_add(g, gen_get(g, earlier[i]), size), is_in_run = gen_opi(g, OP_LE, tried, run);
            Value at = gen_opi(g, OP_SUB, gen_add(g, starts[i], tried), 1);
            exists[i] = gen_both(g, gen_both(g, is_in_run, spot.inside), gen_op(g, OP_LT, at, length));
            others[i] = load_item(e, s, source, spot.row, gen_select(g, exists[i], at, zero), NULL);
        }
        for (int i = 1; i < s->merged; i++) {
            Value known = gen_get(g, earlier[i]),
                  is_before = gen_both(g, exists[i], comes_before(g, others[i], item));
            gen_set(g, earlier[i], gen_select(g, is_before, gen_add(g, known, size), known));
        }
        gen_set(g, step, gen_opi(g, OP_USHR, size, 1));
    }
    Value rank = gen_opi(g, OP_AND, column, ~((s->merged - 1) * run));
    for (int i = 1; i < s->merged; i++)
        rank = gen_add(g, rank, gen_get(g, earlier[i]));
    GEN_IF (g, spot.inside)
        store_sorted(e, s, s->merged * run, 1 - from,
                     spot_at(e, spot.row, 1, gen_cast(g, rank, type_of(spot.column).element), 1), item);
    end_with_all_points(e, serves);
}

void gpu_sort(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Expr length = lowering->kernel->extents[ROLE_COLUMN];
    Sorter s = {
        .lowering = lowering, .sort = kernel_find(ctx, lowering->kernel, SCALAR_SORT).items[0], .run = 1};
    s.item = (VectorType){length->max > INT32_MAX / 2 ? ELEMENT_I64 : sort_key_type(s.sort), 2};
    s.item_bytes = s.item.width * element_size(s.item.element);
    int room = shared_room(&lowering->target, most_threads(&lowering->target));
    while (s.run < length->max && s.run < LONGEST_RUN && 2 * s.run * s.item_bytes <= room)
        s.run *= 2;
    s.points = expr_mul(ctx, lowering->kernel->extents[ROLE_ROW], length);
    s.merged = MERGED_RUNS;
    if (s.run > FEWEST_ITEMS && length->max <= MOST_MERGED_RUNS * FEWEST_ITEMS &&
        s.points->max < (int64_t)lowering->target.sm_count * s.run / 2) {
        s.run = FEWEST_ITEMS;
        s.merged = power_of_2_within(ceil_div(length->max, s.run), 2, MOST_MERGED_RUNS);
    }
    if (length->max > s.run)
        s.scratch = lowering_scratch(lowering, expr_scale(ctx, s.points, 2 * s.item_bytes));
    lower_runs(&s);
    int from = 0;
    for (int64_t run = s.run; run < length->max && run < INT64_MAX / s.merged; run *= s.merged, from = !from)
        lower_merge(&s, run, from, expr_less(ctx, expr_int(ctx, run), length));
}
