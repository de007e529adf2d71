/* From the numbers of blocks and threads to points, for kernels that cover their domain with whole tiles. */
#ifndef TG_BACKEND_GPU_GENERAL_GRID_H
#define TG_BACKEND_GPU_GENERAL_GRID_H

#include "backend/emit/emit.h"
#include "backend/gpu/device.h"

/* Removes the digit that varies fastest from `*number`, and returns it. */
Value take_digit(Emitter *e, Value *number, Expr base);
Value take_fixed_digit(Gen *g, Value *number, int base);

Expr tile_count(Context *ctx, const Kernel *kernel, Role role, int size);

/* The first position of a tile, in an integer that is wide enough for the role. */
Value tile_start(Emitter *e, Role role, Value tile, int size);

/* The largest power of 2, up to `most`, that divides the role's extent. */
int dividing_width(const Kernel *kernel, Role role, int most);

/* `width` positions from `first + offset`. The width divides both. */
typedef struct {
    Value first;
    int offset, width;
    int tile; /* no position lies past a multiple of this that covers the extent; 0 if that is unknown */
} Span;

Point point_in_span(Emitter *e, Point point, Role role, Span span);

#endif
