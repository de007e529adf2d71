/* A vector that runs along a warp's columns, such as its scales, kept through the mainloop in an eighth
 * of the registers that the accumulators' layout would take.
 *
 *   each lane loads one pair of every 64 columns
 *   a shuffle brings a pair to each lane that needs it
 *
 * `origin` is the first point of the warp's accumulators, and `shape` their layout. All lanes call these. */
#ifndef TG_BACKEND_GPU_TILE_WARP_COLUMNS_H
#define TG_BACKEND_GPU_TILE_WARP_COLUMNS_H

#include "backend/gpu/tile/layout.h"

/* Counts the registers that a lane's share of the load takes. */
int warp_columns_words(Gen *g, const RegTile *shape, Scalar load);

void warp_columns_load(Emitter *e, const RegTile *shape, Point origin, Scalar load);
bool warp_columns_are_loaded(Emitter *e, const RegTile *shape, Point origin, Scalar load);

/* Defines what was so loaded at a vector of the accumulators. */
void warp_columns_share(Emitter *e, const RegTile *shape, Point origin, Scalar load, int vector);

#endif
