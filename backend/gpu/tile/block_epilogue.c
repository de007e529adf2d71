#include "backend/gpu/tile/block_epilogue.h"

#include "backend/emit/split.h"
#include "backend/gpu/tile/warp_epilogue.h"
#include "backend/gpu/tile/warp_totals.h"

enum {
    ROUNDS_TOGETHER = 2 /* so that what they load is in flight together */
};

bool block_epilogue_works_on_rows(Context *ctx, const Kernel *kernel)
{
    return kernel->kind == KERNEL_MATMUL && (kernel_find(ctx, kernel, SCALAR_REDUCE).count ||
                                             kernel_find(ctx, kernel, SCALAR_ROW_TOTAL).count);
}

SharedTile block_epilogue_tile(const Lowering *lowering, DType dtype, const int *sizes)
{
    bool by_rows = !block_epilogue_works_on_rows(lowering->ctx, lowering->kernel) &&
                   stores_favour_rows(lowering->ctx, lowering->kernel);
    return shared_tile_sized(
        (SharedTile){dtype, by_rows ? ROLE_ROW : ROLE_COLUMN, .across = by_rows ? ROLE_COLUMN : ROLE_ROW},
        sizes);
}

static void define_results(const BlockEpilogue *epilogue, const Point *point, Expr line, Expr position)
{
    Emitter *e = epilogue->parts.e;
    const SharedTile *tile = &epilogue->tile;
    SharedPlace place = shared_tile_place(e, tile, gen_int(e->g, 0), tile->across, line, position);
    VEC_EACH (result, epilogue->results) {
        Value sum =
            split_k_sum(&epilogue->parts, place, (VectorType){element_for(tile->dtype), point->width});
        emit_define(e, point, *result, emit_convert(e->g, sum, tile->dtype, (*result)->dtype));
        place.offset += epilogue->result_bytes;
    }
}

/* A thread has the lines from `first` on, `step` apart, that lie before `end`. */
typedef struct {
    Cover cover;
    Point start; /* in the tile's first line */
    Value first, end;
    int step;
} Lines;

/* The lanes of a row exchange values, so all go through each round, with or without a row of their own. */
static void store_rows(const BlockEpilogue *epilogue, const Lines *own, Expr thread)
{
    Emitter *e = epilogue->parts.e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const SharedTile *tile = &epilogue->tile;
    int width = own->start.width,
        lanes = tile->length / width < warp_size(g) ? tile->length / width : warp_size(g);
    WarpEpilogue finisher = {.row_partials = kernel_find(ctx, e->kernel, SCALAR_REDUCE),
                             .e = e,
                             .shape.thread = expr_mod(ctx, thread, expr_int(ctx, warp_size(g)))};
    int partial_columns = warp_epilogue_partial_columns(&finisher);
    ASSERT(!own->cover.takes_part && partial_columns <= lanes * width);
    GEN_FOR (g, done, gen_int(g, 0), own->end, gen_int(g, own->step)) {
        Value number = gen_add(g, done, own->first);
        Expr line = emit_leaf(e, gen_opi(g, OP_MIN, number, tile->lines - 1), expr_int(ctx, tile->lines));
        Point point = tile_point(e, own->start, ROLE_ROW, line, 1), origin = point;
        point.inside[ROLE_ROW] = gen_op(g, OP_LT, number, own->end);
        expr_split(ctx, point.at[ROLE_COLUMN], ROLE_BIT(SLOT_ELEMENT), &origin.at[ROLE_COLUMN]);
        row_totals_load(e, point, finisher.shape.thread, lanes);
        define_results(epilogue, &point, line, own->cover.position);
        row_totals_define(e, point, finisher.shape.thread, lanes);
        warp_epilogue_finish(&finisher,
                             &(ThreadPoints){origin, &point, 1, lanes - 1,
                                             partial_columns ? lanes - partial_columns / width : 0});
    }
}

static void store_lines(const BlockEpilogue *epilogue, const Lines *own)
{
    Emitter *e = epilogue->parts.e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const SharedTile *tile = &epilogue->tile;
    int step = own->step, together = tile->lines % (ROUNDS_TOGETHER * step) ? 1 : ROUNDS_TOGETHER;
    GEN_IF (g, own->cover.takes_part) {
        GEN_FOR (g, number, own->first, own->end, gen_int(g, together * step)) {
            Expr line = emit_leaf(e, number, expr_int(ctx, tile->lines - (together - 1) * step));
            Point points[ROUNDS_TOGETHER];
            for (int i = 0; i < together; i++, line = expr_offset(ctx, line, step)) {
                points[i] = tile_point(e, own->start, tile->across, line, 1);
                define_results(epilogue, &points[i], line, own->cover.position);
            }
            emit_stores(e, points, together, STORES_BY_POINT);
        }
    }
}

void block_epilogue_run(const BlockEpilogue *epilogue, Point origin, Expr thread, Value split)
{
    Emitter *e = epilogue->parts.e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const SharedTile *tile = &epilogue->tile;
    int most = VECTOR_BYTES / dtype_bytes(e->kernel->stores.items[0].value->dtype);
    int width =
        dividing_width(e->kernel, tile->along, most < epilogue->max_width ? most : epilogue->max_width);
    int blocks = epilogue->parts.kind == SPLIT_IN_CLUSTER ? epilogue->parts.splits : 1;
    Lines own = {.cover = cover_tile(e, tile, width, thread)};
    own.start = tile_point(e, origin, tile->along, own.cover.position, width);
    own.step = blocks * own.cover.lines;
    own.first = gen_mad(g, emit_index(e, own.cover.line), blocks, blocks > 1 ? split : gen_int(g, 0));
    Expr left = expr_sub(ctx, e->kernel->extents[tile->across], origin.at[tile->across]);
    own.end = emit_word(e, expr_min(ctx, left, expr_int(ctx, tile->lines)));
    if (block_epilogue_works_on_rows(ctx, e->kernel))
        store_rows(epilogue, &own, thread);
    else
        store_lines(epilogue, &own);
    /* A block must not end while another reads its part. */
    if (blocks > 1)
        gpu_do(g, GPU_CLUSTER_MEET, NO_VALUES);
}
