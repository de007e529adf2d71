/* What the two GEMMs of quantized weights share. Both compute the transpose. With two matmuls, each has half
 * of a warp's weight tile, and so one of a thread's two rows of the accumulators. */
#ifndef TG_BACKEND_GPU_MATMUL_QUANTIZED_H
#define TG_BACKEND_GPU_MATMUL_QUANTIZED_H

#include "backend/gpu/tile/dequantize.h"

/* `weights` has one for each of `count` matmuls, and `origin` is that of the accumulators' layout. */
WeightTile quantized_weight_tile(Emitter *e, const RegTile *acc, const QuantizedWeights *weights, int count,
                                 Point origin);

/* Gives one matmul's share of the accumulators. */
RegTile quantized_acc_of(Gen *g, const RegTile *acc, ScalarList matmuls, int matmul);

/* Gives `spans`, or 0 if the batch has nothing to add. */
Value quantized_spans_of(Emitter *e, const Point *origin, Value spans);

/* The rest is the persistent kernel of quantized_sm90.c. */

typedef struct {
    int rows, consumers;
} PersistentShape;

/* Whether the target, the input and the epilogue allow it. It also needs kernel_counts_fit. */
bool persistent_takes(const Lowering *lowering, const QuantizedWeights *weights);

/* The shape has no rows if there is too little work for a kernel that does not split K. */
PersistentShape persistent_shape(const Lowering *lowering, int matmuls, int64_t rows);

void persistent_lower(Lowering *lowering, const QuantizedWeights *weights, bool depends_on_data,
                      PersistentShape shape, Expr applies);

#endif
