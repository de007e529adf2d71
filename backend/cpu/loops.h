/* How a CPU kernel shares its domain among blocks, and walks through it in vectors. */
#ifndef TG_BACKEND_CPU_LOOPS_H
#define TG_BACKEND_CPU_LOOPS_H

#include "backend/emit/emit.h"

/* About how many points make a block worth handing to another thread. */
enum { BLOCK_POINTS = 8192 };

/* A shorter run is better gathered than given a vector of its own. */
enum { SHORTEST_RUN = 4 };

typedef struct {
    Value first, end; /* i64s */
} Range;

/* The block's number, from which each role takes one digit. */
typedef struct {
    Value rest;
    Expr blocks;
} Grid;

Grid grid_begin(Emitter *e);

/* Cuts the role into parts of `size`, and gives the block's. The role that is cut first varies fastest. */
Range grid_cut(Emitter *e, Grid *grid, Role role, Expr size);
Range range_whole(Emitter *e, Role role);

/* How many items of `points` each fill a block, as a multiple of `unit`. */
Expr items_per_block(Context *ctx, Expr points, int unit);

/* The lanes of `registers` vectors of f32, or the fewest that hold the role. */
int vector_width(const Lowering *lowering, Role role, int registers);

/* A loop over the whole vectors of a range, and then the partial one. The range starts at a multiple of the
 * width, and ends at one or at the role's extent. */
typedef struct {
    Point point;
    Value position; /* of the first lane */
    bool is_open, is_partial;
    Emitter *e;
    Point outer;
    Role role;
    Range range;
    int width;
} Walk;

Walk walk_begin(Emitter *e, Point outer, Role role, Range range, int width);
void walk_next(Walk *walk);

#define WALK(e, walk, outer, role, range, width) \
    for (Walk walk = walk_begin(e, outer, role, range, width); walk.is_open; walk_next(&walk))

/* `point` with the walk's role at one of its lanes. */
Point walk_lane(const Walk *walk, int lane, Point point);

/* Whether a kernel over rows and columns is better with a row in each lane than with a column. */
bool lanes_hold_rows(const Lowering *lowering);

/* Visits the block's share of the rows of every batch, `width` at a time. Returns the number of blocks. */
Expr walk_rows(Emitter *e, int width, void (*visit)(Emitter *e, const Point *rows));

#endif
