/* The last step of a warp's epilogue, for one chunk. A row partial reduces some of the chunk's columns of a
 * row, and a column partial its rows of a column. A later kernel finishes both. */
#include "backend/gpu/tile/warp_epilogue.h"
#include "ir/plan/matmul_limits.h"

typedef struct {
    Emitter *e;
    ThreadPoints own;
    Expr lane;
    int partial_columns, joined_lanes; /* of a row partial */
} Reducer;

/* Gives the reduction's identity where the point is outside along `role`. */
static Value term_of(Emitter *e, const Point *point, Scalar s, Prim combiner, Role role, int length)
{
    Value value = gen_splat(e->g, emit_scalar(e, point, s), point->width);
    if (expr_is_multiple(e->kernel->extents[role], length))
        return value;
    return gen_select(e->g, point->inside[role], value,
                      emit_number(e->g, s->dtype, number_identity(combiner, s->dtype)));
}

static bool is_first_with(const Reducer *r, const Point *point, Role role)
{
    for (const Point *earlier = r->own.points; earlier < point; earlier++)
        if (earlier->at[role] == point->at[role])
            return false;
    return true;
}

/* Joins this thread's terms that have the row, or the columns, of its point `first`. */
static Value join_own(const Reducer *r, const Point *first, Scalar s, Prim combiner, Role kept)
{
    Value total = NULL;
    for (const Point *point = first; point < r->own.points + r->own.count; point++) {
        if (point->at[kept] != first->at[kept])
            continue;
        Value term = kept == ROLE_ROW ? term_of(r->e, point, s, combiner, ROLE_COLUMN, r->partial_columns)
                                      : term_of(r->e, point, s, combiner, ROLE_ROW, COLUMN_PARTIAL_ROWS);
        total = total ? emit_combine(r->e->g, combiner, s->dtype, total, term) : term;
    }
    return total;
}

static Value lane_bits(const Reducer *r, int mask)
{
    return gen_opi(r->e->g, OP_AND, emit_index(r->e, r->lane), mask);
}

/* Moves a point to the chunk's first column, or to its first row. Where the chunk has several row partials,
 * it keeps its own first column, which is that of the partial in the lane that stores it. */
static Point at_start(const Reducer *r, Point point, Role role)
{
    if (role == ROLE_COLUMN && r->own.partial_lanes)
        expr_split(r->e->ctx, point.at[role], ROLE_BIT(SLOT_ELEMENT), &point.at[role]);
    else
        point.at[role] = r->own.origin.at[role];
    point.width = role == ROLE_COLUMN ? 1 : point.width;
    return tile_point(r->e, point, role, expr_int(r->e->ctx, 0), 1);
}

static void reduce_row(const Reducer *r, const Point *first, Scalar partial)
{
    Gen *g = r->e->g;
    Value total = emit_fold_vector(g, partial->prim, partial->dtype,
                                   join_own(r, first, partial->operands[0], partial->prim, ROLE_ROW));
    for (int bit = 1; bit < warp_size(g); bit *= 2)
        if (r->joined_lanes & bit)
            total = emit_combine(g, partial->prim, partial->dtype, total, gpu_shuffle_xor(g, total, bit));
    Point start = at_start(r, *first, ROLE_COLUMN);
    emit_define(r->e, &start, partial, total);
    for (const Point *point = first; point < r->own.points + r->own.count; point++)
        if (point->at[ROLE_ROW] == first->at[ROLE_ROW])
            emit_define(r->e, point, partial, total);
}

/* In each shuffle a lane gives half of its columns away and finishes the others, while it has several. */
static void store_column_partial(const Reducer *r, const Point *first, const Store *store)
{
    Context *ctx = r->e->ctx;
    Gen *g = r->e->g;
    Value total = join_own(r, first, store->value, store->combiner, ROLE_COLUMN);
    Expr column;
    expr_split(ctx, first->at[ROLE_COLUMN], ROLE_BIT(SLOT_ELEMENT), &column);
    int width = first->width, copies = 0;
    for (int bit = 1; bit < warp_size(g); bit *= 2) {
        if (r->own.row_lanes & bit)
            continue;
        Value given = total;
        if (width > 1) {
            width /= 2;
            Expr upper = expr_mod(ctx, expr_div(ctx, r->lane, expr_int(ctx, bit)), expr_int(ctx, 2));
            Value is_upper = gen_opi(g, OP_NE, lane_bits(r, bit), 0);
            Value low = gen_elements(g, total, 0, width), high = gen_elements(g, total, width, width);
            given = gen_select(g, is_upper, low, high);
            total = gen_select(g, is_upper, high, low);
            column = expr_add(ctx, column, expr_scale(ctx, upper, width));
        } else {
            copies |= bit;
        }
        total = emit_combine(g, store->combiner, store->value->dtype, total, gpu_shuffle_xor(g, given, bit));
    }
    Point point = at_start(r, r->own.origin, ROLE_ROW);
    point = tile_point(r->e, point, ROLE_COLUMN, expr_sub(ctx, column, point.at[ROLE_COLUMN]), width);
    point.guard = copies ? gen_is_zero(g, lane_bits(r, copies)) : NULL;
    emit_column_partial(r->e, &point, store, total);
}

/* All that is loaded is loaded before the stores by point, which may take its place. */
void warp_epilogue_finish(const WarpEpilogue *epilogue, const ThreadPoints *own)
{
    Emitter *e = epilogue->e;
    const Reducer r = {e, *own, epilogue->shape.thread, warp_epilogue_partial_columns(epilogue),
                       own->row_lanes & ~own->partial_lanes};
    const Point *end = own->points + own->count;
    VEC_EACH (partial, epilogue->row_partials)
        for (const Point *point = own->points; point < end; point++)
            if (is_first_with(&r, point, ROLE_ROW))
                reduce_row(&r, point, *partial);
    Value is_first_lane =
        epilogue->row_partials.count ? gen_is_zero(e->g, lane_bits(&r, r.joined_lanes)) : NULL;
    for (const Point *point = own->points; point < end && is_first_lane; point++) {
        if (!is_first_with(&r, point, ROLE_ROW))
            continue;
        Point start = at_start(&r, *point, ROLE_COLUMN);
        start.guard = is_first_lane;
        emit_stores(e, &start, 1, STORES_BY_ROW);
    }
    VEC_EACH (store, epilogue->column_partials)
        for (const Point *point = own->points; point < end; point++)
            if (is_first_with(&r, point, ROLE_COLUMN))
                store_column_partial(&r, point, *store);
    emit_stores(e, own->points, own->count, STORES_BY_POINT);
}
