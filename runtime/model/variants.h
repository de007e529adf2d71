/* A program that was built for several architectures is a chain of variants, the best first. All have the
 * same entries, dims, weights and state, so only what runs kernels needs to know which one a device took. */
#ifndef TG_RUNTIME_MODEL_VARIANTS_H
#define TG_RUNTIME_MODEL_VARIANTS_H

#include "runtime/device.h"

/* Opens the device with the first variant that it can run, which becomes the device's `program`. */
TgStatus tg_open_best_variant(const TgProgram *program, TgPlace place, TgDevice **device, TgError *error);

/* Gives a message that lists the architectures, such as "sm_90a, sm_80". */
TgError tg_architectures(const TgProgram *program);

#endif
