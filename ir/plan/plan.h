/* The plan: for each entry, the kernels that it launches and the buffers that they work on. */
#ifndef TG_IR_PLAN_PLAN_H
#define TG_IR_PLAN_PLAN_H

#include "ir/plan/scalar.h"

typedef enum {
    BUFFER_INPUT,
    BUFFER_OUTPUT,
    BUFFER_WEIGHT,
    BUFFER_DERIVED,
    BUFFER_STATE,
    BUFFER_TEMPORARY
} BufferKind;

/* A piece of memory. Where work is done in place, one buffer holds several tensors, one after another. */
typedef struct {
    BufferKind kind;
    const char *name;
    const Type *type;          /* with the strides of the first tensor that it holds */
    int number;                /* its position in Plan.buffers, and among the image's buffers */
    int first_step, last_step; /* of a temporary */
} Buffer;

typedef enum {
    KERNEL_POINTWISE,  /* over row */
    KERNEL_REDUCE,     /* over row and column */
    KERNEL_SCAN,       /* over row and column */
    KERNEL_SORT,       /* over row and column */
    KERNEL_MATMUL,     /* over batch, row and column, summing over k */
    KERNEL_RECURRENCE, /* over batch for the steps, row and column, summing over k, with key for the gates */
    KERNEL_ATTENTION,  /* over batch, row and column, summing over k and key */
    KERNEL_B2B_MATMUL, /* back-to-back matmuls, over the roles of attention */
    KERNEL_HANDWRITTEN /* has only arguments: the operands of its node, and then the results */
} KernelKind;

enum { MAX_PARTIAL_ROWS = 128 };

/* Element `index` of the argument becomes `value`, at each point where `mask` is 1. */
typedef struct {
    int argument;
    Expr index, mask;
    Scalar value;
    Prim combiner;     /* PRIM_COPY, or how the value joins what is there, atomically */
    bool is_by_row;    /* a reduction's store that happens once for each row */
    bool is_scattered; /* it changes some elements of a tensor that is already there */
    /* Unless 0, the store makes column partials: the combiner joins the values of this many neighbouring rows
     * (fewer at the end), and the total is stored plainly. The index then names a partial and a column. */
    int partial_rows;
} Store;

typedef struct {
    DType dtype;
    bool is_written;
    bool is_constant; /* no kernel of the same call writes it, nor does the caller meanwhile */
    Expr elements;
} Argument;

/* How long the L2 cache should keep what a kernel reads or writes. */
typedef enum { L2_NORMAL, L2_EVICT_FIRST, L2_EVICT_LAST, L2_POLICY_COUNT } L2Policy;

/* Any number of steps may share a kernel. */
typedef struct {
    KernelKind kind;
    const char *stem, *name;  /* its chief operators; and those with its number, as a C identifier */
    int number;               /* its position in Plan.kernels */
    Expr extents[ROLE_COUNT]; /* 1 for a role that it lacks */
    VEC(Argument) arguments;
    const L2Policy *l2_policies; /* parallel to `arguments`; NULL if all are normal */
    VEC(int64_t)
    prefetched_bytes; /* of each buffer that it only brings into the L2 cache, for a later step */
    VEC(Store) stores;
    ScalarList scalars;      /* all that the stores use, each after its parts */
    ScalarList checks;       /* by their number */
    const Node *handwritten; /* the prim.cuda_kernel of its first step, or NULL */
    const Loc *loc;          /* a line of its first step, or NULL */
    Map origins; /* from a scalar to its Loc, in the kernel's first step; a load has none of its own */
} Kernel;

/* What a step passes for an argument. Two arguments may have one buffer only if both are read, if both are
 * parts of one concatenation, or if step_can_work_in_place allows it. */
typedef struct {
    Buffer *buffer;
    /* The tensor that the buffer holds when the step reads it or, if it is written, when the step ends; and
     * its strides there. A scatter starts from a copy of its first operand, and names its own result. */
    const Tensor *tensor;
    const Type *layout;
} Binding;

typedef VEC(Loc) LocList;
typedef VEC(Buffer *) BufferList;

/* Only a launch has one of the plan's kernels. The others have a stand-in, with a name and arguments. */
typedef enum {
    STEP_LAUNCH,
    /* The three control steps read a bool, and govern the `length` steps after them. A loop tests before each
     * iteration. */
    STEP_IF,
    STEP_UNLESS,
    STEP_WHILE,
    STEP_MEASURE,    /* gives the dim of the prim.measure `node` the value in its one buffer */
    STEP_COLLECTIVE, /* starts the collective `node` from one buffer to another, on a stream of its own */
    STEP_WAIT        /* for step `awaited` and the collectives before it, whose buffers it takes */
} StepKind;

enum { STREAM_COUNT = 4 }; /* for launches; collectives have one more */

/* How a launch is ordered among those on other streams, as TgStreamOrder in runtime/abi.h describes. */
typedef struct {
    int stream, forks, joins;
    int awaits[STREAM_COUNT];
    bool is_awaited;
    int beside; /* the last step that may run at the same time is this many after it */
} StreamOrder;

typedef struct {
    StepKind kind;
    StreamOrder order;
    int length, awaited;
    const Node *node;   /* of a measure, a collective, a choice or a loop */
    const Graph *graph; /* that its tensors belong to: the schedule's, or a function inside it */
    const Kernel *kernel;
    Binding *bindings;     /* parallel to Kernel.arguments */
    BufferList prefetched; /* parallel to Kernel.prefetched_bytes */
    const Node **checks;   /* those that ask for Kernel.checks */
    LocList sources;       /* a place on each line that is fused into it, in order */
    const char *operators; /* those that it computes, such as "linear, gelu" */
    const char *boundary;  /* why the kernel does not also do what follows */
} Step;

typedef struct {
    const Graph *graph;
    BufferList inputs, outputs, temporaries;
    VEC(Step) steps;
    struct Dataflow *dataflow; /* what the verifier recorded after fusion */
} Schedule;

typedef struct Plan {
    const Module *module;
    BufferList buffers;
    VEC(Kernel *) kernels;
    VEC(Schedule) entries;
    Schedule load;      /* its graph is NULL when there is nothing to do */
    bool has_waits;     /* collectives run beside the kernels, until a STEP_WAIT */
    bool has_lifetimes; /* buffers are numbered, and temporaries have their steps */
} Plan;

/* The variable of a role, or 0 where its extent is 1. */
Expr kernel_var(Context *ctx, const Kernel *kernel, Role role);

L2Policy kernel_l2_policy(const Kernel *kernel, int argument);

/* The kernel's scalars of one kind, each after those that it depends on. */
ScalarList kernel_find(Context *ctx, const Kernel *kernel, ScalarKind kind);

/* Whether it moves all of argument 0 to the same places in argument 1. */
bool kernel_is_copy(const Kernel *kernel);

/* The least traffic of a kernel: each argument counts once, and for no more than the kernel's domain. */
Expr kernel_bytes(Context *ctx, const Kernel *kernel);
Expr kernel_flops(Context *ctx, const Kernel *kernel);

/* Makes the placeholder kernel of a step that is no launch. */
Kernel *kernel_stand_in(Context *ctx, const char *name);

/* A collective's size is that of the larger of its two tensors. Its reason tells the user why it is there. */
Expr collective_bytes(Context *ctx, const Step *step);
const char *collective_reason(const Step *step);

/* Whether the step is a collective whose source and result may be one buffer. */
bool step_is_in_place_collective(const Step *step);

/* Whether arguments `read` and `write` may be one buffer, because the step reads each element only at the
 * point where it writes that element. A pointwise kernel, a matmul's epilogue and a reduction can. A root's
 * operand qualifies only in a reduction that stores by point, which it does after its last pass over the row.
 */
bool step_can_work_in_place(Context *ctx, const Step *step, int read, int write);

/* For each step, the innermost control step that governs it, or -1. */
int *schedule_parents(Context *ctx, const Schedule *schedule);

/* The last step that needs a buffer, first written by step `first`, because of its use by step `use`: the end
 * of any loop that comes back to that use. */
int schedule_needs_until(const Schedule *schedule, const int *parents, int first, int use);

const char *step_sources_text(Context *ctx, const Step *step); /* gpt2.tg:12, gpt2.tg:14 */

/* Makes steps that do the same share one kernel, lists the kernels under names that differ, and lists and
 * names each schedule's temporaries in the order of their first use. */
void plan_collect(Plan *plan);

/* The kernels with their scalars, then the steps of each entry. */
const char *plan_text(const Plan *plan);

#endif
