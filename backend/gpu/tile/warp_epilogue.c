#include "backend/gpu/tile/warp_epilogue.h"

#include "backend/gpu/tile/realign.h"
#include "backend/gpu/tile/warp_columns.h"
#include "backend/gpu/tile/warp_totals.h"
#include "backend/gpu/vectors.h"

enum {
    MAX_STAGED = 2,
    STAGED_BYTES = 2, /* of an element */
    CHUNK_ROWS = 16,
    CHUNK_COLUMNS = SWIZZLE_BYTES / STAGED_BYTES,
    MOST_REALIGNED_K = 192,    /* past which the mainloop hides narrow stores */
    STEP_COLUMNS = 16,         /* of one stmatrix, which takes four vectors */
    HELD_PARTIAL_WORDS = 24,   /* that may wait in registers for the end of the mainloop */
    HELD_VECTOR_WORDS = 16,    /* likewise, beyond the spare ones, which leave room for the epilogue */
    CHUNKS_AHEAD = 2,          /* more loads than these in flight get spilled, and are then waited for */
    COLUMNS_PER_FREED_WORD = 3 /* staging frees a register for every two, and loads may take most of those */
};

/* A chunk's rows lie in it end to end. */
static const SharedTile STAGING = {DTYPE_F16, ROLE_COLUMN,   ROLE_ROW,
                                   true,      CHUNK_COLUMNS, .lines = CHUNK_ROWS};

static bool loads_matrix(Scalar s)
{
    const uint64_t both = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN);
    return s->kind == SCALAR_LOAD && (s->roles & both) == both;
}

static bool may_stage(Context *ctx, Scalar s, bool is_strict)
{
    if (!dtype_is_half(s->dtype))
        return false;
    ScalarList parts = scalar_parts(ctx, s, true);
    VEC_EACH (part, parts)
        if ((*part)->kind == SCALAR_REDUCE || (is_strict && loads_matrix(*part)))
            return false;
    return true;
}

/* A search for the values to stage: one of 16 bits on each way from a result to a store. */
typedef struct {
    Context *ctx;
    bool is_strict;   /* they come before any load of a matrix, as they always do before any reduction */
    bool takes_first; /* on each way, and not the last */
    ScalarList staged;
    Map seen;
} Search;

/* Whether every way from a result to `s` passes an earlier 16-bit value. */
static bool follows_rounding(Context *ctx, Scalar s, Map *seen)
{
    if (map_get(seen, s) || !scalar_uses_root(ctx, s))
        return true;
    map_put(&ctx->arena, seen, s, s);
    bool holds = s->kind == SCALAR_APPLY;
    for (int i = 0; i < s->count && holds; i++)
        holds = dtype_is_half(s->operands[i]->dtype) || follows_rounding(ctx, s->operands[i], seen);
    return holds;
}

static bool find_staged(Search *search, Scalar s)
{
    Context *ctx = search->ctx;
    if (map_get(&search->seen, s) || !scalar_uses_root(ctx, s))
        return true;
    map_put(&ctx->arena, &search->seen, s, s);
    if (may_stage(ctx, s, search->is_strict) &&
        !(search->takes_first && follows_rounding(ctx, s, &(Map){0}))) {
        VEC_PUSH(&ctx->arena, search->staged, s);
        return search->staged.count <= MAX_STAGED;
    }
    bool is_found = s->kind == SCALAR_APPLY || s->kind == SCALAR_REDUCE;
    for (int i = 0; i < s->count && is_found; i++)
        is_found = find_staged(search, s->operands[i]);
    return is_found;
}

static ScalarList place_parts(Context *ctx, const Store *store)
{
    ScalarWalk walk = {.ctx = ctx, .stops_at_roots = true};
    walk_index(&walk, store->index);
    walk_index(&walk, store->mask);
    return walk.found;
}

static bool place_uses_root(Context *ctx, const Store *store)
{
    ScalarList parts = place_parts(ctx, store);
    VEC_EACH (part, parts)
        if (scalar_is_root(*part))
            return true;
    return false;
}

/* The first values are taken where they are fewer, as when a gate is stored with both its operands. */
static ScalarList choose_staged(Context *ctx, const Kernel *kernel)
{
    ScalarList best = {0};
    for (int is_strict = 1; is_strict >= 0 && !best.count; is_strict--) {
        for (int takes_first = 0; takes_first < 2; takes_first++) {
            Search search = {ctx, is_strict, .takes_first = takes_first};
            bool is_found = true;
            VEC_EACH (store, kernel->stores)
                is_found = is_found && !place_uses_root(ctx, store) && find_staged(&search, store->value);
            if (is_found && (!best.count || search.staged.count < best.count))
                best = search.staged;
        }
    }
    return best;
}

WarpEpilogue warp_epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results)
{
    WarpEpilogue epilogue = {.results = results,
                             .row_partials = kernel_find(ctx, kernel, SCALAR_REDUCE),
                             .has_totals = kernel_find(ctx, kernel, SCALAR_ROW_TOTAL).count > 0,
                             .only_reduces_rows = true};
    TrafficList stores = {0};
    bool runs_along = false;
    VEC_EACH (store, kernel->stores) {
        VEC_PUSH(&ctx->arena, epilogue.values, store->value);
        ScalarList positions = place_parts(ctx, store);
        VEC_EACH (part, positions)
            if ((*part)->kind == SCALAR_LOAD && !(*part)->index->has_value && !(*part)->mask->has_value)
                VEC_PUSH(&ctx->arena, epilogue.values, *part);
        epilogue.only_reduces_rows &= store->is_by_row;
        if (store->is_by_row || store->partial_rows)
            continue;
        VEC_PUSH(&ctx->arena, stores, (Traffic){NULL, store->index, store->mask, STAGED_BYTES});
        runs_along |= index_runs_along(ctx, kernel, store->index, ROLE_COLUMN);
    }
    epilogue.width =
        stores.count ? aligned_width(ctx, kernel, stores, ROLE_COLUMN) : VECTOR_BYTES / STAGED_BYTES;
    while (stores.count && !expr_is_multiple(kernel->extents[ROLE_COLUMN], epilogue.width))
        epilogue.width /= 2;
    if (runs_along || !stores.count)
        epilogue.staged = choose_staged(ctx, kernel);
    return epilogue;
}

void warp_epilogue_try_realigning(Context *ctx, const Kernel *kernel, WarpEpilogue *epilogue)
{
    epilogue->realigns = kernel->extents[ROLE_K]->max <= MOST_REALIGNED_K && epilogue->staged.count == 1 &&
                         epilogue->width < VECTOR_BYTES / STAGED_BYTES && !epilogue->column_partials.count &&
                         only_stores_rows(ctx, kernel, epilogue->staged.items[0]);
}

int warp_epilogue_partial_columns(const WarpEpilogue *epilogue)
{
    return epilogue->row_partials.count ? epilogue->row_partials.items[0]->number : 0;
}

int warp_epilogue_bytes(const WarpEpilogue *epilogue, int warps)
{
    return warps *
           (epilogue->realigns ? REALIGNED_BYTES : epilogue->staged.count * shared_tile_bytes(&STAGING));
}

void warp_epilogue_allocate(Emitter *e, WarpEpilogue *epilogue, int warps, int spare_words)
{
    warp_epilogue_place(e, epilogue, gpu_shared(e, warp_epilogue_bytes(epilogue, warps), SWIZZLE_BYTES),
                        spare_words);
}

void warp_epilogue_place(Emitter *e, WarpEpilogue *epilogue, Value memory, int spare_words)
{
    Value warp = gen_opi(e->g, OP_UDIV, gpu_thread(e->g), warp_size(e->g));
    epilogue->e = e;
    epilogue->spare_words = spare_words;
    epilogue->staging = gen_mad(e->g, warp, warp_epilogue_bytes(epilogue, 1), memory);
}

/* What some values are computed from. */
typedef struct {
    ScalarList loads;  /* at known places */
    ScalarList by_row; /* the last scalars that follow row totals */
} Inputs;

static void collect_inputs(Context *ctx, Scalar s, ScalarList stops, Inputs *inputs, Map *seen)
{
    bool is_stop = map_get(seen, s) || (scalar_is_root(s) && s->kind != SCALAR_REDUCE);
    VEC_EACH (stop, stops)
        is_stop |= *stop == s;
    if (is_stop)
        return;
    map_put(&ctx->arena, seen, s, s);
    if (scalar_follows_totals(ctx, s)) {
        VEC_PUSH(&ctx->arena, inputs->by_row, s);
        return;
    }
    if (s->kind == SCALAR_LOAD && !s->index->has_value && !s->mask->has_value)
        VEC_PUSH(&ctx->arena, inputs->loads, s);
    for (int i = 0; i < s->count; i++)
        collect_inputs(ctx, s->operands[i], stops, inputs, seen);
}

/* Finds what `values` need, besides what only `stops` do. */
static Inputs inputs_of(Context *ctx, ScalarList values, ScalarList stops)
{
    Inputs inputs = {0};
    Map seen = {0};
    VEC_EACH (value, values)
        collect_inputs(ctx, *value, stops, &inputs, &seen);
    return inputs;
}

/* The columns are at most CHUNK_COLUMNS, and a power of two. */
typedef struct {
    Point warp; /* the origin of all its accumulators */
    int m_tile, first, columns;
} Chunk;

typedef VEC(Chunk) ChunkList;

static int m_tile_count(const WarpEpilogue *epilogue)
{
    return reg_tile_row_count(&epilogue->shape) / 2;
}

/* The rows from one of a warp's m-tiles to the next. Under wgmma, those of three other warps lie between. */
static int m_tile_rows(const WarpEpilogue *epilogue)
{
    const RegTile *shape = &epilogue->shape;
    Expr second = expr_int(epilogue->e->ctx, shape->count / m_tile_count(epilogue));
    return (int)modes_at(epilogue->e->ctx, shape->layout.vectors, second).row->constant;
}

/* A chunk may hold several row partials only where each lane has one vector of a row. */
static int most_chunk_columns(const WarpEpilogue *epilogue)
{
    bool has_one_vector = epilogue->staged.count && !epilogue->only_reduces_rows &&
                          epilogue->width * warp_size(epilogue->e->g) >= CHUNK_COLUMNS;
    int partial_columns = warp_epilogue_partial_columns(epilogue);
    if (partial_columns && !has_one_vector)
        return partial_columns < CHUNK_COLUMNS ? partial_columns : CHUNK_COLUMNS;
    return epilogue->staged.count ? CHUNK_COLUMNS : STEP_COLUMNS;
}

/* Counts the chunks side by side that one row partial needs. They are finished together. */
static int chunks_together(const WarpEpilogue *epilogue)
{
    int partial_columns = warp_epilogue_partial_columns(epilogue);
    return partial_columns > CHUNK_COLUMNS ? partial_columns / CHUNK_COLUMNS : 1;
}

/* Lists them in the order of their stores. Those that lie below each other come together, so that what they
 * share, such as a bias, is soon done with. */
static ChunkList list_chunks(const WarpEpilogue *epilogue, Point origin)
{
    ChunkList chunks = {0};
    int all = layout_columns(&epilogue->shape.layout);
    int columns = most_chunk_columns(epilogue), together = chunks_together(epilogue);
    ASSERT(all % STEP_COLUMNS == 0);
    for (int first = 0; first < all; first += together * columns) {
        while (columns > all - first)
            columns /= 2;
        for (int m_tile = 0; m_tile < m_tile_count(epilogue); m_tile++)
            for (int i = 0; i < together; i++)
                VEC_PUSH(&epilogue->e->ctx->arena, chunks,
                         (Chunk){origin, m_tile, first + i * columns, columns});
    }
    return chunks;
}

static Point chunk_origin(const WarpEpilogue *epilogue, const Chunk *chunk)
{
    Point point = chunk->warp;
    point.at[ROLE_ROW] =
        expr_offset(epilogue->e->ctx, point.at[ROLE_ROW], chunk->m_tile * m_tile_rows(epilogue));
    point.at[ROLE_COLUMN] = expr_offset(epilogue->e->ctx, point.at[ROLE_COLUMN], chunk->first);
    return point;
}

/* A thread has this many vectors of a chunk once it is staged. */
static int wide_count(const WarpEpilogue *epilogue, const Chunk *chunk)
{
    return CHUNK_ROWS * chunk->columns / (warp_size(epilogue->e->g) * epilogue->width);
}

/* Gives the place of one of those among the chunk's elements. The lanes run along the rows, for the sake of
 * the stores. Without any, two lanes share a row. */
static Expr wide_position(const WarpEpilogue *epilogue, const Chunk *chunk, int number)
{
    Context *ctx = epilogue->e->ctx;
    int lanes = warp_size(epilogue->e->g), width = epilogue->width;
    Mode by_rows[MAX_MODES] = {{CHUNK_ROWS, 0, chunk->columns}, {chunk->columns / width, 0, width}};
    Expr vector = expr_offset(ctx, epilogue->shape.thread, number * lanes);
    return epilogue->only_reduces_rows ? modes_at(ctx, by_rows, vector).column
                                       : expr_scale(ctx, vector, width);
}

static Point wide_point(const WarpEpilogue *epilogue, const Chunk *chunk, int number)
{
    Emitter *e = epilogue->e;
    Expr position = wide_position(epilogue, chunk, number), columns = expr_int(e->ctx, chunk->columns);
    Point row =
        tile_point(e, chunk_origin(epilogue, chunk), ROLE_ROW, expr_div(e->ctx, position, columns), 1);
    return tile_point(e, row, ROLE_COLUMN, expr_mod(e->ctx, position, columns), epilogue->width);
}

/* Starts the loads that follow the staging, from the chunk numbered `first` on, as far as `words` registers
 * go. */
static void start_wide_loads(const WarpEpilogue *epilogue, ChunkList chunks, int first, int words)
{
    ScalarList loads = inputs_of(epilogue->e->ctx, epilogue->values, epilogue->staged).loads;
    for (int number = first; number < first + CHUNKS_AHEAD && number < chunks.count; number++) {
        const Chunk *chunk = &chunks.items[number];
        VEC_EACH (load, loads) {
            int width = (*load)->roles & ROLE_BIT(ROLE_COLUMN) ? epilogue->width : 1;
            words -=
                wide_count(epilogue, chunk) * (int)ceil_div(width * dtype_bytes((*load)->dtype), WORD_BYTES);
            for (int i = 0; i < wide_count(epilogue, chunk) && words >= 0; i++) {
                Point point = wide_point(epilogue, chunk, i);
                emit_scalar(epilogue->e, &point, *load);
            }
        }
    }
}

/* This pays for the f32 scales of an fp8 matmul, but not for the bias of a 16-bit one. */
static bool spreads_columns(const WarpEpilogue *epilogue)
{
    Scalar result = epilogue->results.items[0];
    return epilogue->e->g->target.wgmma && result->kind == SCALAR_MATMUL &&
           dtype_is_storage(result->operands[0]->dtype);
}

static bool is_shared(const WarpEpilogue *epilogue, Point origin, Scalar load)
{
    return spreads_columns(epilogue) && load->roles & ROLE_BIT(ROLE_COLUMN) && !loads_matrix(load) &&
           warp_columns_are_loaded(epilogue->e, &epilogue->shape, origin, load);
}

/* Starts the loads before the staging that are the same for many elements, such as a bias's. Returns the
 * registers that are left for other loads. */
static int start_narrow_loads(const WarpEpilogue *epilogue, Point origin, int left)
{
    Emitter *e = epilogue->e;
    ScalarList loads = inputs_of(e->ctx, epilogue->staged, (ScalarList){0}).loads;
    int vectors = epilogue->shape.count / m_tile_count(epilogue);
    VEC_EACH (load, loads) {
        int words = vectors / 2 * (dtype_bytes((*load)->dtype) + 1) / 2;
        if (loads_matrix(*load) || words > left || is_shared(epilogue, origin, *load))
            continue;
        left -= words;
        for (int vector = 0; vector < vectors; vector++) {
            Point point = reg_tile_point(e, &epilogue->shape, origin, vector);
            emit_scalar(e, &point, *load);
        }
    }
    return left;
}

/* Starts those that start_narrow_loads had no room for, since each chunk would wait for its own. Returns the
 * registers that are left. */
static int start_vectors(const WarpEpilogue *epilogue, Point origin, int left)
{
    Emitter *e = epilogue->e;
    const RegTile *shape = &epilogue->shape;
    ScalarList loads = inputs_of(e->ctx, epilogue->staged, (ScalarList){0}).loads;
    VEC_EACH (load, loads) {
        bool has_columns = (*load)->roles & ROLE_BIT(ROLE_COLUMN);
        int words = has_columns ? warp_columns_words(e->g, shape, *load) : reg_tile_row_count(shape);
        Point last = reg_tile_point(e, shape, origin, shape->count - 1);
        if (loads_matrix(*load) || emit_is_known(e, &last, *load) || words > left + HELD_VECTOR_WORDS)
            continue;
        left -= words;
        if (has_columns)
            warp_columns_load(e, shape, origin, *load);
        for (int row = 0; !has_columns && row < reg_tile_row_count(shape); row++) {
            Point point = reg_tile_point(e, shape, origin, reg_tile_row_start(shape, row));
            emit_scalar(e, &point, *load);
        }
    }
    return left;
}

/* Returns the registers that the loads for the row totals keep through the mainloop. */
static int start_totals(const WarpEpilogue *epilogue, Point origin)
{
    Emitter *e = epilogue->e;
    if (!epilogue->has_totals)
        return 0;
    int words = m_tile_count(epilogue) * warp_totals_words(e);
    bool holds = words <= HELD_PARTIAL_WORDS && words <= epilogue->spare_words;
    ScalarList by_row = inputs_of(e->ctx, epilogue->values, (ScalarList){0}).by_row;
    for (int m_tile = 0; m_tile < m_tile_count(epilogue); m_tile++) {
        Point strip = chunk_origin(epilogue, &(Chunk){origin, .m_tile = m_tile});
        if (holds)
            warp_totals_load(e, strip, epilogue->shape.thread);
        else
            warp_totals_join(e, strip, epilogue->shape.thread, by_row);
    }
    return holds ? words : 0;
}

/* Defines at each point what `values` need of the row totals, besides what only `stops` do. */
static void share_totals(const WarpEpilogue *epilogue, const Chunk *chunk, const Point *points, int count,
                         ScalarList values, ScalarList stops)
{
    if (!epilogue->has_totals)
        return;
    ScalarList by_row = inputs_of(epilogue->e->ctx, values, stops).by_row;
    for (int i = 0; i < count; i++)
        warp_totals_share(epilogue->e, chunk_origin(epilogue, chunk), epilogue->shape.thread, by_row,
                          &points[i]);
}

void warp_epilogue_preload(const WarpEpilogue *epilogue, Point origin)
{
    int words = start_narrow_loads(epilogue, origin, epilogue->spare_words - start_totals(epilogue, origin));
    if (spreads_columns(epilogue))
        words = start_vectors(epilogue, origin, words);
    if (epilogue->staged.count)
        start_wide_loads(epilogue, list_chunks(epilogue, origin), 0, words);
}

/* Each lane asks for one cache line of a row. */
static void prefetch_load(const WarpEpilogue *epilogue, Point origin, int m_tile, Scalar load)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    int line = e->g->target.l2_line_bytes / dtype_bytes(load->dtype),
        columns = layout_columns(&epilogue->shape.layout);
    for (int first = 0; first < columns; first += 2 * line) {
        Mode lanes[MAX_MODES] = {{CHUNK_ROWS, 1, 0}, {2, 0, first + line < columns ? line : 0}};
        Position own = modes_at(ctx, lanes, epilogue->shape.thread);
        Point point =
            tile_point(e, origin, ROLE_ROW, expr_offset(ctx, own.row, m_tile * m_tile_rows(epilogue)), 1);
        point = tile_point(e, point, ROLE_COLUMN, expr_offset(ctx, own.column, first), 1);
        memory_prefetch(e->g, launch_argument(e, load->number),
                        emit_place(e, &point, load->index, load->mask, load->roles));
    }
}

void warp_epilogue_prefetch(const WarpEpilogue *epilogue, Point origin)
{
    Emitter *e = epilogue->e;
    ScalarList loads = inputs_of(e->ctx, epilogue->values, (ScalarList){0}).loads;
    for (int m_tile = 0; m_tile < m_tile_count(epilogue); m_tile++)
        VEC_EACH (load, loads)
            if (loads_matrix(*load) && index_runs_along(e->ctx, e->kernel, (*load)->index, ROLE_COLUMN))
                prefetch_load(epilogue, origin, m_tile, *load);
}

/* Gives the results their values at the four vectors of the 16 columns from `column` on. */
static void define_step(const WarpEpilogue *epilogue, const Chunk *chunk, const RegTile *acc, int column,
                        Point *points)
{
    Emitter *e = epilogue->e;
    int first = chunk->m_tile * acc->count / m_tile_count(epilogue) +
                (chunk->first + column) / STEP_COLUMNS * VECTOR_WORDS;
    ScalarList loads = inputs_of(e->ctx, epilogue->staged, (ScalarList){0}).loads;
    for (int i = 0; i < VECTOR_WORDS; i++) {
        points[i] = reg_tile_point(e, &epilogue->shape, chunk->warp, first + i);
        VEC_EACH (load, loads)
            if (is_shared(epilogue, chunk->warp, *load))
                warp_columns_share(e, &epilogue->shape, chunk->warp, *load, first + i);
        for (int result = 0; result < epilogue->results.count; result++)
            emit_define(e, &points[i], epilogue->results.items[result],
                        reg_tile_get(e->g, &acc[result], first + i));
    }
    share_totals(epilogue, chunk, points, VECTOR_WORDS,
                 epilogue->staged.count ? epilogue->staged : epilogue->values, (ScalarList){0});
}

static SharedPlace staged_place(const WarpEpilogue *epilogue, Expr position)
{
    Emitter *e = epilogue->e;
    Expr length = expr_int(e->ctx, STAGING.length);
    return shared_tile_place(e, &STAGING, epilogue->staging, ROLE_ROW, expr_div(e->ctx, position, length),
                             expr_mod(e->ctx, position, length));
}

/* Stages a thread's four words of the 16 columns from `column` on, `offset` bytes into the staging. For
 * stmatrix, each lane names a line of 8 columns. Without it, each lane stores its own pairs. */
static void stage_step(const WarpEpilogue *epilogue, const Chunk *chunk, int column, int offset,
                       const Value *words)
{
    Context *ctx = epilogue->e->ctx;
    Gen *g = epilogue->e->g;
    if (g->target.has_stmatrix) {
        Mode lines[MAX_MODES] = {{CHUNK_ROWS, 0, chunk->columns}, {2, 0, STEP_COLUMNS / 2}};
        Expr start = modes_at(ctx, lines, epilogue->shape.thread).column;
        SharedPlace place = staged_place(epilogue, expr_offset(ctx, start, column));
        gpu_do(g, GPU_STORE_MATRICES,
               VALUES(gen_opi(g, OP_ADD, place.address, place.offset + offset), words[0], words[1], words[2],
                      words[3]));
        return;
    }
    for (int i = 0; i < VECTOR_WORDS; i++) {
        Position own = reg_tile_position(ctx, &epilogue->shape, i);
        Expr start = expr_add(ctx, expr_scale(ctx, own.row, chunk->columns), own.column);
        SharedPlace place = staged_place(epilogue, expr_offset(ctx, start, column));
        place.offset += offset;
        shared_store(g, place, words[i]);
    }
}

static void stage_chunk(const WarpEpilogue *epilogue, const Chunk *chunk, const RegTile *acc)
{
    Emitter *e = epilogue->e;
    Gen *g = e->g;
    for (int column = 0; column < chunk->columns; column += STEP_COLUMNS) {
        Point points[VECTOR_WORDS];
        define_step(epilogue, chunk, acc, column, points);
        for (int number = 0; number < epilogue->staged.count; number++) {
            Scalar staged = epilogue->staged.items[number];
            Value words[VECTOR_WORDS];
            for (int i = 0; i < VECTOR_WORDS; i++)
                words[i] = gen_bitcast(g, gen_splat(g, emit_scalar(e, &points[i], staged), 2), ELEMENT_I32);
            stage_step(epilogue, chunk, column, number * shared_tile_bytes(&STAGING), words);
        }
    }
}

typedef VEC(Point) PointList;

static void read_staged(const WarpEpilogue *epilogue, const Chunk *chunk, PointList *points)
{
    Emitter *e = epilogue->e;
    Gen *g = e->g;
    int count = wide_count(epilogue, chunk);
    gpu_warp_sync(g);
    for (int i = 0; i < count; i++) {
        Point point = wide_point(epilogue, chunk, i);
        SharedPlace place = staged_place(epilogue, wide_position(epilogue, chunk, i));
        VEC_EACH (staged, epilogue->staged) {
            emit_define(e, &point, *staged,
                        shared_load(g, (VectorType){ELEMENT_I16, epilogue->width}, place));
            place.offset += shared_tile_bytes(&STAGING);
        }
        VEC_PUSH(&e->ctx->arena, *points, point);
    }
    gpu_warp_sync(g);
    share_totals(epilogue, chunk, points->items + points->count - count, count, epilogue->values,
                 epilogue->staged);
}

static void read_directly(const WarpEpilogue *epilogue, const Chunk *chunk, const RegTile *acc,
                          PointList *points)
{
    for (int column = 0; column < chunk->columns; column += STEP_COLUMNS) {
        Point step[VECTOR_WORDS];
        define_step(epilogue, chunk, acc, column, step);
        for (int i = 0; i < VECTOR_WORDS; i++)
            VEC_PUSH(&epilogue->e->ctx->arena, *points, step[i]);
    }
}

static void finish_chunks(const WarpEpilogue *epilogue, const Chunk *first, PointList points)
{
    Gen *g = epilogue->e->g;
    ThreadPoints own = {chunk_origin(epilogue, first), points.items, points.count,
                        .row_lanes = layout_row_lanes(g, &epilogue->shape.layout)};
    if (epilogue->staged.count) {
        int partial_columns = warp_epilogue_partial_columns(epilogue);
        own.row_lanes =
            epilogue->only_reduces_rows ? CHUNK_ROWS : (first->columns / epilogue->width - 1) % warp_size(g);
        if (partial_columns && partial_columns < first->columns)
            own.partial_lanes = own.row_lanes & ~(partial_columns / epilogue->width - 1);
    }
    warp_epilogue_finish(epilogue, &own);
}

static void realign_chunk(const WarpEpilogue *epilogue, const Chunk *chunk, const RegTile *acc)
{
    Emitter *e = epilogue->e;
    Realigned part = {e, epilogue->staging, chunk_origin(epilogue, chunk), chunk->columns,
                      epilogue->shape.thread};
    for (int column = 0; column < chunk->columns; column += STEP_COLUMNS) {
        Point points[VECTOR_WORDS];
        define_step(epilogue, chunk, acc, column, points);
        for (int i = 0; i < VECTOR_WORDS; i++) {
            Position at =
                reg_tile_position(e->ctx, &epilogue->shape, column / STEP_COLUMNS * VECTOR_WORDS + i);
            realigned_put(&part, at,
                          gen_splat(e->g, emit_scalar(e, &points[i], epilogue->staged.items[0]), 2));
        }
    }
    realigned_store(&part);
}

static void run_realigned(const WarpEpilogue *epilogue, Point origin, const RegTile *acc)
{
    int all = layout_columns(&epilogue->shape.layout);
    for (int first = 0; first < all; first += REALIGNED_COLUMNS) {
        int columns = all - first < REALIGNED_COLUMNS ? all - first : REALIGNED_COLUMNS;
        for (int m_tile = 0; m_tile < m_tile_count(epilogue); m_tile++)
            realign_chunk(epilogue, &(Chunk){origin, m_tile, first, columns}, acc);
    }
}

void warp_epilogue_run(const WarpEpilogue *epilogue, Point origin, const RegTile *acc)
{
    ASSERT(acc->count == epilogue->shape.count);
    ChunkList chunks = list_chunks(epilogue, origin);
    int words = start_narrow_loads(epilogue, origin, epilogue->spare_words),
        together = chunks_together(epilogue);
    if (epilogue->realigns) {
        run_realigned(epilogue, origin, acc);
        return;
    }
    for (int first = 0; first < chunks.count; first += together) {
        PointList points = {0};
        for (int i = first; i < first + together; i++) {
            const Chunk *chunk = &chunks.items[i];
            if (!epilogue->staged.count) {
                read_directly(epilogue, chunk, acc, &points);
                continue;
            }
            start_wide_loads(epilogue, chunks, i, words);
            stage_chunk(epilogue, chunk, acc);
            words += epilogue->results.count * chunk->columns / COLUMNS_PER_FREED_WORD;
            start_wide_loads(epilogue, chunks, i, words);
            read_staged(epilogue, chunk, &points);
        }
        finish_chunks(epilogue, &chunks.items[first], points);
    }
}
