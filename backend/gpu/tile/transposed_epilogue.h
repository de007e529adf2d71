/* The epilogue of a warpgroup that has computed the transpose, so that each warp has some columns of all its
 * rows. It stages the same 16-bit values as warp_epilogue.h, and has no partials or totals.
 *
 *   for each chunk of 64 rows:
 *       in the accumulators' layout, compute the staged values, and store them transposed by stmatrix
 *       read them back along the rows, compute the rest, and store */
#ifndef TG_BACKEND_GPU_TILE_TRANSPOSED_EPILOGUE_H
#define TG_BACKEND_GPU_TILE_TRANSPOSED_EPILOGUE_H

#include "backend/gpu/tile/warp_epilogue.h"

typedef struct {
    WarpEpilogue plan; /* it must have staged values */
    int rows, columns; /* of a warpgroup */

    Emitter *e;
    Expr thread;            /* in the warpgroup */
    Value staging, barrier; /* the warpgroup's own */
} TransposedEpilogue;

/* Gives the shared memory that one warpgroup needs. */
int transposed_epilogue_bytes(const TransposedEpilogue *epilogue);

/* In these two, `origin` is the warpgroup's first point. The first brings the matrices that the second will
 * load into the L2 cache. `acc` has a tile for each result. */
void transposed_epilogue_prefetch(const TransposedEpilogue *epilogue, Point origin);
void transposed_epilogue_run(const TransposedEpilogue *epilogue, Point origin, const RegTile *acc);

#endif
