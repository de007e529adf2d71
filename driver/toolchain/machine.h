/* What this machine has: a processor, perhaps a GPU, perhaps the CUDA Toolkit. */
#ifndef TG_DRIVER_TOOLCHAIN_MACHINE_H
#define TG_DRIVER_TOOLCHAIN_MACHINE_H

#include "driver/options.h"
#include "ir/base/context.h"
#include "ir/target/target.h"

/* Fills in what the user left open. For WANT_AUTO it says on standard error what it took. `arch` may be NULL.
 */
Target machine_target(Context *ctx, WantedTarget wanted, const char *arch);

bool machine_has_gpu(void); /* one that tgc can build for */
bool machine_has_ptxas(Context *ctx);

/* Whether it has a toolkit, and no GPU that is too old. */
bool machine_suits_cuda(Context *ctx);

/* Each tool's function returns its path, or fails with what to install. */
const char *machine_ptxas(Context *ctx);
const char *machine_nvcc(Context *ctx);
const char *machine_libdevice(Context *ctx);

#endif
