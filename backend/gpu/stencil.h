/* Reductions over sliding windows. A thread computes a patch of results, and reads each element that their
 * windows share once. */
#ifndef TG_BACKEND_GPU_STENCIL_H
#define TG_BACKEND_GPU_STENCIL_H

#include "backend/emit/launch.h"

/* Returns false, and adds nothing, for any other reduction. */
bool gpu_stencil(Lowering *lowering);

#endif
