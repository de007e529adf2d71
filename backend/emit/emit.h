/* Computes a kernel's scalars at the points that a skeleton visits. One emitter serves every target.
 *
 * A skeleton gives each role an expression over leaves, which stand for its own loop counters and thread
 * numbers, and over the element number within a vector. The emitter puts these into every index and
 * simplifies the result, which shows whether the elements are neighbours and aligned. Nothing is computed
 * twice while it is in scope. */
#ifndef TG_BACKEND_EMIT_EMIT_H
#define TG_BACKEND_EMIT_EMIT_H

#include "backend/emit/apply.h"
#include "backend/emit/launch.h"
#include "ir/plan/access.h"

typedef struct {
    Expr at[ROLE_COUNT];
    /* This tells whether at[role] lies inside the role's extent: NULL, one condition, or one for each
     * element. Where it does not, what depends on the role touches no memory, raises no check and has any
     * value. */
    Value inside[ROLE_COUNT];
    Value guard; /* acts like `inside`, but on all scalars whatever their roles */
    int width;
} Point;

/* Gives the point of one element that has every role at 0. */
Point point_origin(Emitter *e);

/* Gives the point with `role` at `at`. */
Point point_at(Point point, Role role, Expr at, Value inside);

/* Gives a vector of `width` points with `role` at first, first + 1, ... Only one role may vary in a
 * vector. */
Point point_along(Emitter *e, Point point, Role role, Expr first, int width, Value inside);

/* Makes a leaf, which stands for an integer that lies in [0, extent) wherever the point is inside. For a
 * vector to be seen as aligned, make the leaf count vectors, and scale it. */
Expr emit_leaf(Emitter *e, Value value, Expr extent);

/* Computes an expression over dims, leaves and the element number, as an i32 if its range allows, else an
 * i64. */
Value emit_index(Emitter *e, Expr index);
Value emit_condition(Emitter *e, Expr condition); /* NULL if it always holds */

/* Tells whether `value` is below `limit`, or gives NULL if `bound` proves that it is. `bound` is NULL, or a
 * size that `value` is always below. */
Value emit_below(Emitter *e, Value value, Expr bound, Expr limit);

/* Rewrites an index of the kernel, which is over its roles, as one over leaves. */
Expr emit_substitute(Emitter *e, const Point *point, Expr index);

/* Gives a vector, or one value if all the elements would be equal. See apply.h for how each type is held. */
Value emit_scalar(Emitter *e, const Point *point, Scalar s);

/* Sets the value of a scalar that the skeleton computes: a root (a matmul, reduction, scan, sort or
 * attention), or any other that it has at hand. */
void emit_define(Emitter *e, const Point *point, Scalar s, Value value);

/* Tells whether `s` has been computed or defined at the point, in a scope that is still open. */
bool emit_is_known(Emitter *e, const Point *point, Scalar s);

/* Computes now, before a loop, every part of `s` that depends on no role but `roles` and on no root. */
void emit_invariants(Emitter *e, const Point *point, Scalar s, uint64_t roles);

/* Makes now, at each point, the loads of `s` that depend on no data, or only those of weights. Loads keep
 * their order, so this starts them all before any is needed. */
void emit_loads(Emitter *e, const Point *points, int count, Scalar s, bool only_constants);

/* Tells whether `mask` holds and the point is inside for each of `roles`. It gives NULL if that is always
 * so. */
Value emit_is_on(Emitter *e, const Point *point, Expr mask, uint64_t roles);

/* Tells where the elements of a load or a store lie, and which of them are on. */
Place emit_place(Emitter *e, const Point *point, Expr index, Expr mask, uint64_t roles);

/* Prefetches into L2 the first element of each load in `s` that depends on all of `roles` and on no data. The
 * call may precede gpu_grid_dependency_wait. On the CPU the point may lie anywhere. */
void emit_prefetch(Emitter *e, const Point *point, Scalar s, uint64_t roles);

typedef enum { STORES_BY_POINT, STORES_BY_ROW } StoreSet;

/* Computes the values of the stores at all the points, and then makes the stores. */
void emit_stores(Emitter *e, const Point *points, int count, StoreSet set);

/* Tells whether `s` depends on a root, or is one. */
bool scalar_uses_root(Context *ctx, Scalar s);

#endif
