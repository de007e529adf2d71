#include "backend/gpu/tile/warp_totals.h"

#include "backend/gpu/vectors.h"

enum { ROW_LANES = 2 };

bool scalar_follows_totals(Context *ctx, Scalar s)
{
    if (s->roles & ~(ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW)))
        return false;
    ScalarList parts = scalar_parts(ctx, s, true);
    bool has_total = false;
    VEC_EACH (part, parts) {
        if (scalar_is_root(*part))
            return false;
        has_total |= (*part)->kind == SCALAR_ROW_TOTAL;
    }
    return has_total;
}

static Point own_row(Emitter *e, Point strip, Expr lane)
{
    return tile_point(e, strip, ROLE_ROW, expr_div(e->ctx, lane, expr_int(e->ctx, ROW_LANES)), 1);
}

typedef VEC(Point) PointList;

static PointList own_partials(Emitter *e, Point row, Expr lane, int lanes)
{
    Context *ctx = e->ctx;
    int partials = (int)e->kernel->extents[ROLE_KEY]->constant, width = VECTOR_WORDS;
    while (partials % width || (lanes > ROW_LANES && width > 1 && lanes * width > partials))
        width /= 2;
    Expr first = expr_scale(ctx, expr_mod(ctx, lane, expr_int(ctx, lanes)), width);
    PointList points = {0};
    for (int done = 0; done < partials; done += lanes * width)
        VEC_PUSH(&ctx->arena, points, tile_point(e, row, ROLE_KEY, expr_offset(ctx, first, done), width));
    return points;
}

int warp_totals_words(Emitter *e)
{
    int loads = 0;
    VEC_EACH (s, e->kernel->scalars)
        loads += (*s)->kind == SCALAR_LOAD && (*s)->roles & ROLE_BIT(ROLE_KEY);
    return loads * (int)ceil_div(e->kernel->extents[ROLE_KEY]->constant, ROW_LANES);
}

/* Takes the columns out of a point, so that its vector can run along the partials. */
static Point whole_row(Emitter *e, Point point)
{
    point.width = 1;
    return point_at(point, ROLE_COLUMN, expr_int(e->ctx, 0), NULL);
}

void row_totals_load(Emitter *e, Point row, Expr lane, int lanes)
{
    ScalarList totals = kernel_find(e->ctx, e->kernel, SCALAR_ROW_TOTAL);
    if (!totals.count || emit_is_known(e, &row, totals.items[0]))
        return;
    PointList points = own_partials(e, whole_row(e, row), lane, lanes);
    VEC_EACH (total, totals)
        emit_loads(e, points.items, points.count, (*total)->operands[0], false);
}

void warp_totals_load(Emitter *e, Point strip, Expr lane)
{
    if (kernel_find(e->ctx, e->kernel, SCALAR_ROW_TOTAL).count)
        row_totals_load(e, own_row(e, strip, lane), lane, ROW_LANES);
}

static Value combine_partials(Emitter *e, PointList points, Scalar total, int lanes)
{
    Gen *g = e->g;
    Value own = NULL;
    VEC_EACH (point, points) {
        Value term = gen_splat(g, emit_scalar(e, point, total->operands[0]), point->width);
        if (point->inside[ROLE_KEY])
            term = gen_select(g, point->inside[ROLE_KEY], term,
                              emit_number(g, total->dtype, number_identity(total->prim, total->dtype)));
        own = own ? emit_combine(g, total->prim, total->dtype, own, term) : term;
    }
    own = emit_fold_vector(g, total->prim, total->dtype, own);
    for (int bit = 1; bit < lanes; bit *= 2)
        own = emit_combine(g, total->prim, total->dtype, own, gpu_shuffle_xor(g, own, bit));
    return own;
}

void row_totals_define(Emitter *e, Point row, Expr lane, int lanes)
{
    ScalarList totals = kernel_find(e->ctx, e->kernel, SCALAR_ROW_TOTAL);
    VEC_EACH (total, totals)
        if (!emit_is_known(e, &row, *total))
            emit_define(e, &row, *total,
                        combine_partials(e, own_partials(e, whole_row(e, row), lane, lanes), *total, lanes));
}

void warp_totals_join(Emitter *e, Point strip, Expr lane, ScalarList values)
{
    if (!values.count)
        return;
    warp_totals_load(e, strip, lane);
    Point row = own_row(e, strip, lane);
    row_totals_define(e, row, lane, ROW_LANES);
    VEC_EACH (value, values)
        emit_scalar(e, &row, *value);
}

void warp_totals_share(Emitter *e, Point strip, Expr lane, ScalarList values, const Point *point)
{
    Context *ctx = e->ctx;
    VEC_EACH (value, values) {
        if (emit_is_known(e, point, *value))
            continue;
        warp_totals_join(e, strip, lane, values);
        Point row = own_row(e, strip, lane);
        Value owner =
            emit_word(e, expr_scale(ctx, expr_sub(ctx, point->at[ROLE_ROW], strip.at[ROLE_ROW]), ROW_LANES));
        emit_define(e, point, *value, gpu_shuffle(e->g, emit_scalar(e, &row, *value), owner));
    }
}
