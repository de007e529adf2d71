/* The epilogue of a whole block. The accumulators pass through shared memory, so the stores are coalesced
 * whichever thread computed what, and any splits of K are added on the way. */
#ifndef TG_BACKEND_GPU_TILE_BLOCK_EPILOGUE_H
#define TG_BACKEND_GPU_TILE_BLOCK_EPILOGUE_H

#include "backend/gpu/tile/layout.h"
#include "backend/gpu/tile/split_k.h"

typedef struct {
    ScalarList results; /* the root scalars */
    SharedTile tile;    /* of one split of one result */
    int result_bytes;   /* from one result to the next, within a part */
    int max_width;      /* of a thread's stores */
    SplitK parts;
} BlockEpilogue;

/* Whether a matmul's epilogue makes row partials or joins them. A tile must then have the columns of a
 * partial, and a vector for each thread. */
bool block_epilogue_works_on_rows(Context *ctx, const Kernel *kernel);

/* The tile for accumulators, whose lines run along the role that the kernel's stores favour. */
SharedTile block_epilogue_tile(const Lowering *lowering, DType dtype, const int *sizes);

/* Makes the stores, once the parts have arrived. Each block of a cluster takes some lines, by its `split`. */
void block_epilogue_run(const BlockEpilogue *epilogue, Point origin, Expr thread, Value split);

#endif
