/* What the two sides of the matmul kernel share: a producer that fetches tiles, and consumers that multiply.
 */
#ifndef TG_BACKEND_GPU_HOPPER_MATMUL_H
#define TG_BACKEND_GPU_HOPPER_MATMUL_H

#include "backend/gpu/hopper/epilogue.h"
#include "backend/gpu/hopper/mailbox.h"
#include "backend/gpu/hopper/matmul_shape.h"
#include "backend/gpu/hopper/ring.h"
#include "backend/gpu/hopper/tile.h"

enum { MAX_PRODUCTS = 2 };

typedef struct {
    Scalar scalar;
    Tile tile;
    bool is_gathered; /* by the producer's threads, since the copy engine can't describe it */
    int offset;       /* in a stage */
} MatmulOperand;

typedef struct {
    Emitter *e;
    MatmulShape shape;
    ScalarList products;
    MatmulOperand operands[2 * MAX_PRODUCTS];
    int operand_count;
    bool gathers;
    Epilogue epilogue;
    Ring ring;
    Value exchange; /* where the sums of a split tile arrive */
    Mailbox mailbox;
    /* A job is a tile or, in a pair of blocks, one for each. Clusters take them in turn. */
    Expr row_jobs, column_jobs, jobs;
    Value first_job, job_stride;
    Value first_step, steps; /* of 64 along the depth, for this block */
} Matmul;

typedef struct {
    Point batch;
    Expr row, column;
} TilePlace;

TilePlace matmul_place(const Matmul *m, Value job);

void matmul_produce(const Matmul *m);
void matmul_consume(const Matmul *m, Value warp);

#endif
