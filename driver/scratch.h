/* The private folder of one run of the command. It holds only plain files. */
#ifndef TG_DRIVER_SCRATCH_H
#define TG_DRIVER_SCRATCH_H

#include "ir/base/context.h"

/* Makes it, under $TMPDIR. A signal that ends the process removes it first. */
const char *scratch_make(Context *ctx);

/* Does nothing if there is none. */
void scratch_remove(void);

#endif
