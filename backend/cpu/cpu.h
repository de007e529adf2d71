/* Kernels for the CPU. */
#ifndef TG_BACKEND_CPU_CPU_H
#define TG_BACKEND_CPU_CPU_H

#include "backend/emit/launch.h"

/* Adds the launches that compute the kernel. */
void cpu_lower(Lowering *lowering);

#endif
