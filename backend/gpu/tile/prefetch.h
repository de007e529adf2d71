/* Prefetches the weights of a later kernel into the L2 cache, as Kernel.prefetched_bytes asks. */
#ifndef TG_BACKEND_GPU_TILE_PREFETCH_H
#define TG_BACKEND_GPU_TILE_PREFETCH_H

#include "backend/gpu/intrinsics.h"

/* One thread of each block calls it, and asks for the block's share of each buffer. */
void prefetch_later_weights(Emitter *e);

#endif
