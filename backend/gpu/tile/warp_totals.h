/* The row totals of a strip of 16 rows, computed by one warp. Two lanes share each row.
 *
 *   each lane loads every other vector of its row's partials, and combines them
 *   the two lanes exchange their sums, and compute all that depends on the totals and the row alone
 *   a shuffle brings those values to each lane that needs them
 *
 * `strip` is the first point of the strip. All lanes call each function, and no work is emitted twice. */
#ifndef TG_BACKEND_GPU_TILE_WARP_TOTALS_H
#define TG_BACKEND_GPU_TILE_WARP_TOTALS_H

#include "backend/gpu/tile/layout.h"

/* Whether `s` is a row total, or is the same for a whole row and made from one. */
bool scalar_follows_totals(Context *ctx, Scalar s);

/* Counts the registers that a lane's loads for one strip take. */
int warp_totals_words(Emitter *e);

/* Starts those loads. */
void warp_totals_load(Emitter *e, Point strip, Expr lane);

/* Computes `values`, which follow the totals, for the lane's own row. */
void warp_totals_join(Emitter *e, Point strip, Expr lane, ScalarList values);

/* Defines them at a point of the strip. */
void warp_totals_share(Emitter *e, Point strip, Expr lane, ScalarList values, const Point *point);

/* These serve any other layout in which `lanes` neighbours share a row. The first starts the loads, and the
 * second defines the totals. */
void row_totals_load(Emitter *e, Point row, Expr lane, int lanes);
void row_totals_define(Emitter *e, Point row, Expr lane, int lanes);

#endif
