/* Reductions over rows: sums, norms, softmax, and GEMV. A team of threads shares each row (see sweep.h):
 *
 *     for each level of reductions, a level needing the results of those before it:
 *         each thread combines its own columns;  team_reduce gives every member the row's totals
 *     each thread stores the results of its own columns;  member 0 stores the results by row
 *
 * A resident row stays in registers, and any other is read again in each pass. There, max(x) and the sum of
 * exp(x - max(x)) share a pass, by online softmax (Milakov and Gimelshein, 2018). */
#include <math.h>

#include "backend/emit/column_partials.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/reduce/sweep.h"
#include "backend/gpu/reduce/team.h"
#include "backend/gpu/vectors.h"

/* An accumulator is the state of one reduction in one of the thread's rows. */
typedef struct Accumulator {
    Scalar reduce;
    int row;
    Variable total;
    const struct Accumulator *maximum; /* of an online sum, whose total is relative to that running maximum */
    Variable previous;                 /* the maximum that it was last scaled to */
} Accumulator;

typedef struct {
    Sweep *sweep;
    Team *team;
    Emitter *e;
    Accumulator *accumulators; /* the online sums come last */
    int count, plain_count;
} Pass;

static Value identity_of(Gen *g, Scalar reduce)
{
    return emit_number(g, reduce->dtype, number_identity(reduce->prim, reduce->dtype));
}

/* The product of two widened 16-bit floats is exact, so fusing it into the sum changes no bit. */
static bool sums_exact_products(Scalar reduce)
{
    Scalar term = reduce->operands[0];
    bool is_exact = reduce->prim == PRIM_ADD && reduce->dtype == DTYPE_F32 && term->kind == SCALAR_APPLY &&
                    term->prim == PRIM_MUL;
    for (int i = 0; i < term->count && is_exact; i++) {
        Scalar factor = term->operands[i];
        is_exact = factor->kind == SCALAR_APPLY && factor->prim == PRIM_CONVERT &&
                   dtype_bytes(factor->operands[0]->dtype) <= 2;
    }
    return is_exact;
}

static Value add_point(Pass *pass, Scalar reduce, const Point *point, Value total)
{
    Emitter *e = pass->e;
    Gen *g = e->g;
    Scalar term = reduce->operands[0];
    bool folds = !pass->sweep->shape.along_rows;
    if (folds && sums_exact_products(reduce)) {
        Value a = emit_scalar(e, point, term->operands[0]), b = emit_scalar(e, point, term->operands[1]);
        for (int i = 0; i < point->width; i++) {
            Value factor = gen_element(g, a, i);
            total = gen_fma(g, factor, gen_element(g, b, i), total);
        }
        return total;
    }
    Value terms = gen_splat(g, emit_scalar(e, point, term), point->width);
    return emit_combine(g, reduce->prim, reduce->dtype, total,
                        folds ? emit_fold_vector(g, reduce->prim, reduce->dtype, terms) : terms);
}

static Value finite_shift(Gen *g, Value maximum)
{
    ElementType element = type_of(maximum).element;
    return gen_select(g, gen_op(g, OP_EQ, maximum, gen_float(g, element, -INFINITY)),
                      gen_float(g, element, 0), maximum);
}

static void rescale(Gen *g, const Accumulator *sum, Value maximum)
{
    Value previous = gen_get(g, sum->previous);
    Value gap = gen_sub(g, previous, finite_shift(g, maximum));
    Value scale = emit_function(g, sum->reduce->operands[0]->prim, VALUES(gap));
    gen_set(g, sum->total, gen_mul(g, gen_get(g, sum->total), scale));
    gen_set(g, sum->previous, maximum);
}

/* Follows a chain of lookups one link at a time for all the points, whose loads are then in flight together.
 */
static void look_up(Emitter *e, const Point *points, int count, Scalar s)
{
    ScalarList parts = scalar_parts(e->ctx, s, true);
    VEC_EACH (part, parts) {
        bool is_link = (*part)->kind == SCALAR_CHECK_INDEX ||
                       ((*part)->kind == SCALAR_LOAD && (*part)->index->has_value);
        for (int i = 0; i < count && is_link && !scalar_uses_root(e->ctx, *part); i++)
            emit_scalar(e, &points[i], *part);
    }
}

static void accumulate(void *data, const Point *points, int count)
{
    Pass *pass = data;
    Gen *g = pass->e->g;
    for (const Accumulator *a = pass->accumulators; a < pass->accumulators + pass->count; a++)
        emit_loads(pass->e, points + a->row * count, count, a->reduce->operands[0], false);
    for (const Accumulator *a = pass->accumulators; a < pass->accumulators + pass->count; a++)
        look_up(pass->e, points + a->row * count, count, a->reduce->operands[0]);
    for (const Accumulator *a = pass->accumulators; a < pass->accumulators + pass->count; a++) {
        if (a->maximum) {
            Value maximum = gen_get(g, a->maximum->total);
            rescale(g, a, maximum);
            emit_define(pass->e, &pass->sweep->rows[a->row], a->maximum->reduce, finite_shift(g, maximum));
        }
        Value total = gen_get(g, a->total);
        for (const Point *point = points + a->row * count; point < points + (a->row + 1) * count; point++)
            total =
                gen_select(g, point->inside[ROLE_COLUMN], add_point(pass, a->reduce, point, total), total);
        gen_set(g, a->total, total);
    }
}

static void add_accumulators(Pass *pass, Scalar reduce, Scalar maximum)
{
    Gen *g = pass->e->g;
    ReduceShape shape = pass->sweep->shape;
    int width = shape.along_rows ? shape.width : 1;
    for (int row = 0; row < (reduce->roles ? shape.repeats : 1); row++) {
        Accumulator *made = &pass->accumulators[pass->count++];
        *made = (Accumulator){reduce, row,
                              .total = gen_variable(g, "total", gen_splat(g, identity_of(g, reduce), width))};
        for (const Accumulator *other = pass->accumulators; other < made; other++)
            if (other->reduce == maximum && other->row == row)
                made->maximum = other;
        if (maximum)
            made->previous = gen_variable(g, "previous", gen_get(g, made->maximum->total));
    }
}

static void finish(Pass *pass, const Accumulator *accumulators, int count)
{
    Emitter *e = pass->e;
    Gen *g = e->g;
    TeamValue *values = NEW_ARRAY(&e->ctx->arena, TeamValue, count);
    for (int i = 0; i < count; i++) {
        const Accumulator *a = &accumulators[i];
        if (a->maximum)
            rescale(g, a, gen_get(g, a->maximum->total));
        values[i] = (TeamValue){a->reduce->prim, a->reduce->dtype, gen_get(g, a->total)};
    }
    team_reduce(e, pass->team, values, count);
    for (int i = 0; i < count; i++) {
        const Accumulator *a = &accumulators[i];
        Value total = values[i].value;
        if (a->maximum) { /* An infinite maximum must make the sum NaN, as x - max(x) would. */
            Value maximum = gen_get(g, a->maximum->total);
            total = gen_add(g, total, gen_sub(g, maximum, maximum));
        }
        gen_set(g, a->total, total);
        emit_define(e, &pass->sweep->rows[a->row], a->reduce,
                    a->reduce->roles ? total : gen_element(g, total, 0));
    }
}

static Scalar online_maximum(const Sweep *sweep, Scalar reduce)
{
    return sweep->shape.is_resident ? NULL : reduce_online_maximum(sweep->e->kernel, reduce);
}

static void run_level(Sweep *sweep, Team *team, ScalarList reduces, int level)
{
    Emitter *e = sweep->e;
    Pass pass = {sweep, team, e,
                 .accumulators =
                     NEW_ARRAY(&e->ctx->arena, Accumulator, reduces.count * sweep->shape.repeats)};
    VEC_EACH (reduce, reduces)
        if (!online_maximum(sweep, *reduce) && reduce_level(e->ctx, *reduce) == level)
            add_accumulators(&pass, *reduce, NULL);
    pass.plain_count = pass.count;
    VEC_EACH (reduce, reduces)
        if (online_maximum(sweep, *reduce) && reduce_level(e->ctx, *reduce) == level + 1)
            add_accumulators(&pass, *reduce, online_maximum(sweep, *reduce));
    if (!pass.count)
        return;
    sweep_run(sweep, accumulate, &pass);
    finish(&pass, pass.accumulators, pass.plain_count);
    finish(&pass, pass.accumulators + pass.plain_count, pass.count - pass.plain_count);
}

static void store_points(void *data, const Point *points, int count)
{
    const Sweep *sweep = data;
    emit_stores(sweep->e, points, count * sweep->shape.repeats, STORES_BY_POINT);
}

/* Starts the loads before any is needed, and those of weights while the kernel before this one still runs. */
static void start_early(Sweep *sweep, ScalarList reduces)
{
    Emitter *e = sweep->e;
    ReduceShape shape = sweep->shape;
    for (int only_constants = 1; only_constants >= 0; only_constants--) {
        VEC_EACH (reduce, reduces)
            if (shape.is_resident)
                emit_loads(e, sweep->held, shape.repeats * shape.steps, (*reduce)->operands[0],
                           only_constants);
        if (only_constants)
            gpu_grid_dependency_wait(e);
    }
    VEC_EACH (store, e->kernel->stores) {
        if (store->is_by_row)
            emit_loads(e, sweep->rows, shape.repeats, store->value, false);
        else if (shape.is_resident && shape.steps == 1)
            emit_loads(e, sweep->held, shape.repeats, store->value, false);
    }
}

/* Defines every reduction in the thread's rows. All threads of the block call it. */
static void reduce_rows(Sweep *sweep)
{
    Emitter *e = sweep->e;
    ReduceShape shape = sweep->shape;
    ScalarList reduces = kernel_find(e->ctx, e->kernel, SCALAR_REDUCE);
    Team team = team_begin(e, shape.team, shape.along_rows ? shape.teams : 1, reduces.count * shape.repeats);
    for (int level = 1; level <= reduces.count; level++)
        run_level(sweep, &team, reduces, level);
}

static void reduce_store_rows(Sweep *sweep)
{
    Emitter *e = sweep->e;
    bool stores_points = false;
    VEC_EACH (store, e->kernel->stores)
        stores_points |= !store->is_by_row;
    if (stores_points)
        sweep_run(sweep, store_points, sweep);
    GEN_IF (e->g, gen_is_zero(e->g, emit_index(e, sweep->member)))
        emit_stores(e, sweep->rows, sweep->shape.repeats, STORES_BY_ROW);
}

static void lower_shape(Lowering *lowering, ReduceShape shape, Expr applies)
{
    Context *ctx = lowering->ctx;
    Sweep sweep = sweep_begin(lowering, shape);
    launch_describe(sweep.e, "reduction, %d threads a row", shape.team);
    start_early(&sweep, kernel_find(ctx, lowering->kernel, SCALAR_REDUCE));
    reduce_rows(&sweep);
    reduce_store_rows(&sweep);
    launch_end(sweep.e, expr_mul(ctx, applies, sweep.blocks));
}

void gpu_reduce(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Expr columns = lowering->kernel->extents[ROLE_COLUMN], served = expr_int(ctx, 0);
    for (int64_t end = columns->min - 1; end < columns->max;) {
        end = reduce_range_end(ctx, &lowering->target, lowering->kernel, end + 1);
        Expr fits = expr_less_equal(ctx, columns, expr_int(ctx, end));
        lower_shape(lowering, reduce_shape(ctx, &lowering->target, lowering->kernel, end),
                    expr_sub(ctx, fits, served));
        served = fits;
    }
}

/* A kernel may also store column partials, as a norm's gradient does. A block then owns the rows of one
 * partial, and each thread keeps the totals of the columns that it holds:
 *
 *     for each round:  each team reduces and stores one row, as above;  totals += the row's terms
 *     combine the totals over the block's teams;  team 0 stores them */

enum { HELD_VALUES = 80 }; /* loaded elements and totals, by a thread */

typedef struct {
    Sweep sweep;
    ColumnPartials stores;
    Variable *totals; /* by store, then by step */
} Partials;

static ReduceShape partials_shape(Context *ctx, const Target *target, const Kernel *kernel,
                                  ColumnPartials stores)
{
    TrafficList accesses = main_traffic(ctx, kernel);
    int64_t columns = kernel->extents[ROLE_COLUMN]->constant;
    ReduceShape shape = {.width = aligned_width(ctx, kernel, accesses, ROLE_COLUMN),
                         .teams = 1,
                         .cluster = 1,
                         .repeats = 1,
                         .is_resident = true};
    while (columns % shape.width)
        shape.width /= 2;
    int held = stores.count;
    VEC_EACH (access, accesses)
        held += access->load != NULL;
    int64_t vectors = columns / shape.width;
    shape.team = power_of_2_within(ceil_div(columns * held, HELD_VALUES),
                                   power_of_2_within(vectors, 1, target->warp_size), largest_team(target));
    shape.steps = (int)ceil_div(vectors, shape.team);
    while (shape.teams * shape.team < SMALL_BLOCK && shape.teams < stores.items[0]->partial_rows)
        shape.teams *= 2;
    while (shape.teams * shape.team < target->warp_size)
        shape.teams *= 2;
    return shape;
}

/* Puts each team on the row that it takes in that round. */
static void move_to_round(Partials *partials, Expr round)
{
    Sweep *sweep = &partials->sweep;
    Emitter *e = sweep->e;
    Context *ctx = e->ctx;
    int rows = partials->stores.items[0]->partial_rows;
    Expr within = expr_add(ctx, expr_scale(ctx, round, sweep->shape.teams), sweep->team);
    Expr row = expr_add(ctx, expr_scale(ctx, sweep->block, rows), within);
    Expr is_in_block = expr_less(ctx, within, expr_int(ctx, rows));
    sweep_move(sweep, row, expr_mul(ctx, is_in_block, expr_less(ctx, row, e->kernel->extents[ROLE_ROW])));
}

static void start_loads(const Sweep *sweep)
{
    Emitter *e = sweep->e;
    VEC_EACH (s, e->kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD && (*s)->roles & ROLE_BIT(ROLE_ROW) && !scalar_uses_root(e->ctx, *s))
            for (int step = 0; step < sweep->shape.steps; step++)
                emit_scalar(e, &sweep->held[step], *s);
}

/* Prefetches a later round's rows. `partials` is a copy, so the caller's sweep stays where it is. */
static void prefetch_round(Partials partials, Expr round)
{
    move_to_round(&partials, round);
    const Sweep *sweep = &partials.sweep;
    VEC_EACH (s, sweep->e->kernel->scalars)
        for (int step = 0; step < sweep->shape.steps && (*s)->kind == SCALAR_LOAD; step++)
            emit_prefetch(sweep->e, &sweep->held[step], *s, ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN));
}

static void add_rows(const Partials *partials)
{
    const Sweep *sweep = &partials->sweep;
    Gen *g = sweep->e->g;
    const Variable *total = partials->totals;
    VEC_EACH (item, partials->stores) {
        const Store *store = *item;
        for (const Point *point = sweep->held; point < sweep->held + sweep->shape.steps; point++, total++) {
            Value term = gen_splat(g, emit_scalar(sweep->e, point, store->value), point->width);
            Value before = gen_get(g, *total);
            Value after = emit_combine(g, store->combiner, store->value->dtype, before, term);
            gen_set(g, *total, gen_select(g, point->inside[ROLE_ROW], after, before));
        }
    }
}

static void store_totals(Partials *partials)
{
    Sweep *sweep = &partials->sweep;
    Emitter *e = sweep->e;
    int steps = sweep->shape.steps, count = partials->stores.count * steps;
    TeamValue *values = NEW_ARRAY(&e->ctx->arena, TeamValue, count);
    for (int i = 0; i < count; i++) {
        const Store *store = partials->stores.items[i / steps];
        values[i] = (TeamValue){store->combiner, store->value->dtype, gen_get(e->g, partials->totals[i])};
    }
    Team column = team_begin(e, sweep->shape.teams, sweep->shape.team, count);
    team_reduce(e, &column, values, count);
    sweep_move(sweep, expr_scale(e->ctx, sweep->block, partials->stores.items[0]->partial_rows),
               expr_int(e->ctx, 1));
    GEN_IF (e->g, gen_is_zero(e->g, emit_index(e, sweep->team)))
        for (int i = 0; i < count; i++)
            emit_column_partial(e, &sweep->held[i % steps], partials->stores.items[i / steps],
                                values[i].value);
}

static void start_totals(Partials *partials)
{
    Emitter *e = partials->sweep.e;
    ReduceShape shape = partials->sweep.shape;
    partials->totals = NEW_ARRAY(&e->ctx->arena, Variable, partials->stores.count * shape.steps);
    for (int i = 0; i < partials->stores.count * shape.steps; i++) {
        const Store *store = partials->stores.items[i / shape.steps];
        DType dtype = store->value->dtype;
        Value identity = emit_number(e->g, dtype, number_identity(store->combiner, dtype));
        partials->totals[i] = gen_variable(e->g, "column_total", gen_splat(e->g, identity, shape.width));
    }
}

void gpu_column_partials(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Partials partials = {.stores = lowering_take_column_partials(lowering)};
    ReduceShape shape = partials_shape(ctx, &lowering->target, lowering->kernel, partials.stores);
    int rows = partials.stores.items[0]->partial_rows;
    Sweep *sweep = &partials.sweep;
    *sweep = sweep_begin_unplaced(
        lowering, shape, expr_ceil_div(ctx, lowering->kernel->extents[ROLE_ROW], expr_int(ctx, rows)));
    Emitter *e = sweep->e;
    Gen *g = e->g;
    start_totals(&partials);
    gpu_grid_dependency_wait(e);
    Expr rounds = expr_int(ctx, ceil_div(rows, shape.teams));
    GEN_FOR (g, counter, gen_int(g, 0), emit_index(e, rounds), gen_int(g, 1)) {
        Expr round = emit_leaf(e, counter, rounds);
        move_to_round(&partials, round);
        start_loads(sweep);
        prefetch_round(partials, expr_offset(ctx, round, 1));
        reduce_rows(sweep);
        add_rows(&partials);
        reduce_store_rows(sweep);
        /* The next round writes over what the warps of a team have told each other. */
        if (shape.team > warp_size(g))
            gpu_sync(e);
    }
    store_totals(&partials);
    launch_end(e, sweep->blocks);
}
