/* The groups of a graph while they form, and when two of them can become one. */
#ifndef TG_PASSES_FUSION_MERGE_H
#define TG_PASSES_FUSION_MERGE_H

#include "passes/fusion/group.h"

typedef struct {
    Context *ctx;
    const Materialized *materialized;
    const Unit *unit;
    GroupList groups;  /* by position; NULL where one was merged into another */
    int early_count;   /* the positions below this were taken ahead of the graph's order */
    VEC(int) measures; /* the positions of the groups that measure a dim, which never move */
    /* The remaining arrays go by tensor id. */
    Group **group_of;
    TensorList *readers;
    const Group **visitor; /* the last group whose reads were sought through the tensor */
} Grouper;

/* Puts the node's results in a new group, after all the others. */
Group *grouper_add(Grouper *grouper, const Node *node);

/* Returns why the two stay apart, or NULL when they have become one. */
const char *grouper_merge(Grouper *grouper, Group *a, Group *b);

/* Whether the kernel's epilogue is too much work for the contraction that it follows. */
bool grouper_overloads_epilogue(const Grouper *grouper, const Group *group, const Kernel *kernel);

/* Whether a dim is measured between the two. `late` may need it, and so must stay after that. */
bool grouper_measures_between(const Grouper *grouper, const Group *early, const Group *late);

/* Whether `late` may run where `early` does. */
bool grouper_can_rise(const Grouper *grouper, const Group *late, const Group *early);

/* Whether the group may as well run just before the one at `position`. */
bool grouper_can_sink(const Grouper *grouper, const Group *early, int position);

/* The position of the last other group that reads a value which this one replaces, or -1. Only after that can
 * it work in place. */
int grouper_last_old_use(const Grouper *grouper, const Group *group);

/* Moves the small steps on either side of a GEMV into its kernel, and those after a GEMM into its. */
void grouper_fuse_gemvs(Grouper *grouper);

/* Adds an epilogue of that many points to `trial`, which is a copy of the GEMM `host` with its pair distance
 * set. Tells whether that makes a good kernel. */
bool grouper_fits_slice(const Grouper *grouper, Group *trial, const Group *host, RowEpilogue epilogue,
                        Expr points);

/* Whether the group holds column partials of a matmul that it reads, whose epilogue may take them over. */
bool grouper_has_matmul_partials(const Grouper *grouper, const Group *group);

/* Moves each group of column partials into a kernel that has their elements at hand. */
void grouper_fuse_column_partials(Grouper *grouper);

/* Whether the group's kernel, a matmul, can make and join the row partials that it has. */
bool grouper_can_work_on_rows(const Grouper *grouper, const Group *group, const Kernel *kernel);

/* Has each matmul whose epilogue needs the totals of row partials join those itself. */
void grouper_fuse_row_totals(Grouper *grouper);

/* Moves light pointwise groups into unrelated matmuls, as their side work. */
void grouper_fuse_side_work(Grouper *grouper);

/* Puts unrelated groups that are too short to be worth a launch each side by side. */
void grouper_fuse_horizontally(Grouper *grouper);

/* Gives one launch to small pointwise groups of any sizes that wait for no other kernel. */
void grouper_pool_small_groups(Grouper *grouper);

/* Returns the groups with the small last stages of split reductions as late as they can be. */
GroupList groups_postpone(const Grouper *grouper, GroupList groups);

#endif
