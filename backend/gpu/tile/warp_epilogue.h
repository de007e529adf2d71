/* The epilogue of one warp, from the accumulators of its MMAs to the kernel's stores. It meets no other
 * warp, so the rest of the block can go on multiplying.
 *
 *   for each chunk of 16 rows and up to 64 columns:
 *       in the accumulators' layout, compute up to a 16-bit value, and stage that in shared memory by
 * stmatrix read it back 16 bytes wide, compute the rest, reduce any row or column partials, and store */
#ifndef TG_BACKEND_GPU_TILE_WARP_EPILOGUE_H
#define TG_BACKEND_GPU_TILE_WARP_EPILOGUE_H

#include "backend/emit/column_partials.h"
#include "backend/gpu/tile/mma.h"

typedef struct {
    ScalarList results;             /* the root scalars that the accumulators hold */
    ScalarList values;              /* all that are stored, and the loads that say where */
    ScalarList staged;              /* none, if the stores are made straight from the accumulators */
    ScalarList row_partials;        /* the reductions among the values' parts */
    ColumnPartials column_partials; /* which the kernel's generator has taken out of its stores */
    bool has_totals;                /* some of the values' parts are row totals */
    bool only_reduces_rows;         /* so nothing depends on how lanes lie along a row */
    bool realigns;                  /* the stores are made as in realign.h */
    int width;                      /* of the stores after the staging */

    Emitter *e;
    RegTile shape;   /* of each result's accumulators, whose thread is the lane; it has no registers */
    int spare_words; /* registers that loads may hold before they are needed */
    Value staging;   /* this warp's */
} WarpEpilogue;

WarpEpilogue warp_epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results);

/* Has a GEMM with a short K that only stores unaligned rows realign them, which takes more than twice the
 * shared memory. */
void warp_epilogue_try_realigning(Context *ctx, const Kernel *kernel, WarpEpilogue *epilogue);

int warp_epilogue_partial_columns(const WarpEpilogue *epilogue); /* 0 without row partials */
int warp_epilogue_bytes(const WarpEpilogue *epilogue, int warps);
void warp_epilogue_allocate(Emitter *e, WarpEpilogue *epilogue, int warps, int spare_words);

/* Does the same with shared memory that the kernel has no more use for by then. */
void warp_epilogue_place(Emitter *e, WarpEpilogue *epilogue, Value memory, int spare_words);

/* In the rest, `origin` is the first point of the warp's accumulators. */

/* Starts the first loads, long before the accumulators are ready. It also joins any row totals whose loads
 * would take too many registers until then. */
void warp_epilogue_preload(const WarpEpilogue *epilogue, Point origin);

/* Brings the matrices that it will load into the L2 cache. */
void warp_epilogue_prefetch(const WarpEpilogue *epilogue, Point origin);

/* `acc` has a tile for each result. Their registers should be free once they are read. */
void warp_epilogue_run(const WarpEpilogue *epilogue, Point origin, const RegTile *acc);

/* A thread's points of a chunk. Lanes whose numbers differ only in the bits of `row_lanes` have the same
 * rows, and those that differ only in the others have the same columns. */
typedef struct {
    Point origin; /* of the chunk */
    const Point *points;
    int count, row_lanes;
    int partial_lanes; /* those of `row_lanes` that lead to another row partial; a thread has only one a row
                        */
} ThreadPoints;

/* The last step of a chunk, once the results or the staged values are defined at its points. */
void warp_epilogue_finish(const WarpEpilogue *epilogue, const ThreadPoints *own);

#endif
