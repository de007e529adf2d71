/* Gathers a convolution's patches transposed, as the gradient of its filters needs them. */
#ifndef TG_BACKEND_GPU_TILE_PATCHES_H
#define TG_BACKEND_GPU_TILE_PATCHES_H

#include "backend/gpu/tile/source.h"

/* This is source_load_by_threads for a gathered tile whose lines are pixels along K. A warpgroup calls it. */
void source_gather_pixels(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread);

#endif
