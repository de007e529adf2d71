/* Pointwise kernels with a large transposed operand. A block reads a tile of it down the columns, and passes
 * it through shared memory to threads that lie along the rows, so each access of a warp is a long run of
 * memory. */
#ifndef TG_BACKEND_GPU_TRANSPOSE_H
#define TG_BACKEND_GPU_TRANSPOSE_H

#include "backend/emit/launch.h"

/* Returns false, and adds nothing, if there is no such operand. */
bool gpu_transpose(Lowering *lowering);

#endif
