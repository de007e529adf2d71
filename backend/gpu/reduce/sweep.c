#include "backend/gpu/reduce/sweep.h"

#include "backend/gpu/intrinsics.h"
#include "backend/gpu/vectors.h"

enum {
    LARGE_BLOCK = 256,

    HELD_ELEMENTS = 32, /* of a row, by a thread */
    HELD_VECTORS = 8,
    LOOP_STEPS = 4,
    MANY_SHARED_LOADS = 4,
    BUSY_THREADS = 512,         /* for each SM */
    BUSY_SHARING_THREADS = 256, /* for each SM, where a thread takes several rows that share loads */
    LEAST_RAGGED_COLUMNS = 256, /* shorter ragged rows are read by the element */
    FIRST_RANGE = 256,
    LAST_RANGE = 16384, /* of dynamic lengths; a resident row costs what its range's end costs */
    MAX_LOOKUPS = 16,   /* of several kinds that a thread has under way, each with a position of its own */
    MAX_UNROLLED_WORK = 8192, /* scalars times elements */
    LEAST_SECTOR_TEAMS = 8    /* side by side along the rows, so that their loads fill sectors */
};

int reduce_level(Context *ctx, Scalar s)
{
    bool is_reduce = s->kind == SCALAR_REDUCE;
    ScalarList parts = scalar_parts(ctx, is_reduce ? s->operands[0] : s, true);
    int deepest = 0;
    VEC_EACH (part, parts) {
        int level = (*part)->kind == SCALAR_REDUCE ? reduce_level(ctx, *part) : 0;
        deepest = level > deepest ? level : deepest;
    }
    return deepest + is_reduce;
}

Scalar reduce_online_maximum(const Kernel *kernel, Scalar sum)
{
    Scalar power = sum->operands[0];
    if (sum->prim != PRIM_ADD || power->kind != SCALAR_APPLY || kernel->extents[ROLE_COLUMN]->min < 1 ||
        (power->prim != PRIM_EXP && power->prim != PRIM_FAST_EXP))
        return NULL;
    Scalar difference = power->operands[0];
    if (difference->kind != SCALAR_APPLY || difference->prim != PRIM_SUB)
        return NULL;
    Scalar maximum = difference->operands[1];
    bool matches = maximum->kind == SCALAR_REDUCE && maximum->prim == PRIM_MAXIMUM &&
                   maximum->operands[0] == difference->operands[0];
    return matches ? maximum : NULL;
}

/* Tells whether a row that is not resident would be read more than once. */
static bool rereads(Context *ctx, const Kernel *kernel)
{
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row)
            return true;
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_REDUCE &&
            reduce_level(ctx, *s) > 1 + (reduce_online_maximum(kernel, *s) != NULL))
            return true;
    return false;
}

static bool prefers_rows(Context *ctx, const Target *target, const Kernel *kernel, TrafficList accesses)
{
    int balance = 0;
    VEC_EACH (access, accesses)
        if (expr_uses(access->index, ROLE_COLUMN))
            balance += index_runs_along(ctx, kernel, access->index, ROLE_COLUMN)
                           ? -1
                           : index_runs_along(ctx, kernel, access->index, ROLE_ROW);
    return balance ? balance > 0 : kernel->extents[ROLE_COLUMN]->max < target->warp_size;
}

static void hold_or_loop(const Kernel *kernel, ReduceShape *shape, int64_t vectors, int most_steps)
{
    int64_t steps = ceil_div(vectors, (int64_t)shape->team * shape->cluster);
    int lookups = 0;
    VEC_EACH (s, kernel->scalars)
        lookups += (*s)->kind == SCALAR_LOAD && (*s)->index->has_value && (*s)->roles & ROLE_BIT(ROLE_COLUMN);
    while (most_steps > 1 && (most_steps * shape->width * kernel->scalars.count > MAX_UNROLLED_WORK ||
                              (lookups > 2 && most_steps * lookups > MAX_LOOKUPS)))
        most_steps /= 2;
    shape->is_resident = steps <= most_steps;
    shape->steps = shape->is_resident        ? (int)(steps ? steps : 1)
                   : most_steps < LOOP_STEPS ? most_steps
                                             : LOOP_STEPS;
}

static ReduceShape shape_along_rows(Context *ctx, const Target *target, const Kernel *kernel,
                                    TrafficList accesses, int64_t columns)
{
    Expr rows = kernel->extents[ROLE_ROW];
    ReduceShape shape = {.along_rows = true,
                         .width = aligned_width(ctx, kernel, accesses, ROLE_ROW),
                         .cluster = 1,
                         .repeats = 1};
    while (!expr_is_multiple(rows, shape.width))
        shape.width /= 2;
    int64_t vectors = ceil_div(rows->max, shape.width);
    int least_teams = power_of_2_within(vectors, 1, LEAST_SECTOR_TEAMS);
    int most = power_of_2_within(columns / (2 * LOOP_STEPS), 1, LARGE_BLOCK / least_teams);
    shape.team = power_of_2_within(
        ceil_div((int64_t)4 * BUSY_THREADS * target->sm_count, vectors ? vectors : 1), 1, most);
    shape.teams = (shape.team == 1 ? SMALL_BLOCK : LARGE_BLOCK) / shape.team;
    hold_or_loop(kernel, &shape, columns, HELD_VECTORS + 1);
    return shape;
}

static void choose_width(Context *ctx, const Target *target, const Kernel *kernel, TrafficList accesses,
                         int64_t most, ReduceShape *shape)
{
    Expr columns = kernel->extents[ROLE_COLUMN], var = kernel_var(ctx, kernel, ROLE_COLUMN);
    shape->width = aligned_width(ctx, kernel, accesses, ROLE_COLUMN);
    while (!expr_is_multiple(columns, shape->width))
        shape->width /= 2;
    VEC_EACH (access, accesses) {
        Expr stride = access->load && !access->index->has_value && expr_is(access->mask, 1)
                          ? expr_stride(ctx, access->index, var)
                          : NULL;
        if (!stride || !expr_is(stride, 1))
            continue;
        if (most > LEAST_RAGGED_COLUMNS && 2 * shape->width * access->bytes < target->vector_bytes) {
            shape->width = target->vector_bytes / access->bytes;
            shape->ragged = access->load;
        }
        return;
    }
}

/* Counts the loads that all rows have in common, like the vector of a GEMV. Quantized weights make many. */
static int shared_loads(const Kernel *kernel)
{
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row)
            return 0;
    int count = 0;
    VEC_EACH (s, kernel->scalars)
        count += (*s)->roles == ROLE_BIT(ROLE_COLUMN) && (*s)->kind == SCALAR_LOAD;
    return count;
}

/* Gives a team more rows, for as long as each SM keeps `busy` threads. */
static void repeat_rows(const Target *target, const Kernel *kernel, int accesses, int busy,
                        ReduceShape *shape)
{
    int64_t rows = kernel->extents[ROLE_ROW]->max;
    int64_t threads = (rows < INT32_MAX ? rows : INT32_MAX) * shape->team;
    while (shape->repeats < MAX_REPEATS && 2 * shape->repeats * shape->steps * accesses <= HELD_VECTORS &&
           threads / (2 * shape->repeats) >= (int64_t)busy * target->sm_count)
        shape->repeats *= 2;
}

/* Many long rows of one 16-bit input go faster in small blocks whose threads hold more: more of the blocks
 * are in different passes at a time, and a length that is no power of 2 leaves fewer lanes idle. */
static bool suits_small_blocks(const Target *target, const Kernel *kernel, TrafficList accesses, int width)
{
    int loads = 0;
    VEC_EACH (access, accesses)
        loads += access->load != NULL;
    return loads == 1 && width * HELD_VECTORS == 2 * HELD_ELEMENTS &&
           kernel->extents[ROLE_ROW]->max >= target->sm_count &&
           width * HELD_VECTORS * kernel->scalars.count <= MAX_UNROLLED_WORK / 2;
}

static ReduceShape shape_along_columns(Context *ctx, const Target *target, const Kernel *kernel,
                                       TrafficList accesses, int64_t columns)
{
    int64_t rows = kernel->extents[ROLE_ROW]->max;
    ReduceShape shape = {.cluster = 1, .repeats = 1};
    choose_width(ctx, target, kernel, accesses, columns, &shape);
    int64_t vectors = columns / shape.width;
    int held = HELD_ELEMENTS / shape.width < HELD_VECTORS ? HELD_ELEMENTS / shape.width : HELD_VECTORS;
    int shares = shape.ragged ? 0 : shared_loads(kernel);
    bool is_bounded = expr_is_constant(kernel->extents[ROLE_COLUMN]) || columns <= LAST_RANGE;
    bool must_hold = is_bounded && !shares && rereads(ctx, kernel);

    int least = shape.ragged ? target->warp_size : power_of_2_within(vectors / 2, 1, target->warp_size);
    int most = must_hold ? largest_team(target) : LARGE_BLOCK;
    shape.team = power_of_2_within(ceil_div(vectors, shares >= MANY_SHARED_LOADS ? 1
                                                     : shares                    ? 2
                                                                                 : held),
                                   least, most);
    while (shape.team < most && shape.team < vectors &&
           (double)rows * shape.team < (double)BUSY_THREADS * target->sm_count)
        shape.team *= 2;
    int max_cluster = target->max_cluster;
    if (must_hold && max_cluster > 1 && vectors <= (int64_t)max_cluster * most * held)
        shape.cluster = power_of_2_within(ceil_div(vectors, (int64_t)most * held), 1, max_cluster);
    if (shape.cluster > 1 && suits_small_blocks(target, kernel, accesses, shape.width)) {
        held = HELD_VECTORS;
        shape.team = power_of_2_within(ceil_div(vectors, max_cluster * held), SMALL_BLOCK, most);
        shape.cluster = power_of_2_within(ceil_div(vectors, shape.team * held), 1, max_cluster);
    }
    shape.teams = shape.team < SMALL_BLOCK ? SMALL_BLOCK / shape.team : 1;
    hold_or_loop(kernel, &shape, vectors, is_bounded ? held : LOOP_STEPS);
    /* Short rows in narrow vectors would leave a block too little to pay for its start. */
    bool is_narrow =
        shape.width <= 2 || (accesses.count && shape.width * accesses.items[0].bytes < target->vector_bytes);
    bool is_sparse = is_narrow && !shape.ragged && shape.is_resident && shape.team <= target->warp_size;
    if (shares || is_sparse)
        repeat_rows(target, kernel, shares ? accesses.count : 1,
                    shares ? BUSY_SHARING_THREADS : 4 * BUSY_THREADS, &shape);
    return shape;
}

ReduceShape reduce_shape(Context *ctx, const Target *target, const Kernel *kernel, int64_t columns)
{
    TrafficList accesses = main_traffic(ctx, kernel);
    bool along_rows = prefers_rows(ctx, target, kernel, accesses);
    return (along_rows ? shape_along_rows : shape_along_columns)(ctx, target, kernel, accesses, columns);
}

int64_t reduce_range_end(Context *ctx, const Target *target, const Kernel *kernel, int64_t least)
{
    int64_t most = kernel->extents[ROLE_COLUMN]->max, end = FIRST_RANGE;
    int growth = rereads(ctx, kernel) ? 2 : 8;
    while (end < least && end <= LAST_RANGE)
        end *= growth;
    bool along_rows = prefers_rows(ctx, target, kernel, main_traffic(ctx, kernel));
    return end > LAST_RANGE || end > most || along_rows ? most : end;
}

static Value is_below(Emitter *e, Expr position, Expr limit)
{
    return emit_condition(e, expr_less(e->ctx, position, limit));
}

static void place_rows(Sweep *sweep, Expr vectors, int width)
{
    Emitter *e = sweep->e;
    Context *ctx = e->ctx;
    ReduceShape shape = sweep->shape;
    Expr group = expr_div(ctx, sweep->block, expr_int(ctx, shape.cluster));
    Expr team = expr_add(ctx, expr_scale(ctx, group, shape.teams), sweep->team);
    for (int i = 0; i < shape.repeats; i++) {
        Expr vector = expr_offset(ctx, expr_scale(ctx, team, shape.repeats), i);
        sweep->rows[i] = point_along(e, point_origin(e), ROLE_ROW, expr_scale(ctx, vector, width), width,
                                     is_below(e, vector, vectors));
    }
}

/* Vectors are counted from the start of the buffer, so that the row's own start drops out of the index. */
static void place_ragged_row(Sweep *sweep)
{
    Emitter *e = sweep->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int width = sweep->shape.width;
    Expr columns = e->kernel->extents[ROLE_COLUMN];
    ASSERT(sweep->shape.repeats == 1 && sweep->shape.team >= 2 * (width - 1));
    sweep->start = emit_substitute(e, &sweep->rows[0], sweep->shape.ragged->index);
    Expr first = expr_ceil_div(ctx, sweep->start, expr_int(ctx, width));
    Value length = emit_index(e, columns);
    Value head =
        gen_op(g, OP_MIN, emit_index(e, expr_sub(ctx, expr_scale(ctx, first, width), sweep->start)), length);
    int64_t last = first->max > 0 ? first->max : 0;
    sweep->first_vector = emit_leaf(e, emit_index(e, first), expr_int(ctx, last + (last < INT64_MAX)));
    sweep->vectors = gen_opi(g, OP_UDIV, gen_sub(g, length, head), width);

    Value member = emit_index(e, sweep->member), past_vectors = gen_mad(g, sweep->vectors, width, member);
    Value column = gen_select(g, gen_op(g, OP_LT, member, head), member, past_vectors);
    sweep->edge = point_at(sweep->rows[0], ROLE_COLUMN, emit_leaf(e, column, columns),
                           gen_op(g, OP_LT, column, length));
}

static Expr column_vectors(const Sweep *sweep)
{
    Context *ctx = sweep->e->ctx;
    return expr_div(ctx, sweep->e->kernel->extents[ROLE_COLUMN],
                    expr_int(ctx, sweep->shape.along_rows ? 1 : sweep->shape.width));
}

static Point *place_columns(Sweep *sweep, Expr round)
{
    Emitter *e = sweep->e;
    Context *ctx = e->ctx;
    ReduceShape shape = sweep->shape;
    int stride = shape.team * shape.cluster;
    Expr first = expr_add(ctx, expr_scale(ctx, round, shape.steps * stride), sweep->member),
         columns = e->kernel->extents[ROLE_COLUMN];
    Point *points = NEW_ARRAY(&ctx->arena, Point, shape.repeats * shape.steps);
    for (int step = 0; step < shape.steps; step++) {
        Expr vector = expr_offset(ctx, first, step * stride);
        Value inside = shape.ragged ? gen_op(e->g, OP_LT, emit_index(e, vector), sweep->vectors)
                                    : is_below(e, vector, column_vectors(sweep));
        Expr column = expr_scale(ctx, vector, shape.width);
        if (shape.ragged)
            column = expr_add(ctx, column,
                              expr_sub(ctx, expr_scale(ctx, sweep->first_vector, shape.width), sweep->start));
        for (int row = 0; row < shape.repeats; row++) {
            Point *point = &points[row * shape.steps + step];
            *point = shape.along_rows
                         ? point_at(sweep->rows[row], ROLE_COLUMN, vector, inside)
                         : point_along(e, sweep->rows[row], ROLE_COLUMN, column, shape.width, inside);
            point->guard = columns->min < 1 && columns->max < 2 ? inside : NULL;
        }
    }
    return points;
}

Sweep sweep_begin_unplaced(Lowering *lowering, ReduceShape shape, Expr blocks)
{
    Context *ctx = lowering->ctx;
    Emitter *e = launch_begin(lowering, shape.team * shape.teams);
    ASSERT(e->launch->threads % warp_size(e->g) == 0 && shape.repeats <= MAX_REPEATS);
    e->launch->cluster = shape.cluster;
    Expr thread = emit_leaf(e, gpu_thread(e->g), expr_int(ctx, e->launch->threads));
    Expr block = emit_leaf(e, gpu_block(e->g), blocks);
    Expr inner = expr_int(ctx, shape.along_rows ? shape.teams : shape.team);
    Expr low = expr_mod(ctx, thread, inner), high = expr_div(ctx, thread, inner);
    Expr first = expr_scale(ctx, expr_mod(ctx, block, expr_int(ctx, shape.cluster)), shape.team);
    return (Sweep){e,
                   shape,
                   blocks,
                   block,
                   .team = shape.along_rows ? low : high,
                   .member = expr_add(ctx, first, shape.along_rows ? high : low)};
}

void sweep_move(Sweep *sweep, Expr row, Expr inside)
{
    Emitter *e = sweep->e;
    ASSERT(sweep->shape.is_resident && sweep->shape.repeats == 1 && !sweep->shape.ragged);
    sweep->rows[0] = point_at(point_origin(e), ROLE_ROW, row, emit_condition(e, inside));
    sweep->held = place_columns(sweep, expr_int(e->ctx, 0));
}

Sweep sweep_begin(Lowering *lowering, ReduceShape shape)
{
    Context *ctx = lowering->ctx;
    int width = shape.along_rows ? shape.width : 1;
    Expr vectors = expr_div(ctx, lowering->kernel->extents[ROLE_ROW], expr_int(ctx, width));
    Expr groups = expr_ceil_div(ctx, vectors, expr_int(ctx, shape.teams * shape.repeats));
    Sweep sweep = sweep_begin_unplaced(lowering, shape, expr_scale(ctx, groups, shape.cluster));
    place_rows(&sweep, vectors, width);
    if (shape.ragged)
        place_ragged_row(&sweep);
    if (shape.is_resident)
        sweep.held = place_columns(&sweep, expr_int(lowering->ctx, 0));
    return sweep;
}

void sweep_run(Sweep *sweep, SweepFn visit, void *data)
{
    Emitter *e = sweep->e;
    Gen *g = e->g;
    ReduceShape shape = sweep->shape;
    if (shape.is_resident) {
        visit(data, sweep->held, shape.steps);
    } else {
        Expr rounds = expr_ceil_div(e->ctx, column_vectors(sweep),
                                    expr_int(e->ctx, shape.steps * shape.team * shape.cluster));
        GEN_FOR (g, round, gen_int(g, 0), emit_index(e, rounds), gen_int(g, 1))
            visit(data, place_columns(sweep, emit_leaf(e, round, rounds)), shape.steps);
    }
    if (shape.ragged && shape.is_resident)
        visit(data, &sweep->edge, 1);
    else if (shape.ragged)
        GEN_IF (g, sweep->edge.inside[ROLE_COLUMN])
            visit(data, &sweep->edge, 1);
}
