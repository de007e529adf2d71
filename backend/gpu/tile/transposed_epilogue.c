#include "backend/gpu/tile/transposed_epilogue.h"

enum { CHUNK_ROWS = 64, MATRIX_SIDE = 8 };

static SharedTile staging_tile(const TransposedEpilogue *epilogue)
{
    return (SharedTile){DTYPE_F16, ROLE_COLUMN, ROLE_ROW, .length = epilogue->columns, .lines = CHUNK_ROWS};
}

int transposed_epilogue_bytes(const TransposedEpilogue *epilogue)
{
    SharedTile tile = staging_tile(epilogue);
    return epilogue->plan.staged.count * shared_tile_bytes(&tile);
}

static SharedPlace staged_place(const TransposedEpilogue *epilogue, int number, Expr row, Expr column)
{
    SharedTile tile = staging_tile(epilogue);
    SharedPlace place = shared_tile_place(epilogue->e, &tile, epilogue->staging, ROLE_ROW, row, column);
    place.offset += number * shared_tile_bytes(&tile);
    return place;
}

/* A thread takes the first column of a row, since the rest of the row mostly lies in the same cache line. */
void transposed_epilogue_prefetch(const TransposedEpilogue *epilogue, Point origin)
{
    Emitter *e = epilogue->e;
    for (int first = 0; first < epilogue->rows; first += WGMMA.threads) {
        Expr row =
            expr_mod(e->ctx, expr_offset(e->ctx, epilogue->thread, first), expr_int(e->ctx, epilogue->rows));
        Point point =
            tile_point(e, tile_point(e, origin, ROLE_ROW, row, 1), ROLE_COLUMN, expr_int(e->ctx, 0), 1);
        VEC_EACH (value, epilogue->plan.values)
            emit_prefetch(e, &point, *value, ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN));
    }
}

/* Stages four vectors from `first` on. Each is an 8 x 8 matrix, and each lane names the place of one row. */
static void stage_vectors(const TransposedEpilogue *epilogue, Point origin, const RegTile *acc, int first)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const WarpEpilogue *plan = &epilogue->plan;
    Point points[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++) {
        points[i] = reg_tile_point(e, acc, origin, first + i);
        for (int result = 0; result < plan->results.count; result++)
            emit_define(e, &points[i], plan->results.items[result], reg_tile_get(g, &acc[result], first + i));
    }
    Expr lane = expr_mod(ctx, epilogue->thread, expr_int(ctx, warp_size(g))),
         side = expr_int(ctx, MATRIX_SIDE);
    Position warp = modes_at(ctx, acc->layout.threads, expr_sub(ctx, epilogue->thread, lane));
    Position start = modes_at(ctx, acc->layout.vectors, expr_int(ctx, first));
    Position matrix = modes_at(ctx, acc->layout.vectors, expr_div(ctx, lane, side));
    Expr row = expr_offset(ctx, expr_add(ctx, matrix.column, expr_mod(ctx, lane, side)),
                           start.column->constant % CHUNK_ROWS);
    for (int number = 0; number < plan->staged.count; number++) {
        SharedPlace place = staged_place(epilogue, number, row, expr_add(ctx, warp.row, matrix.row));
        Value operands[1 + VECTOR_WORDS] = {gen_opi(g, OP_ADD, place.address, place.offset)};
        for (int i = 0; i < VECTOR_WORDS; i++)
            operands[1 + i] = gen_bitcast(
                g, gen_splat(g, emit_scalar(e, &points[i], plan->staged.items[number]), 2), ELEMENT_I32);
        gpu_do(g, GPU_STORE_TRANSPOSED, (Values){operands, COUNT_OF(operands)});
    }
}

/* A thread's points of a chunk, once it is staged. */
typedef struct {
    Cover cover;
    Point *points;
    int count;
} WidePoints;

static void start_loads(const TransposedEpilogue *epilogue, const WidePoints *wide, Scalar s, Map *seen)
{
    bool is_stop = map_get(seen, s) || scalar_is_root(s);
    VEC_EACH (staged, epilogue->plan.staged)
        is_stop |= *staged == s;
    if (is_stop)
        return;
    map_put(&epilogue->e->ctx->arena, seen, s, s);
    if (s->kind == SCALAR_LOAD)
        emit_loads(epilogue->e, wide->points, wide->count, s, false);
    for (int i = 0; i < s->count; i++)
        start_loads(epilogue, wide, s->operands[i], seen);
}

/* Also starts the loads that follow the staging. */
static WidePoints begin_chunk(const TransposedEpilogue *epilogue, Point origin, int chunk)
{
    Emitter *e = epilogue->e;
    SharedTile tile = staging_tile(epilogue);
    WidePoints wide = {.cover = cover_tile(e, &tile, epilogue->plan.width, epilogue->thread)};
    ASSERT(!wide.cover.takes_part && CHUNK_ROWS % wide.cover.lines == 0);
    wide.count = CHUNK_ROWS / wide.cover.lines;
    wide.points = NEW_ARRAY(&e->ctx->arena, Point, wide.count);
    for (int i = 0; i < wide.count; i++) {
        Expr row = expr_offset(e->ctx, wide.cover.line, chunk * CHUNK_ROWS + i * wide.cover.lines);
        wide.points[i] = tile_point(e, tile_point(e, origin, ROLE_ROW, row, 1), ROLE_COLUMN,
                                    wide.cover.position, epilogue->plan.width);
    }
    Map seen = {0};
    VEC_EACH (value, epilogue->plan.values)
        start_loads(epilogue, &wide, *value, &seen);
    return wide;
}

static void finish_chunk(const TransposedEpilogue *epilogue, const WidePoints *wide)
{
    Emitter *e = epilogue->e;
    for (int i = 0; i < wide->count; i++) {
        Expr row = expr_offset(e->ctx, wide->cover.line, i * wide->cover.lines);
        for (int number = 0; number < epilogue->plan.staged.count; number++) {
            SharedPlace place = staged_place(epilogue, number, row, wide->cover.position);
            emit_define(e, &wide->points[i], epilogue->plan.staged.items[number],
                        shared_load(e->g, (VectorType){ELEMENT_I16, epilogue->plan.width}, place));
        }
    }
    emit_stores(e, wide->points, wide->count, STORES_BY_POINT);
}

void transposed_epilogue_run(const TransposedEpilogue *epilogue, Point origin, const RegTile *acc)
{
    Gen *g = epilogue->e->g;
    ASSERT(epilogue->plan.staged.count && !epilogue->plan.row_partials.count && !epilogue->plan.has_totals);
    int chunks = epilogue->rows / CHUNK_ROWS, vectors = acc->count / chunks;
    WidePoints next = begin_chunk(epilogue, origin, 0);
    for (int chunk = 0; chunk < chunks; chunk++) {
        WidePoints own = next;
        gpu_barrier(g, epilogue->barrier, WGMMA.threads);
        for (int first = 0; first < vectors; first += VECTOR_WORDS)
            stage_vectors(epilogue, origin, acc, chunk * vectors + first);
        if (chunk + 1 < chunks)
            next = begin_chunk(epilogue, origin, chunk + 1);
        gpu_barrier(g, epilogue->barrier, WGMMA.threads);
        finish_chunk(epilogue, &own);
    }
}
