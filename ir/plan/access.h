/* What an index says about how memory can be read. The layout pass makes these true where it can, and the
 * back end relies on the same answers. */
#ifndef TG_IR_PLAN_ACCESS_H
#define TG_IR_PLAN_ACCESS_H

#include "ir/plan/plan.h"

enum { SLOT_ELEMENT = ROLE_COUNT, SLOT_VECTOR };

/* Where the elements of a vector lie in memory. */
typedef enum {
    ACCESS_UNIFORM,    /* All are the same element. */
    ACCESS_ALIGNED,    /* They are neighbours that start at a multiple of their number. */
    ACCESS_CONTIGUOUS, /* They are neighbours. */
    ACCESS_SCATTERED
} Access;

/* Classifies an index in which the variable of SLOT_ELEMENT counts to `width`. `first` receives the index of
 * the vector's first element. */
Access access_of_vector(Context *ctx, Expr index, int width, Expr *first);

/* Classifies `index` over `width` neighbouring values of `var` that start at a multiple of `width`. `mask`
 * may be NULL. */
Access access_along(Context *ctx, Expr index, Expr mask, Expr var, int width);

/* Whether neighbours in memory lie along `role`. */
bool index_runs_along(Context *ctx, const Kernel *kernel, Expr index, Role role);

/* Replaces the variable of `role` in `index`. A value computed from the role then depends on `by`. */
Expr index_replace(Context *ctx, Expr index, Role role, Expr by);

/* The roles that the loaded values in an index depend on, as bits. */
uint64_t index_value_roles(Expr index);

enum { MAX_BATCH_AXES = 3, MATRIX_ALIGNMENT_BYTES = 16 };

/* A matrix as TMA wants it: one axis is contiguous, and every other stride is aligned. The batch axes choose
 * the matrix. The index of each depends on the batch role, on values loaded at run time, or on both, and a
 * value brings its check with it. */
typedef struct {
    bool is_transposed; /* the outer variable is the contiguous one */
    Expr start, pitch;  /* in elements */
    int64_t
        page_lines; /* unless 0, the batch axes choose a page of this many lines, and not a whole matrix */
    int batch_axes;
    Expr batch_index[MAX_BATCH_AXES], batch_stride[MAX_BATCH_AXES];
} MatrixView;

/* Whether `s` is a plain load of such a matrix. `outer` and `k` are variables, or 0. */
bool matrix_view(Context *ctx, Scalar s, Expr outer, Expr k, MatrixView *view);

/* Whether `s` depends on the variable `across` only through its quotient by `lines`. */
bool scalar_is_same_over(Scalar s, Expr across, int64_t lines);

/* Whether `s` is a load from a paged matrix, as a paged KV cache holds keys. `along` is contiguous, and each
 * page has a fixed number of lines of `across`. The caller sets `is_transposed`. */
bool paged_view(Context *ctx, Scalar s, Expr across, Expr along, MatrixView *view);

/* If `s` is a load that aligned vectors along `k` can make, or that and zero outside its mask, returns the
 * load. A loaded value in its index may depend on the batch and the key, or pick whole rows along `k`. */
Scalar matrix_gather(Context *ctx, Scalar s, Expr k);

#endif
