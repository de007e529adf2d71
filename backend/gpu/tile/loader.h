/* Fills the stages of a multistage pipeline, in which the same threads load and multiply. Each source comes
 * by TMA, which one thread drives, or from all the threads. Iterations count from 0, and those past the last
 * load nothing, so that a mainloop needs neither a tail nor, with cp.async, a branch. */
#ifndef TG_BACKEND_GPU_TILE_LOADER_H
#define TG_BACKEND_GPU_TILE_LOADER_H

#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/source.h"

typedef struct {
    Emitter *e;
    const TileSource *sources;
    int source_count;
    Pipeline pipeline;
    int tma_bytes; /* of a stage */
    Expr thread;
    Value iterations; /* which the kernel sets before it loads */
} Loader;

/* Changes the source to TMA where that makes the same tile, and can serve all the kernel's sizes. */
void loader_prefer_tma(const Lowering *lowering, TileSource *source, Role outer, Role k);

/* Every thread calls it. The sources have been placed in a stage, and `memory` is aligned for a swizzle. */
Loader loader_start(Emitter *e, TileSource *sources, int count, int stages, int stage_bytes, Value memory);

/* Starts to load the iteration's weights, its inputs or both (LOAD_WEIGHTS, LOAD_INPUTS). The weights come
 * first. Iteration i goes into stage i % stages. */
void loader_fill(const Loader *loader, Value iteration, Value stage, Point origin, int which);

/* Waits for an iteration, after which `in_flight` later ones have got their inputs. It is a barrier too, so
 * every warp is then done with what it has read. */
void loader_wait(const Loader *loader, Value iteration, int in_flight);

/* Once every iteration has been waited for, this frees the memory for other uses. */
void loader_drain(const Loader *loader);

#endif
