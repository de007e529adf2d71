#include "backend/gpu/hopper/epilogue.h"

#include "backend/gpu/hopper/tile.h"
#include "backend/gpu/vectors.h"

enum {
    MAX_TURNED = 2,
    CACHE_LINE_BYTES = 128,
    STAGING_BYTES = WARP_ROWS * PANEL_ROW_BYTES,
    MATRIX_SIDE = 8,
    QUAD = 4 /* lanes that share a row, and pairs in 16 columns */
};

static const uint64_t BOTH_ROLES = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN);

static bool is_full_load(Scalar s)
{
    return s->kind == SCALAR_LOAD && (s->roles & BOTH_ROLES) == BOTH_ROLES;
}

static bool has_full_load(Context *ctx, Scalar s)
{
    ScalarList parts = scalar_parts(ctx, s, true);
    VEC_EACH (part, parts)
        if (is_full_load(*part))
            return true;
    return false;
}

/* Finds the last 16-bit values on each way from a result to `s`, before any full load if `is_strict`. */
static bool find_turned(Context *ctx, Scalar s, bool is_strict, ScalarList *turned, Map *seen)
{
    if (map_get(seen, s) || !scalar_uses_collective(ctx, s))
        return true;
    map_put(&ctx->arena, seen, s, s);
    if (dtype_is_half(s->dtype) && !(is_strict && has_full_load(ctx, s))) {
        VEC_PUSH(&ctx->arena, *turned, s);
        return turned->count <= MAX_TURNED;
    }
    bool is_found = s->kind == SCALAR_APPLY;
    for (int i = 0; i < s->count && is_found; i++)
        is_found = find_turned(ctx, s->operands[i], is_strict, turned, seen);
    return is_found;
}

static ScalarList choose_turned(Context *ctx, const Kernel *kernel)
{
    for (int is_strict = 1; is_strict >= 0; is_strict--) {
        ScalarList turned = {0};
        Map seen = {0};
        bool is_found = true;
        VEC_EACH (store, kernel->stores)
            is_found = is_found && !store->index->has_value && !store->mask->has_value &&
                       find_turned(ctx, store->value, is_strict, &turned, &seen);
        if (is_found)
            return turned;
    }
    return (ScalarList){0};
}

Epilogue epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results)
{
    StreamList stores = {0};
    bool runs_along = false;
    VEC_EACH (store, kernel->stores) {
        Stream stream = {NULL, store->index, store->mask, HALF_BYTES};
        VEC_PUSH(&ctx->arena, stores, stream);
        runs_along |= index_runs_along(ctx, kernel, stream.index, ROLE_COLUMN);
    }
    Epilogue epilogue = {.results = results, .width = aligned_width(ctx, kernel, stores, ROLE_COLUMN)};
    while (!expr_is_multiple(kernel->extents[ROLE_COLUMN], epilogue.width))
        epilogue.width /= 2;
    if (runs_along)
        epilogue.turned = choose_turned(ctx, kernel);
    return epilogue;
}

int epilogue_shared_bytes(const Epilogue *epilogue, int warps)
{
    return warps * epilogue->turned.count * STAGING_BYTES;
}

void epilogue_allocate(Emitter *e, Epilogue *epilogue, int warps, int spare_words)
{
    Value memory = gpu_shared(e, epilogue_shared_bytes(epilogue, warps), PANEL_ROW_BYTES);
    Value warp = gen_opi(e->g, OP_UDIV, gpu_thread(e->g), WARP_SIZE);
    epilogue->e = e;
    epilogue->spare_words = spare_words;
    epilogue->staging = gen_mad(e->g, warp, epilogue_shared_bytes(epilogue, 1), memory);
}

static Point patch_point(Emitter *e, const Patch *patch, Role role, Expr row, Expr column, int width)
{
    Context *ctx = e->ctx;
    Point point = point_at(patch->batch, ROLE_ROW, expr_add(ctx, patch->row, row), NULL);
    point = point_along(e, point, role, expr_add(ctx, patch->column, column), width, NULL);
    point.inside[ROLE_ROW] =
        emit_condition(e, expr_less(ctx, point.at[ROLE_ROW], e->kernel->extents[ROLE_ROW]));
    Expr extent = e->kernel->extents[role];
    Expr tested = expr_is_multiple(extent, width) ? expr_add(ctx, patch->column, column) : point.at[role];
    point.inside[role] = emit_condition(e, expr_less(ctx, tested, extent));
    return point;
}

Point patch_pair(Emitter *e, const Patch *patch, Role role, int pair)
{
    Context *ctx = e->ctx;
    Expr quad = expr_int(ctx, QUAD);
    Expr row = expr_offset(ctx, expr_div(ctx, patch->lane, quad), pair % 2 * MATRIX_SIDE);
    Expr column =
        expr_offset(ctx, expr_scale(ctx, expr_mod(ctx, patch->lane, quad), 2), pair / 2 * MATRIX_SIDE);
    return patch_point(e, patch, role, row, column, 2);
}

/* Some of a patch's columns, which are turned together. */
typedef struct {
    int first, columns;
} Chunk;

static Chunk chunk_at(const Patch *patch, int first)
{
    int columns = PANEL_WIDTH;
    while (columns > patch->columns - first && columns)
        columns /= 2;
    return (Chunk){first, columns};
}

static int wide_point_count(const Epilogue *epilogue, Chunk chunk)
{
    return WARP_ROWS * chunk.columns / (WARP_SIZE * epilogue->width);
}

/* The warp's lanes run along the rows of the chunk. Also gives the point's place in the chunk. */
static Point wide_point(const Epilogue *epilogue, const Patch *patch, Chunk chunk, int number, Expr *row,
                        Expr *column)
{
    Context *ctx = epilogue->e->ctx;
    Expr position = expr_offset(ctx, patch->lane, number * WARP_SIZE),
         across = expr_int(ctx, chunk.columns / epilogue->width);
    *row = expr_div(ctx, position, across);
    *column = expr_scale(ctx, expr_mod(ctx, position, across), epilogue->width);
    return patch_point(epilogue->e, patch, ROLE_COLUMN, *row, expr_offset(ctx, *column, chunk.first),
                       epilogue->width);
}

static void collect_loads(Context *ctx, Scalar s, ScalarList stops, ScalarList *loads, Map *seen)
{
    bool is_stop = map_get(seen, s) || scalar_is_collective(s);
    VEC_EACH (stop, stops)
        is_stop |= *stop == s;
    if (is_stop)
        return;
    map_put(&ctx->arena, seen, s, s);
    if (s->kind == SCALAR_LOAD && !s->index->has_value && !s->mask->has_value)
        VEC_PUSH(&ctx->arena, *loads, s);
    for (int i = 0; i < s->count; i++)
        collect_loads(ctx, s->operands[i], stops, loads, seen);
}

static void start_wide_loads(const Epilogue *epilogue, const Patch *patch, Chunk chunk)
{
    Emitter *e = epilogue->e;
    ScalarList loads = {0};
    Map seen = {0};
    VEC_EACH (store, e->kernel->stores)
        collect_loads(e->ctx, store->value, epilogue->turned, &loads, &seen);
    int words = 0;
    VEC_EACH (load, loads) {
        words += wide_point_count(epilogue, chunk) *
                 (int)ceil_div(epilogue->width * dtype_bytes((*load)->dtype), sizeof(int32_t));
        for (int i = 0; i < wide_point_count(epilogue, chunk) && words <= epilogue->spare_words / 2; i++) {
            Expr row, column;
            Point point = wide_point(epilogue, patch, chunk, i, &row, &column);
            emit_scalar(e, &point, *load);
        }
    }
}

void epilogue_prefetch(const Epilogue *epilogue, const Patch *patch)
{
    Emitter *e = epilogue->e;
    if (!epilogue->turned.count)
        return;
    ScalarList loads = {0};
    Map seen = {0};
    VEC_EACH (s, epilogue->turned)
        collect_loads(e->ctx, *s, (ScalarList){0}, &loads, &seen);
    int words = 0;
    VEC_EACH (load, loads) {
        words +=
            is_full_load(*load) ? 0 : patch->columns / MATRIX_SIDE * (dtype_bytes((*load)->dtype) + 1) / 2;
        for (int pair = 0;
             pair < patch->columns / QUAD && !is_full_load(*load) && words <= epilogue->spare_words / 2;
             pair++) {
            Point point = patch_pair(e, patch, ROLE_COLUMN, pair);
            emit_scalar(e, &point, *load);
        }
    }
    start_wide_loads(epilogue, patch, chunk_at(patch, 0));
}

void epilogue_warm(const Epilogue *epilogue, const Patch *patch)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    ScalarList loads = {0};
    Map seen = {0};
    VEC_EACH (store, e->kernel->stores)
        collect_loads(ctx, store->value, (ScalarList){0}, &loads, &seen);
    Expr rows = expr_int(ctx, WARP_ROWS), row = expr_mod(ctx, patch->lane, rows),
         half = expr_div(ctx, patch->lane, rows);
    VEC_EACH (item, loads) {
        Scalar load = *item;
        int line = CACHE_LINE_BYTES / dtype_bytes(load->dtype);
        bool streams = is_full_load(load) && index_runs_along(ctx, e->kernel, load->index, ROLE_COLUMN);
        for (int first = 0; first < patch->columns && streams; first += 2 * line) {
            Expr column =
                expr_offset(ctx, expr_scale(ctx, half, first + line < patch->columns ? line : 0), first);
            Point point = patch_point(e, patch, ROLE_COLUMN, row, column, 1);
            memory_prefetch(e->g, launch_argument(e, load->number),
                            emit_place(e, &point, load->index, load->mask, load->roles));
        }
    }
}

/* The four pairs of 16 columns. */
static void define_results(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments,
                           int column, Point *points)
{
    Emitter *e = epilogue->e;
    for (int i = 0; i < QUAD; i++) {
        int pair = column / QUAD + i;
        points[i] = patch_pair(e, patch, ROLE_COLUMN, pair);
        for (int result = 0; result < epilogue->results.count; result++)
            emit_define(e, &points[i], epilogue->results.items[result],
                        fragment_pair(e->g, fragments[result], pair));
    }
}

static void stage_chunk(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments, Chunk chunk)
{
    Emitter *e = epilogue->e;
    Gen *g = e->g;
    Value lane = emit_index(e, patch->lane);
    Value row = gen_opi(g, OP_UREM, lane, WARP_ROWS), half = gen_opi(g, OP_UDIV, lane, WARP_ROWS);
    for (int column = 0; column < chunk.columns; column += 2 * MATRIX_SIDE) {
        Point points[QUAD];
        define_results(epilogue, patch, fragments, chunk.first + column, points);
        Value address = gen_add(g, epilogue->staging,
                                panel_offset(g, row, gen_opi(g, OP_ADD, half, column / MATRIX_SIDE)));
        for (int turned = 0; turned < epilogue->turned.count; turned++) {
            Value words[QUAD];
            for (int i = 0; i < QUAD; i++)
                words[i] = gen_bitcast(
                    g, gen_splat(g, emit_scalar(e, &points[i], epilogue->turned.items[turned]), 2), LANE_I32);
            gpu_store_matrices(g, gen_opi(g, OP_ADD, address, turned * STAGING_BYTES), words);
        }
    }
}

static void store_chunk(const Epilogue *epilogue, const Patch *patch, Chunk chunk)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int count = wide_point_count(epilogue, chunk);
    Point *points = NEW_ARRAY(&ctx->arena, Point, count);
    for (int i = 0; i < count; i++) {
        Expr row, column, side = expr_int(ctx, MATRIX_SIDE);
        points[i] = wide_point(epilogue, patch, chunk, i, &row, &column);
        Value line = emit_index(e, row), within = emit_index(e, expr_mod(ctx, column, side));
        Value offset = panel_offset(g, line, emit_index(e, expr_div(ctx, column, side)));
        Value address = gen_add(g, epilogue->staging, gen_mad(g, within, HALF_BYTES, offset));
        for (int turned = 0; turned < epilogue->turned.count; turned++)
            emit_define(
                e, &points[i], epilogue->turned.items[turned],
                gpu_shared_load(g, (Form){LANE_I16, epilogue->width}, address, turned * STAGING_BYTES));
    }
    gpu_warp_sync(g);
    emit_stores(e, points, count, STORES_BY_POINT);
}

void epilogue_run(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments)
{
    for (int column = 0; column < patch->columns && !epilogue->turned.count; column += 2 * MATRIX_SIDE) {
        Point points[QUAD];
        define_results(epilogue, patch, fragments, column, points);
        emit_stores(epilogue->e, points, QUAD, STORES_BY_POINT);
    }
    for (Chunk chunk = chunk_at(patch, 0), next; chunk.columns && epilogue->turned.count; chunk = next) {
        next = chunk_at(patch, chunk.first + chunk.columns);
        start_wide_loads(epilogue, patch, chunk);
        start_wide_loads(epilogue, patch, next);
        if (!next.columns && patch->next)
            start_wide_loads(epilogue, patch->next, chunk_at(patch->next, 0));
        stage_chunk(epilogue, patch, fragments, chunk);
        gpu_warp_sync(epilogue->e->g);
        store_chunk(epilogue, patch, chunk);
    }
}
