/* Which matmuls of f32 run on the tensor cores, in TF32 or as BF16x6. */
#ifndef TG_PASSES_LAYOUT_TF32_H
#define TG_PASSES_LAYOUT_TF32_H

#include "ir/graph/graph.h"
#include "ir/target/target.h"

/* As in PyTorch, the operator that the user called decides which setting for TF32 applies to a matmul. A pass
 * that rebuilds one must therefore keep its place in the source. */
MatmulUse matmul_use(const Node *matmul);

/* Whether the matmul runs on wgmma in TF32, provided that both its operands lie K-major. */
bool matmul_takes_tf32_wgmma(const Target *target, const Node *matmul);

/* Whether the matmul runs on wgmma at the full precision of f32, provided that its operands lie in memory. */
bool matmul_takes_bf16x6(Context *ctx, const Target *target, const Node *matmul);

#endif
