/* The limits of the kernel of prim.recur, which keeps all its weights in the registers and the shared memory
 * of one cluster. */
#ifndef TG_IR_PLAN_RECURRENCE_H
#define TG_IR_PLAN_RECURRENCE_H

#include "ir/graph/dtype.h"
#include "ir/target/target.h"

enum {
    RECURRENCE_WARP_UNITS = 8,   /* the columns of the state that a warp computes */
    RECURRENCE_SLICE_BYTES = 64, /* of K, of which each of four lanes takes a vector */
    RECURRENCE_MOST_CELLS = 2    /* the elements of a state that a thread computes */
};

typedef struct {
    DType dtype; /* of the weights */
    int64_t units, gates;
} RecurrenceProblem;

typedef struct {
    int cluster, warps;             /* blocks, and the warps of each */
    int rows;                       /* of the batch, for one cluster */
    int slices;                     /* that cover K */
    int pieces, shared_pieces;      /* the vectors of weights that a thread has, and those in shared memory */
    int vector_pitch, buffer_bytes; /* of the state in shared memory */
    int state_bytes;                /* of one copy of the cluster's rows of the state */
} RecurrenceShape;

/* Returns false if the weights do not fit, or the target or their type rule the kernel out. */
bool recurrence_shape(const Target *target, RecurrenceProblem problem, RecurrenceShape *shape);

/* Whether a step for so many rows is likely to be faster than a GEMM and a pointwise kernel in a loop. Each
 * cluster reads all the weights for its few rows, which a large batch makes dear. */
bool recurrence_pays(const Target *target, RecurrenceProblem problem, int64_t rows);

#endif
