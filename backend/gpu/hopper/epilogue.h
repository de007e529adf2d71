/* From a warp's accumulators to the kernel's stores.
 *
 * The tensor cores leave a thread two neighbours of a row. So the scalars are computed in that layout up to a
 * 16-bit value, which the warp turns through shared memory; the rest, and the stores, then go 16 bytes wide.
 */
#ifndef TG_BACKEND_GPU_HOPPER_EPILOGUE_H
#define TG_BACKEND_GPU_HOPPER_EPILOGUE_H

#include "backend/emit/emit.h"
#include "backend/gpu/hopper/operations.h"

typedef struct {
    Emitter *e;
    ScalarList results; /* the collective scalars that fragments hold */
    ScalarList turned;  /* none, if the stores are made straight from the accumulators */
    int width;          /* of the stores after the turn */
    int spare_words;    /* registers that loads may hold before they are needed */
    Value staging;      /* this warp's */
} Epilogue;

/* 16 rows, and as many columns as a multiple of 16. */
typedef struct Patch {
    Point batch;
    Expr row, column;
    int columns;
    Expr lane;                /* of this thread in its warp */
    const struct Patch *next; /* the one that the warp stores right after it, or NULL */
} Patch;

Epilogue epilogue_plan(Context *ctx, const Kernel *kernel, ScalarList results);
int epilogue_shared_bytes(const Epilogue *epilogue, int warps);
void epilogue_allocate(Emitter *e, Epilogue *epilogue, int warps, int spare_words);

/* The point of a fragment's pair, whose columns are values of `role`. */
Point patch_pair(Emitter *e, const Patch *patch, Role role, int pair);

/* Starts the first loads, long before the fragments are ready. */
void epilogue_prefetch(const Epilogue *epilogue, const Patch *patch);

/* Brings what the patch will load into the L2 cache. */
void epilogue_warm(const Epilogue *epilogue, const Patch *patch);

/* `fragments` is parallel to the results. */
void epilogue_run(const Epilogue *epilogue, const Patch *patch, const Fragment *fragments);

#endif
