/* The transposition of a short axis, which needs no shared memory. */
#ifndef TG_BACKEND_GPU_MAP_DEINTERLEAVE_H
#define TG_BACKEND_GPU_MAP_DEINTERLEAVE_H

#include "backend/emit/launch.h"

/* Returns false, and adds nothing, unless the pointwise kernel takes apart an array of short structures. */
bool gpu_deinterleave(Lowering *lowering);

#endif
