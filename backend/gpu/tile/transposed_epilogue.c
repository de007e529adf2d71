#include "backend/gpu/tile/transposed_epilogue.h"

#include "backend/gpu/tile/warp_totals.h"
#include "backend/gpu/vectors.h"

enum { CHUNK_ROWS = 64, MATRIX_SIDE = 8, HELD_PARTIALS = 32 /* of a row, by a thread */ };

static void find_by_row(Context *ctx, Scalar s, ScalarList *found, Map *seen)
{
    if (map_get(seen, s) || s->kind == SCALAR_MATMUL)
        return;
    map_put(&ctx->arena, seen, s, s);
    if (scalar_follows_totals(ctx, s) && dtype_is_float(s->dtype) && dtype_bytes(s->dtype) <= WORD_BYTES) {
        VEC_PUSH(&ctx->arena, *found, s);
        return;
    }
    for (int i = 0; i < s->count; i++)
        find_by_row(ctx, s->operands[i], found, seen);
}

/* A row partial must lie within a warp. */
bool transposed_epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results, int columns,
                              TransposedEpilogue *epilogue)
{
    *epilogue = (TransposedEpilogue){warp_epilogue_plan(ctx, kernel, results), .columns = columns};
    const WarpEpilogue *plan = &epilogue->plan;
    Map seen = {0};
    VEC_EACH (value, plan->values)
        find_by_row(ctx, *value, &epilogue->by_row, &seen);
    int partial_columns = warp_epilogue_partial_columns(plan);
    return plan->staged.count && partial_columns <= columns && (!partial_columns || plan->width > 1);
}

static SharedTile staging_tile(const TransposedEpilogue *epilogue)
{
    return (SharedTile){DTYPE_F16, ROLE_COLUMN, ROLE_ROW, .length = epilogue->columns, .lines = CHUNK_ROWS};
}

static int staging_bytes(const TransposedEpilogue *epilogue)
{
    SharedTile tile = staging_tile(epilogue);
    return epilogue->plan.staged.count * shared_tile_bytes(&tile);
}

int transposed_epilogue_bytes(const TransposedEpilogue *epilogue)
{
    return staging_bytes(epilogue) + epilogue->by_row.count * epilogue->rows * WORD_BYTES;
}

static SharedPlace by_row_place(const TransposedEpilogue *epilogue, int number, Expr row)
{
    Emitter *e = epilogue->e;
    int bytes = dtype_bytes(epilogue->by_row.items[number]->dtype);
    return (SharedPlace){gen_mad(e->g, emit_word(e, row), bytes, epilogue->staging),
                         staging_bytes(epilogue) + number * epilogue->rows * WORD_BYTES, NULL};
}

void transposed_epilogue_join_totals(const TransposedEpilogue *epilogue, Point origin)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int lanes =
        power_of_2_within(ceil_div(e->kernel->extents[ROLE_KEY]->max, HELD_PARTIALS), 1, warp_size(g));
    int together = WGMMA.threads / lanes, rounds = (int)ceil_div(epilogue->rows, together);
    Expr lane = expr_mod(ctx, epilogue->thread, expr_int(ctx, warp_size(g)));
    gpu_barrier(g, epilogue->barrier, WGMMA.threads);
    GEN_FOR (g, round, gen_int(g, 0), gen_int(g, rounds), gen_int(g, 1)) {
        Expr row = expr_add(ctx, expr_scale(ctx, emit_leaf(e, round, expr_int(ctx, rounds)), together),
                            expr_div(ctx, epilogue->thread, expr_int(ctx, lanes)));
        Point point = tile_point(e, origin, ROLE_ROW, row, 1);
        row_totals_load(e, point, lane, lanes);
        row_totals_define(e, point, lane, lanes);
        Value is_first = gen_is_zero(g, gen_opi(g, OP_UREM, emit_index(e, lane), lanes));
        GEN_IF (g,
                gen_both(g, is_first, emit_condition(e, expr_less(ctx, row, expr_int(ctx, epilogue->rows)))))
            for (int i = 0; i < epilogue->by_row.count; i++) {
                Value value = emit_scalar(e, &point, epilogue->by_row.items[i]);
                shared_store(g, by_row_place(epilogue, i, row), value);
            }
    }
}

/* `count` rows from `row` on belong to the point. */
static void define_by_row(const TransposedEpilogue *epilogue, const Point *point, Expr row, int count)
{
    for (int i = 0; i < epilogue->by_row.count; i++) {
        Scalar s = epilogue->by_row.items[i];
        emit_define(epilogue->e, point, s,
                    shared_load(epilogue->e->g, (VectorType){element_for(s->dtype), count},
                                by_row_place(epilogue, i, row)));
    }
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
        define_by_row(epilogue, &points[i], reg_tile_position(ctx, acc, first + i).column, acc->layout.width);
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
    bool is_stop = map_get(seen, s) || s->kind == SCALAR_MATMUL || s->kind == SCALAR_ROW_TOTAL;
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

static void finish_chunk(const TransposedEpilogue *epilogue, Point origin, const WidePoints *wide, int chunk)
{
    Emitter *e = epilogue->e;
    for (int i = 0; i < wide->count; i++) {
        Expr row = expr_offset(e->ctx, wide->cover.line, i * wide->cover.lines);
        define_by_row(epilogue, &wide->points[i], expr_offset(e->ctx, row, chunk * CHUNK_ROWS), 1);
        for (int number = 0; number < epilogue->plan.staged.count; number++) {
            SharedPlace place = staged_place(epilogue, number, row, wide->cover.position);
            emit_define(e, &wide->points[i], epilogue->plan.staged.items[number],
                        shared_load(e->g, (VectorType){ELEMENT_I16, epilogue->plan.width}, place));
        }
    }
    WarpEpilogue finisher = epilogue->plan;
    finisher.e = e;
    finisher.shape.thread = expr_mod(e->ctx, epilogue->thread, expr_int(e->ctx, warp_size(e->g)));
    int lanes = epilogue->columns / finisher.width,
        partial_columns = warp_epilogue_partial_columns(&finisher);
    warp_epilogue_finish(&finisher,
                         &(ThreadPoints){origin, wide->points, wide->count, lanes - 1,
                                         partial_columns ? lanes - partial_columns / finisher.width : 0});
}

void transposed_epilogue_run(const TransposedEpilogue *epilogue, Point origin, const RegTile *acc)
{
    Gen *g = epilogue->e->g;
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
        finish_chunk(epilogue, origin, &own, chunk);
    }
}
