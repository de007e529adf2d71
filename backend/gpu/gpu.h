/* Kernels for the GPU. Each function adds the launches that compute the kernel. */
#ifndef TG_BACKEND_GPU_GPU_H
#define TG_BACKEND_GPU_GPU_H

#include "backend/emit/launch.h"

void gpu_lower(Lowering *lowering);

void gpu_pointwise(Lowering *lowering);
void gpu_reduce(Lowering *lowering);
void gpu_column_partials(Lowering *lowering);
void gpu_scan(Lowering *lowering);
void gpu_recurrence(Lowering *lowering);
void gpu_sort(Lowering *lowering);

/* For a large transposed operand, and for sliding windows. Each returns false, and adds nothing, for any
 * other kernel. */
bool gpu_transpose(Lowering *lowering);
bool gpu_stencil(Lowering *lowering);

/* For a pointwise kernel whose result would else depend on timing, in a build where nothing may. */
bool scatter_needs_order(const Lowering *lowering);
void gpu_ordered_scatter(Lowering *lowering);

/* For a scatter whose table is larger than the L2 cache. It returns false, and adds nothing, for any other.
 */
bool gpu_blocked_scatter(Lowering *lowering);

/* For very many rows, with a small K and N. It returns false, and adds nothing, for any other matmul. */
bool gpu_tall_matmul(Lowering *lowering);

/* Each of these returns false, and adds nothing, if the operands or the target don't allow it. The GEMV takes
 * a reduction, and the other a matmul. */
bool gpu_quantized_gemv(Lowering *lowering);
bool gpu_quantized_matmul(Lowering *lowering);

/* The launches of these GEMMs run where `serves` is 1. For the first that must be kernel_takes_wgmma, and the
 * second takes any operands, on any GPU. */
void gpu_sm90_matmul(Lowering *lowering, Expr serves);
void gpu_portable_matmul(Lowering *lowering, Expr serves);

/* This one needs kernel_takes_wgmma too. Its launches take up to the number of rows that it returns, which is
 * 0 if it has added none. */
int gpu_skinny_matmul(Lowering *lowering, Expr serves);

/* The mma.sync GEMM. It returns false, and adds nothing, if the operands or the target don't allow it. */
bool gpu_sm80_matmul(Lowering *lowering);

/* These take attention, and the last two also back-to-back matmuls. Their launches run where `serves` is 1.
 * Hopper's returns false, and adds nothing, if the operands or the target don't allow it. */
Expr attention_is_decode(const Lowering *lowering);
void gpu_decode_attention(Lowering *lowering, Expr serves);
bool gpu_sm90_attention(Lowering *lowering, Expr serves);
bool gpu_sm90_f32_attention(Lowering *lowering, Expr serves);
void gpu_sm80_attention(Lowering *lowering, Expr serves);

/* Takes some of gpu_decode_attention's work, and returns the condition on the dims under which it does. */
Expr gpu_sm90_decode_attention(Lowering *lowering, Expr serves);

#endif
