/* Operands that each lane computes for itself, straight into registers. An MMA does not care which k lies in
 * which lane if its two operands agree, so a lane can take a run of neighbours along K, which is one load. */
#ifndef TG_BACKEND_GPU_TILE_DIRECT_H
#define TG_BACKEND_GPU_TILE_DIRECT_H

#include "backend/gpu/tile/layout.h"

enum { QUAD = 4 }; /* the lanes of mma.sync that share a row */

/* Computes `count` elements along K from `first`, in vectors of up to `width`, and gives them as words. It
 * has zeros past the end of K. */
Value direct_run(Emitter *e, Scalar operand, Point point, Expr first, int count, int width);

/* Gives mma.sync's A for the MMA of that number, from a lane's runs in its two rows. */
Value direct_fragment(Gen *g, Value upper, Value lower, int number);

/* Whether `s` may be computed before the grid dependency wait. */
bool reads_only_constants(Context *ctx, const Kernel *kernel, Scalar s);

#endif
