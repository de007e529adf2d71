/* Stores the codes and scales of a quantized matrix of [outputs, inputs] as the target's kernels read them.
 *
 * The way there depends on weights alone, and so is hoisted. What is stored is sealed, so the way back is
 * not: it becomes the right operand of a matmul, and never reaches memory. */
#ifndef TG_PASSES_WEIGHTS_CODES_H
#define TG_PASSES_WEIGHTS_CODES_H

#include "ir/graph/build.h"
#include "ir/target/quantized_layout.h"
#include "ir/target/target.h"

/* Each of these gives its operand again, as it is read from a derived weight. Nibbles are i16s below 16, and
 * lie row by row on every target. Bytes are i8 or f8e4m3. */
Tensor *sealed(Graph *graph, Tensor *x);
Tensor *stored_nibbles(Graph *graph, Tensor *codes);
Tensor *stored_f4(Graph *graph, Tensor *codes); /* the f32 values of e2m1s, which also lie row by row */
Tensor *stored_bytes(Graph *graph, const Target *target, Tensor *codes);

/* Gives (codes - zero) * scale in f32. The codes are nibbles. The zero and the 16-bit scale are
 * [outputs, groups, 1], and a group has 32, 64 or 128 inputs. */
Tensor *stored_int4(Graph *graph, const Target *target, Tensor *codes, Tensor *scale, Tensor *zero);

/* Does the same for codes and zeros of i8, in groups of 32 or 64. */
Tensor *stored_int8(Graph *graph, const Target *target, Tensor *codes, Tensor *scale, Tensor *zero);

/* Gives codes * scale in f32. The codes are the f32 values of e2m1s, and each 32 have a scale of f8e8m0. */
Tensor *stored_mxfp4(Graph *graph, const Target *target, Tensor *codes, Tensor *scale);

/* Gives codes * scale in f32. The codes are bytes. The f32 scale is [outputs, groups, 1], and a group has 32
 * or 64 inputs. */
Tensor *stored_scaled_bytes(Graph *graph, const Target *target, Tensor *codes, Tensor *scale);

/* The quantized kernels read the NaN of f8e4m3 as a number. This moves it into the f32 scale of its group,
 * which is [outputs, groups, 1]. */
Tensor *scale_with_nans(Graph *graph, Tensor *codes, Tensor *scale);

/* Reorders each 64 columns, so that a matrix of bytes that lies row by row is in spans, as the quantized GEMV
 * wants it. The input must be reordered too. */
Tensor *in_span_order(Graph *graph, Tensor *x);

/* Gives stored_scaled_bytes for codes that are stored already. */
Tensor *times_stored_scales(Graph *graph, const Target *target, Tensor *codes, Tensor *scale);

/* Gives a @ transposed(dequantized) in f32. `group` is that of stored_int4, or else int4_group of the inputs.
 */
Tensor *matmul_with_stored(Graph *graph, const Target *target, Tensor *a, Tensor *dequantized, int group);

/* The last axis stays, with a size of 1. */
Tensor *reduce_last(Graph *graph, Prim prim, Tensor *x);
Tensor *bitcast_to(Graph *graph, Tensor *x, DType dtype);

#endif
