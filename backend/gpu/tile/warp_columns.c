#include "backend/gpu/tile/warp_columns.h"

#include "backend/gpu/vectors.h"

static int round_columns(Gen *g, const RegTile *shape)
{
    return warp_size(g) * shape->layout.width;
}

int warp_columns_words(Gen *g, const RegTile *shape, Scalar load)
{
    return (int)(ceil_div(layout_columns(&shape->layout), round_columns(g, shape)) *
                 ceil_div(shape->layout.width * dtype_bytes(load->dtype), WORD_BYTES));
}

/* The lanes that a short last round leaves over repeat the first ones. */
static Point own_pair(Emitter *e, const RegTile *shape, Point origin, int first)
{
    Context *ctx = e->ctx;
    int width = shape->layout.width, pairs = (layout_columns(&shape->layout) - first) / width;
    Expr own = expr_scale(ctx, expr_mod(ctx, shape->thread, expr_int(ctx, pairs)), width);
    return tile_point(e, origin, ROLE_COLUMN, expr_offset(ctx, own, first), width);
}

void warp_columns_load(Emitter *e, const RegTile *shape, Point origin, Scalar load)
{
    for (int first = 0; first < layout_columns(&shape->layout); first += round_columns(e->g, shape)) {
        Point pair = own_pair(e, shape, origin, first);
        emit_scalar(e, &pair, load);
    }
}

bool warp_columns_are_loaded(Emitter *e, const RegTile *shape, Point origin, Scalar load)
{
    Point pair = own_pair(e, shape, origin, 0);
    return emit_is_known(e, &pair, load);
}

void warp_columns_share(Emitter *e, const RegTile *shape, Point origin, Scalar load, int vector)
{
    Context *ctx = e->ctx;
    Point point = reg_tile_point(e, shape, origin, vector);
    if (emit_is_known(e, &point, load))
        return;
    Expr column = reg_tile_position(ctx, shape, vector).column;
    int round = round_columns(e->g, shape), first = (int)column->min / round * round;
    ASSERT(column->max < first + round);
    Point pair = own_pair(e, shape, origin, first);
    Expr owner = expr_div(ctx, expr_offset(ctx, column, -first), expr_int(ctx, shape->layout.width));
    emit_define(e, &point, load, gpu_shuffle(e->g, emit_scalar(e, &pair, load), emit_word(e, owner)));
}
