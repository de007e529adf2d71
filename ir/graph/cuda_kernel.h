/* The rules of prim.cuda_kernel, which launches a kernel that the user wrote. */
#ifndef TG_IR_GRAPH_CUDA_KERNEL_H
#define TG_IR_GRAPH_CUDA_KERNEL_H

#include "ir/graph/graph.h"

/* The positions of the arguments. */
enum {
    CUDA_BODY,
    CUDA_INPUTS,
    CUDA_FILE,
    CUDA_NAME, /* empty for the only kernel of a .ptx file */
    /* Each is a number, a bool, None for a null pointer, or [i] for tensor i of the inputs and then the
       results. */
    CUDA_PARAMETERS,
    CUDA_GRID,
    CUDA_BLOCK,
    CUDA_SHARED,
    CUDA_ZEROED
};

enum { GRID_AXES = 3 };

/* Fails unless the body fits the inputs, and the other arguments are well formed. Returns the number of
 * results. */
int cuda_kernel_check(Context *ctx, const Node *node);
const Type *cuda_kernel_type(Context *ctx, const Node *node, int result);

/* The tensor that a parameter names, counted through the inputs and then the results; or -1. */
int cuda_kernel_tensor(Arg parameter);

/* Whether the file is CUDA C++. Any other is PTX. */
bool cuda_file_is_cpp(const char *path);

/* A node for each file that the module's kernels name. */
NodeList module_kernel_files(const Module *module);

#endif
