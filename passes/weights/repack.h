/* Tensors that come quantized. A prim.dequantize marks them, and promises that
 *
 *   - its codes and zeros are numbers of its format: "int4" from 0 to 15, "int8", "f8e4m3", "f8e5m2" or
 *     "f4e2m1";
 *   - its scales are numbers of its scale type;
 *   - scales and zeros change only at multiples of its group along the last axis, and of its height along
 *     the axis before.
 *
 * Its `sums` say what a matmul of two tensors of 8-bit floats may do: "exact" keeps it off the fp8 tensor
 * cores, "promoted" allows them, and "fast" even without promotion. The stricter of the two counts. */
#ifndef TG_PASSES_WEIGHTS_REPACK_H
#define TG_PASSES_WEIGHTS_REPACK_H

#include "ir/target/target.h"
#include "passes/util/rewrite.h"

typedef enum { CODES, ZEROS, SCALES, FORMAT, GROUP, SCALE_TYPE, HEIGHT, SUMS } DequantizeArgument;

/* NULL unless the tensor is made of such nodes that are alike, and `axis` is their last, whole. Gives one. */
const Node *find_dequantize(const Tensor *tensor, int axis);

/* Whether the two can be stored as one matrix, or are both NULL. */
bool dequantize_alike(const Node *a, const Node *b);

/* Gives the type of its codes, or DTYPE_F32 for a format that is none of bytes. */
DType dequantize_byte_type(const Node *node);

/* Does to one operand of each such node, as `dtype`, what `old` does to their results. */
Tensor *dequantize_part(Rewriter *r, const Tensor *old, DequantizeArgument part, DType dtype);

/* Gives the old matmul's result from the codes of both its operands, or NULL if the fp8 tensor cores can't.
 */
Tensor *matmul_of_fp8(Rewriter *r, const Target *target, const Node *matmul);

#endif
