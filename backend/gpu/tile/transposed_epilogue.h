/* The epilogue of a warpgroup that has computed the transpose, so that each warp has some columns of all its
 * rows. It stages the same 16-bit values as warp_epilogue.h, and makes no column partials.
 *
 *   during the mainloop, join any row totals, and leave what follows from them in shared memory
 *   for each chunk of 64 rows:
 *       in the accumulators' layout, compute the staged values, and store them transposed by stmatrix
 *       read them back along the rows, compute the rest, and store */
#ifndef TG_BACKEND_GPU_TILE_TRANSPOSED_EPILOGUE_H
#define TG_BACKEND_GPU_TILE_TRANSPOSED_EPILOGUE_H

#include "backend/gpu/tile/warp_epilogue.h"

typedef struct {
    WarpEpilogue plan;
    ScalarList by_row; /* the last scalars that follow row totals */
    int rows, columns; /* of a warpgroup */

    Emitter *e;
    Expr thread;            /* in the warpgroup */
    Value staging, barrier; /* the warpgroup's own */
} TransposedEpilogue;

/* Fills in the first two fields and the columns. Returns false if the kernel's stores don't allow it. */
bool transposed_epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results, int columns,
                              TransposedEpilogue *epilogue);

/* Gives the shared memory that one warpgroup needs. */
int transposed_epilogue_bytes(const TransposedEpilogue *epilogue);

/* In the rest, `origin` is the warpgroup's first point. */

/* All its threads call it once for each tile, before the epilogue runs. */
void transposed_epilogue_join_totals(const TransposedEpilogue *epilogue, Point origin);

/* Brings the matrices that it will load into the L2 cache. */
void transposed_epilogue_prefetch(const TransposedEpilogue *epilogue, Point origin);

/* `acc` has a tile for each result. */
void transposed_epilogue_run(const TransposedEpilogue *epilogue, Point origin, const RegTile *acc);

#endif
