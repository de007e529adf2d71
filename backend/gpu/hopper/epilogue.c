#include "backend/gpu/hopper/epilogue_chunk.h"
#include "backend/gpu/vectors.h"

enum {
    CACHE_LINE_BYTES = 128,
    CHUNKS_AHEAD = 2, /* more loads than these in flight get spilled, and are then waited for */
    COLUMNS_PER_FREED_WORD =
        3 /* staged sums free a register for every two, and loads may take most of those */
};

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

static Patch patch_below(Emitter *e, Patch patch, int bands)
{
    patch.row = expr_offset(e->ctx, patch.row, bands * WGMMA_ROWS);
    return patch;
}

/* In the order in which they are stored. The bands take turns, so that what they share is soon done with. */
typedef VEC(Chunk) ChunkList;

static ChunkList list_chunks(const Epilogue *epilogue, const Patch *patch)
{
    Arena *arena = &epilogue->e->ctx->arena;
    Patch *bands = NEW_ARRAY(arena, Patch, epilogue->bands);
    for (int band = 0; band < epilogue->bands; band++)
        bands[band] = patch_below(epilogue->e, *patch, band);
    ChunkList chunks = {0};
    int columns = epilogue->turned.count || epilogue->pieces.count ? PANEL_WIDTH : 2 * MATRIX_SIDE;
    for (int first = 0; first < patch->columns; first += columns) {
        while (columns > patch->columns - first)
            columns /= 2;
        for (int band = 0; band < epilogue->bands; band++)
            VEC_PUSH(arena, chunks, (Chunk){&bands[band], first, columns});
    }
    return chunks;
}

/* Starts the loads after the turn, from the chunk numbered `first` on, as far as `words` registers go. */
static void start_wide_loads(const Epilogue *epilogue, ChunkList chunks, int first, int words)
{
    int end = first + CHUNKS_AHEAD < chunks.count ? first + CHUNKS_AHEAD : chunks.count;
    for (const Chunk *chunk = chunks.items + first; chunk < chunks.items + end; chunk++) {
        ScalarList loads = chunk_early_loads(epilogue, *chunk, &words);
        VEC_EACH (load, loads) {
            for (int i = 0; i < chunk_point_count(epilogue, *chunk); i++) {
                Point point = chunk_point(epilogue, *chunk, i);
                emit_scalar(epilogue->e, &point, *load);
            }
        }
    }
}

/* Starts the loads before the turn that are the same for many elements, such as a bias's. Returns the
 * registers that are left for other loads. */
static int start_narrow_loads(const Epilogue *epilogue, const Patch *patch)
{
    Emitter *e = epilogue->e;
    ScalarList loads = loads_of(e->ctx, epilogue->turned, (ScalarList){0});
    int left = epilogue->spare_words;
    VEC_EACH (load, loads) {
        int words = patch->columns / MATRIX_SIDE * (dtype_bytes((*load)->dtype) + 1) / 2;
        if (is_full_load(*load) || words > left)
            continue;
        left -= words;
        for (int pair = 0; pair < patch->columns / QUAD; pair++) {
            Point point = patch_pair(e, patch, ROLE_COLUMN, pair);
            emit_scalar(e, &point, *load);
        }
    }
    return left;
}

void epilogue_prefetch(const Epilogue *epilogue, const Patch *patch)
{
    int words = start_narrow_loads(epilogue, patch);
    if (epilogue->turned.count)
        start_wide_loads(epilogue, list_chunks(epilogue, patch), 0, words);
}

static void warm_patch(const Epilogue *epilogue, const Patch *patch)
{
    Emitter *e = epilogue->e;
    Context *ctx = e->ctx;
    ScalarList loads = loads_of(ctx, epilogue->values, (ScalarList){0});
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

void epilogue_warm(const Epilogue *epilogue, const Patch *patch)
{
    for (int band = 0; band < epilogue->bands; band++) {
        Patch lower = patch_below(epilogue->e, *patch, band);
        warm_patch(epilogue, &lower);
    }
}

static void store_unturned(const Epilogue *epilogue, Chunk chunk, const Fragment *fragments)
{
    Point points[PANEL_WIDTH / QUAD];
    for (int column = 0; column < chunk.columns; column += 2 * MATRIX_SIDE)
        define_pairs(epilogue, chunk.patch, fragments, chunk.first + column, points + column / QUAD);
    spread_finish(epilogue, &(Spread){chunk, points, chunk.columns / QUAD, QUAD - 1});
}

void epilogue_run(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments)
{
    ChunkList chunks = list_chunks(epilogue, patch);
    int words = start_narrow_loads(epilogue, patch);
    for (int i = 0; i < chunks.count; i++) {
        Chunk chunk = chunks.items[i];
        const Fragment *sums = fragments + i % epilogue->bands * epilogue->results.count;
        if (!epilogue->turned.count) {
            store_unturned(epilogue, chunk, sums);
            continue;
        }
        start_wide_loads(epilogue, chunks, i, words);
        chunk_stage(epilogue, chunk, sums);
        words += epilogue->results.count * chunk.columns / COLUMNS_PER_FREED_WORD;
        start_wide_loads(epilogue, chunks, i, words);
        gpu_warp_sync(epilogue->e->g);
        chunk_store(epilogue, chunk);
    }
}
