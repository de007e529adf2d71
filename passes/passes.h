/* The passes. Each one's file opens with why it exists, and pipeline.c says why it runs where it does. */
#ifndef TG_PASSES_PASSES_H
#define TG_PASSES_PASSES_H

#include "passes/pipeline.h"

void pass_decompose_aten(Unit *unit);
void pass_decompose(Unit *unit);
void pass_fold(Unit *unit);
void pass_simplify(Unit *unit);
void pass_cse(Unit *unit);
void pass_dce(Unit *unit);
void pass_recurrences(Unit *unit);
void pass_unroll_scans(Unit *unit);
void pass_lower_scans(Unit *unit);
void pass_shard(Unit *unit);
void pass_check_ranks(Unit *unit);
void pass_collective_keys(Unit *unit);
void pass_pad_dims(Unit *unit);
void pass_sink_weights(Unit *unit);
void pass_find_matmuls(Unit *unit);
void pass_lower_grouped(Unit *unit);
void pass_unpack_gates(Unit *unit);
void pass_accumulate(Unit *unit);
void pass_split_masks(Unit *unit);
void pass_attention(Unit *unit);
void pass_attention_backward(Unit *unit);
void pass_fold_scales(Unit *unit);
void pass_pack(Unit *unit);
void pass_convolutions(Unit *unit);
void pass_pad_channels(Unit *unit);
void pass_round_tf32(Unit *unit);
void pass_repack(Unit *unit);
void pass_quantize(Unit *unit);
void pass_transpose_matmuls(Unit *unit);
void pass_split_k(Unit *unit);
void pass_fold_norms(Unit *unit);
void pass_layout(Unit *unit);
void pass_legalize(Unit *unit);
void pass_split_statistics(Unit *unit);
void pass_split_reductions(Unit *unit);
void pass_fast_math(Unit *unit);
void pass_hoist(Unit *unit);

/* The first of these makes the plan, and the others, which are in passes/schedule, refine it. */
void pass_fuse(Unit *unit);
void pass_elide_copies(Unit *unit);
void pass_constant_inputs(Unit *unit);
void pass_overlap(Unit *unit);
void pass_streams(Unit *unit);
void pass_prefetch_weights(Unit *unit);
void pass_l2_policy(Unit *unit);
void pass_lifetimes(Unit *unit);

#endif
