#include "passes/pipeline.h"

#include <string.h>

#include "ir/graph/print.h"
#include "ir/graph/verify.h"
#include "ir/plan/verify.h"
#include "passes/passes.h"

const Pass PIPELINE[] = {
    /* Lowering comes first, so that every later pass knows only primitives. The operators' bodies leave
     * constants and redundant views behind, and the patterns below match only the folded, simplified and
     * shared forms. */
    {"decompose-aten", pass_decompose_aten, "core"},
    {"decompose", pass_decompose, NULL},
    {"fold", pass_fold, NULL},
    {"simplify", pass_simplify, NULL},
    {"dce", pass_dce, NULL},
    {"cse", pass_cse, "prims"},

    /* A recurrent layer is matched while its body is one step. */
    {"recurrences", pass_recurrences, NULL},
    {"unroll-scans", pass_unroll_scans, NULL},
    {"dce", pass_dce, NULL},
    {"cse", pass_cse, NULL},

    /* Scans become loops before sharding, which has a rule for one kind of loop. Sharding comes before all
     * that depends on sizes or layouts, since it changes both. The ranks are checked, and float extremes get
     * integer keys, once it has added its collectives. */
    {"lower-scans", pass_lower_scans, NULL},
    {"shard", pass_shard, NULL},
    {"check-ranks", pass_check_ranks, NULL},
    {"collective-keys", pass_collective_keys, NULL},

    /* Padding gives tensors other sizes, so it too precedes all that depends on them. */
    {"pad-dims", pass_pad_dims, NULL},

    /* Weights sink into loops and branches before any pass that treats weights specially. Sharding has by
     * then given them the shapes that they have on one rank. */
    {"sink-weights", pass_sink_weights, NULL},

    /* Grouped matmuls, and sums of products, become batches of matmuls once sharding has decided their
       shapes. */
    {"find-matmuls", pass_find_matmuls, NULL},
    {"lower-grouped", pass_lower_grouped, NULL},

    /* Attention is matched while its matmuls are still as the user wrote them, and its backward pass needs
     * the prim.attend to refer to. The patterns here and below count a tensor's users, so each rewrite is
     * followed by a dce that drops the nodes that it replaced. */
    {"split-masks", pass_split_masks, NULL},
    {"dce", pass_dce, NULL},
    {"attention", pass_attention, NULL},
    {"dce", pass_dce, NULL},
    {"attention-backward", pass_attention_backward, NULL},
    {"dce", pass_dce, NULL},

    /* These rewrite the algebra while the weights are still plain floats. Scales are folded before packing,
     * which leaves a matmul with a scale in its epilogue apart. Quantizing comes last, so that it rounds the
     * final weights, and rounds them once. It leaves alone those that came quantized, which are sealed by
     * then. */
    {"accumulate", pass_accumulate, NULL},
    {"fold-scales", pass_fold_scales, NULL},
    {"dce", pass_dce, NULL},
    {"pack", pass_pack, NULL},
    {"dce", pass_dce, NULL},
    {"repack", pass_repack, NULL},
    {"dce", pass_dce, NULL},
    {"quantize", pass_quantize, NULL},

    /* These decide each matmul's shape, so they follow all that changes its operands and precede the layout.
     * Split-K sees the sides as the transposition leaves them. */
    {"unpack-gates", pass_unpack_gates, NULL},
    {"convolutions", pass_convolutions, NULL},
    {"dce", pass_dce, NULL},
    {"pad-channels", pass_pad_channels, NULL},
    {"transpose-matmuls", pass_transpose_matmuls, NULL},
    {"dce", pass_dce, NULL},
    {"round-tf32", pass_round_tf32, NULL},
    {"dce", pass_dce, NULL},
    {"split-k", pass_split_k, NULL},
    {"dce", pass_dce, NULL},

    /* Norms are folded into the matmuls as those will run, and before the normalized operand gets a buffer.
     */
    {"fold-norms", pass_fold_norms, NULL},
    {"dce", pass_dce, NULL},

    /* The layout pass needs every matmul to be one still, since it also lays out the weights of GEMVs, which
     * legalize then turns into reductions. */
    {"layout", pass_layout, NULL},
    {"legalize", pass_legalize, NULL},

    /* Reductions are split once the GEMVs are among them and the layouts say which axis is contiguous. Row
     * partials go first, as they match whole statistics that a general split would take apart. */
    {"split-statistics", pass_split_statistics, NULL},
    {"split-reductions", pass_split_reductions, NULL},
    {"dce", pass_dce, NULL},
    {"cse", pass_cse, NULL},

    /* Hoisting follows every pass that adds work on weights, and the cse that lets equal copies share a
     * derived weight. Fast math comes after it, so that work at load stays exact, and before fusion, so that
     * a value has the same bits in every kernel that recomputes it. */
    {"hoist", pass_hoist, NULL},
    {"fast-math", pass_fast_math, NULL},

    /* Fusion makes the plan, with a buffer for each tensor. Eliding copies decides which buffers are one, and
     * so which steps conflict, which the next two passes must know to reorder steps. Collectives are placed
     * first, since streams run only between them and their waits. Cache hints and lifetimes both depend on
     * the final order. */
    {"fuse", pass_fuse, NULL},
    {"elide-copies", pass_elide_copies, "fused"},
    {"overlap", pass_overlap, NULL},
    {"streams", pass_streams, NULL},
    {"constant-inputs", pass_constant_inputs, NULL},
    {"prefetch-weights", pass_prefetch_weights, NULL},
    {"l2-policy", pass_l2_policy, NULL},
    {"lifetimes", pass_lifetimes, "plan"},
    {NULL, NULL, NULL},
};

const Pass *pass_find(const char *name)
{
    for (const Pass *pass = PIPELINE; pass->name; pass++)
        if (strcmp(pass->name, name) == 0)
            return pass;
    return NULL;
}

void pass_run(const Pass *pass, Unit *unit)
{
    pass->run(unit);
    /* The passes over the plan leave the graphs alone. */
    if (!unit->plan) {
        module_verify(unit->module, pass->name);
        return;
    }
    const char *fault = plan_find_fault(unit->plan);
    if (fault)
        internal_error(__FILE__, __LINE__,
                       arena_printf(&unit->module->ctx->arena, "after '%s', %s", pass->name, fault));
}

const char *unit_text(const Unit *unit)
{
    return unit->plan ? plan_text(unit->plan) : module_text(unit->module);
}
