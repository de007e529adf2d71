/* The graph: an ordered list of nodes, at the level of ATen, Core ATen or the primitives.
 *
 * A node is made only by ir/graph/build.h and never changes. A pass makes a new graph. */
#ifndef TG_IR_GRAPH_GRAPH_H
#define TG_IR_GRAPH_GRAPH_H

#include "ir/base/text.h"
#include "ir/base/vec.h"
#include "ir/graph/number.h"
#include "ir/graph/primitive.h"
#include "ir/graph/type.h"

enum { MAX_POINTWISE_OPERANDS = 3 };

typedef struct Node Node;
typedef struct Graph Graph;
typedef struct Module Module;

/* One result of a node. */
typedef struct Tensor {
    const Type *type;
    Node *node;
    int id;            /* dense in its graph */
    VEC(Node *) users; /* once for each use, in order */
} Tensor;

typedef enum {
    ARG_NONE,
    ARG_BOOL,
    ARG_INT,
    ARG_FLOAT,
    ARG_STRING,
    ARG_DTYPE,
    ARG_LIST,
    ARG_TENSOR,
    ARG_GRAPH /* a function of its own inputs and, once passes have run, of weights */
} ArgKind;

/* An argument of a node, or the structure of its results. */
typedef struct Arg {
    ArgKind kind;
    int count; /* of a list */
    union {
        bool boolean;
        Expr size;
        double real;
        const char *string;
        DType dtype;
        const struct Arg *items;
        Tensor *tensor;
        const Graph *graph;
    };
} Arg;

/* Each level's operators are legal at the levels before it, and primitives everywhere. */
typedef enum { LEVEL_ATEN, LEVEL_CORE, LEVEL_PRIMS } Level;

typedef struct {
    const char *name;
    bool has_default;
    Arg fallback;
} Parameter;

typedef struct Operator Operator;

/* An ATen or Core ATen operator: a definition in the prelude. */
struct Operator {
    const char *name;
    Level level;
    const Parameter *parameters;
    int parameter_count;
    /* Evaluates the body on one argument for each parameter, adding its nodes to `graph`. Returns a tensor or
     * a list of tensors. */
    Arg (*expand)(const Operator *op, Graph *graph, const Arg *args);
    void *definition;
};

typedef enum {
    GLOBAL_WEIGHT,
    GLOBAL_STATE,
    GLOBAL_DERIVED /* computed from the weights by Module.load */
} GlobalKind;

/* A .safetensors file that a program imports. */
typedef struct {
    const char *path;
    Loc loc; /* of the import */
} TensorFile;

/* The value that a program carries for a weight or a state: whole, even if that is sharded, and contiguous.
 */
typedef struct {
    const TensorFile *file; /* NULL if it carries none */
    const void *data;
    size_t bytes;
} Contents;

typedef struct {
    GlobalKind kind;
    const char *key; /* its name in a checkpoint */
    const Type *type;
    Loc loc;
    bool is_sealed;  /* it is derived by a sealed prim.layout */
    bool is_complex; /* it was declared so, and `type` now has the parts along a last axis */
    Contents contents;
} Global;

typedef enum {
    NODE_INPUT,
    NODE_GLOBAL, /* the value of a weight, or of a state when the call begins */
    NODE_OPERATOR,
    NODE_PRIMITIVE,
    NODE_OUTPUT /* gives its one argument to the caller, or to `global` when the call ends */
} NodeKind;

struct Node {
    NodeKind kind;
    int id; /* its position in the graph */
    Loc loc;
    const char *name;     /* of an input, or of an output to the caller */
    const Global *global; /* of a global, or of an output to one */
    Prim prim;            /* PRIM_COUNT unless it is a primitive */
    const Operator *op;
    const Graph *body; /* of an operator: its inputs are the operands and its outputs the results */
    const Arg *args;
    int arg_count;
    Tensor **operands; /* the tensors in `args`, in order */
    int operand_count;
    Tensor **results;
    int result_count;
    bool returns_list;
};

typedef VEC(Node *) NodeList;

/* The kinds of assertion that a node makes, itself or in a function that it runs. A prim.measure counts as
 * one: it states what a dim is, and no user of a tensor keeps it alive. */
enum { ASSERTS_ON_DIMS = 1, ASSERTS_ON_TENSORS = 2, MEASURES_A_DIM = 4 };

struct Graph {
    Context *ctx;
    const char *name;
    Loc loc;
    NodeList nodes;
    NodeList inputs, outputs; /* those of `nodes` */
    int tensor_count;
    Map globals;                  /* from a Global to the tensor that reads it */
    VEC(const Graph *) functions; /* those that its control primitives run */
    int assertions;               /* the kinds that its nodes make */
};

/* What a call's dims must satisfy. The runtime checks a module's conditions in order, before anything runs,
 * so each may take those before it for granted. */
typedef struct {
    Expr holds;
    const char *message; /* may be empty */
    Loc loc;
    const char *entry; /* its name, or NULL for every entry that has the dims */
} Condition;

typedef VEC(Condition) ConditionList;

struct Module {
    Context *ctx;
    Level level;
    VEC(Expr) dims; /* a dim's number is its position here */
    ConditionList conditions;
    VEC(TensorFile) tensor_files;
    VEC(Global *) globals;
    Map keys; /* from a key to its Global */
    VEC(Graph *) entries;
    VEC(const Graph *)
    complex_entries; /* as they were before their complex tensors were taken apart, if any were */
    int world_size;  /* the ranks that run it together */
    Graph *load;     /* NULL until work is hoisted into it */
};

/* The rank of the process is a dim that no module lists. */
enum { RANK_DIM = 1 << 19 };
Expr module_rank(const Module *module);

/* Whether any input, weight or state is split over more than one rank. */
bool module_has_shards(const Module *module);

Arg arg_none(void);
Arg arg_bool(bool value);
Arg arg_size(Expr value);
Arg arg_int(Context *ctx, int64_t value);
Arg arg_float(double value);
Arg arg_string(const char *value);
Arg arg_dtype(DType value);
Arg arg_tensor(Tensor *value);
Arg arg_graph(const Graph *value);
Arg arg_number(Context *ctx, Number value, DType dtype);

/* The constructors of lists copy their items. */
Arg arg_list(Context *ctx, const Arg *items, int count);
Arg arg_tensors(Context *ctx, Tensor *const *tensors, int count);
Arg arg_axes(Context *ctx, const int *axes, int count);
Arg arg_shape(Context *ctx, const Shape *shape);

/* The arg_as functions take only arguments that the builder has checked. */
Shape arg_as_shape(Arg list);
int arg_as_axis(Arg axis);

/* A bool, a float or a constant size, converted to `dtype`. */
Number arg_as_number(Arg value, DType dtype);

/* A copy of `arg` with each tensor and each function in it replaced, in order, by what `leaf` gives. */
typedef Arg (*ArgLeafFn)(void *data, Arg leaf);
Arg arg_map(Context *ctx, Arg arg, ArgLeafFn leaf, void *data);

/* Appends bytes that are the same just when the arguments are, taking tensors of one type as the same.
 * Functions are compared by their structure, and floats by their bits. */
void arg_key(Text *key, Arg arg);

/* Appends bytes that identify a node: its operator, its arguments and the ids of its operands. */
void node_key(Text *key, const Node *node);

/* Whether the graph, or a function that it runs, reads the global. */
bool graph_reads(const Graph *graph, const Global *global);

/* The kinds of assertion that it makes. A node that makes any is never dead. */
int node_assertions(const Node *node);

/* By node id, whether an output or an assertion needs the node. */
bool *graph_find_live(const Graph *graph);

/* Returns the name of the node's operator or primitive. */
const char *node_name(const Node *node);

static inline bool node_is(const Node *node, Family family)
{
    return node->kind == NODE_PRIMITIVE && prim_info(node->prim)->family == family;
}

/* Whether the node computes scores in its own kernel. Its operand 0 is made of them, and 2 is what they
 * weigh. */
static inline bool node_holds_scores(const Node *node)
{
    return node->prim == PRIM_ATTEND || node->prim == PRIM_B2B_MATMUL;
}

static inline bool node_is_matmul(const Node *node)
{
    return node->prim == PRIM_MATMUL || node->prim == PRIM_RANGED_MATMUL || node->prim == PRIM_FP8_MATMUL;
}

/* Whether the node holds scores, and names the tensor as a matmul that the scores come from. */
static inline bool node_names_matmul(const Node *node, const Tensor *tensor)
{
    return node_holds_scores(node) &&
           (node->operands[1] == tensor || (node->prim == PRIM_B2B_MATMUL && node->operands[3] == tensor));
}

#endif
