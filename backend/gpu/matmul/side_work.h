/* Side work: pointwise stores of a matmul kernel that have nothing to do with its tiles. They go over the key
 * role, and the warps that the GEMM's producer leaves idle do them. */
#ifndef TG_BACKEND_GPU_MATMUL_SIDE_WORK_H
#define TG_BACKEND_GPU_MATMUL_SIDE_WORK_H

#include "backend/emit/emit.h"

bool kernel_has_side_work(const Kernel *kernel);

/* Takes the side work out of the lowering's kernel, and gives it as a pointwise kernel with the same
 * arguments, or NULL. */
const Kernel *lowering_take_side_work(Lowering *lowering);

/* Gives the registers that a thread takes for it, beside consumers that hold so many accumulators. */
int side_work_registers(const Kernel *work, int accumulators);

/* In every block, the threads that `thread` counts call it. */
void side_work_run(Emitter *e, const Kernel *work, int registers, Expr thread);

#endif
