/* The steps of an epilogue, each for the columns of a patch that are turned together. */
#ifndef TG_BACKEND_GPU_HOPPER_EPILOGUE_CHUNK_H
#define TG_BACKEND_GPU_HOPPER_EPILOGUE_CHUNK_H

#include "backend/gpu/hopper/epilogue.h"
#include "backend/gpu/hopper/tile.h"

enum {
    STAGING_BYTES = WARP_ROWS * PANEL_ROW_BYTES, /* for each turned value */
    MATRIX_SIDE = 8,
    QUAD = 4 /* lanes that share a row, and pairs in 16 columns */
};

typedef struct {
    const Patch *patch;
    int first, columns; /* at most 64, and a power of two */
} Chunk;

/* A thread's points of a chunk. Lanes whose numbers differ only in the bits of `row_lanes` have the same
 * rows, and those that differ only in the others have the same columns. */
typedef struct {
    Chunk chunk;
    const Point *points;
    int count, row_lanes;
} Spread;

static inline bool is_full_load(Scalar s)
{
    const uint64_t both = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN);
    return s->kind == SCALAR_LOAD && (s->roles & both) == both;
}

/* The loads at known places that `values` need, besides those that `stops` do. */
ScalarList loads_of(Context *ctx, ScalarList values, ScalarList stops);

Point patch_point(Emitter *e, const Patch *patch, Role role, Expr row, Expr column, int width);

/* Gives the results their values at the four pairs of 16 columns. */
void define_pairs(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments, int column,
                  Point *points);

/* A thread's points after the turn. */
int chunk_point_count(const Epilogue *epilogue, Chunk chunk);
Point chunk_point(const Epilogue *epilogue, Chunk chunk, int number);

/* The loads after the turn, as far as they fit into `words` registers. Takes what they all need from those.
 */
ScalarList chunk_early_loads(const Epilogue *epilogue, Chunk chunk, int *words);

/* The warp must meet between the two. */
void chunk_stage(const Epilogue *epilogue, Chunk chunk, const Fragment *fragments);
void chunk_store(const Epilogue *epilogue, Chunk chunk);

/* The results, or the turned values, are defined at the points. */
void spread_finish(const Epilogue *epilogue, const Spread *spread);

#endif
