/* A group: the materialized tensors that one kernel computes. */
#ifndef TG_PASSES_FUSION_GROUP_H
#define TG_PASSES_FUSION_GROUP_H

#include "passes/fusion/materialize.h"
#include "passes/pipeline.h"
#include "passes/util/inline.h"

typedef VEC(const Tensor *) TensorList;

typedef struct Group Group;

/* A group that is computed along with the rows of another's kernel. Point p of a group without a root goes
 * with row `start` + p. With `partial_rows` the group holds column partials, each of that many rows of the
 * kernel. With `columns` it is a slice epilogue: its points go with that many columns of a matmul from
 * `start` on, row after row. Side work has a point for each key. */
typedef struct {
    const Group *group;
    int64_t start;
    int partial_rows;
    int64_t columns;
    bool is_side_work;
} RowEpilogue;

struct Group {
    TensorList members; /* in the graph's order */
    TensorList reads;   /* the other materialized tensors that the members need */
    /* A group without members copies this tensor into memory with the layout `copy_layout`. */
    const Tensor *copied;
    const Type *copy_layout;
    int position;         /* kernels run in the order of this */
    const char *boundary; /* why the first of its readers is not a member */
    bool is_horizontal;   /* its members need have only their numbers of elements in common */
    bool is_alias;        /* a copy that costs nothing if it stays alone, since its two buffers can be one */
    /* Only a reduction or a matmul has the remaining fields, but a pool has epilogues too. */
    TensorList repeated; /* members of earlier groups, which it computes again */
    VEC(RowEpilogue) epilogues;
    /* Unless this is 0, each point of the kernel does two rows of the reduction, or two columns of the
     * matmul, that lie this far apart. */
    int64_t pair_distance;
};

typedef VEC(Group *) GroupList;

/* Puts every materialized tensor that a primitive computes in a group, and returns the groups in the order
 * that they run. */
GroupList groups_form(const Materialized *materialized, const Graph *graph, const Unit *unit);

/* The element of a tensor that goes with a point of the kernel's domain. */
typedef struct {
    Index index;
    bool is_by_row; /* it has an element for each row of a reduction, not for each point */
    int distance;   /* how far it is from having been derived one to one from a member */
} Place;

typedef struct {
    KernelKind kind;
    Expr extents[ROLE_COUNT];
    Map places; /* of every member, and of the operands of reductions, scans and sorts */
} Domain;

/* The role along which a kernel may take its points in pairs. */
static inline Role paired_role(KernelKind kind)
{
    return kind == KERNEL_MATMUL ? ROLE_COLUMN : ROLE_ROW;
}

/* Fails if some member's elements cannot be matched with the points of one domain. `position`, unless NULL,
 * stands in for the variable of the paired role. */
bool group_domain(const Materialized *materialized, const Group *group, Expr position, Domain *domain);

typedef struct {
    Kernel kernel;
    TensorList tensors; /* what each argument holds */
    SourceList checks;
    SourceList nodes;
} KernelCandidate;

/* Writes the kernel that stores the members marked in `is_stored`, or all of them if that is NULL. It fails
 * if one member needs another at a different point of the domain, so writing the kernel is what proves a
 * merge legal. */
bool group_to_kernel(const Materialized *materialized, const Group *group, const bool *is_stored,
                     KernelCandidate *candidate);

bool tensors_hold(TensorList tensors, const Tensor *tensor);
bool group_epilogues_hold(const Group *group, const Tensor *tensor);

const Type *group_layout(const Materialized *materialized, const Group *group, const Tensor *stored);

/* Returns the node of the first member that is a root, or NULL. */
const Node *group_root(const Group *group);

#endif
