/* Kernels that the user wrote, in CUDA C++ or PTX. Every function here fails at the place of the context's
 * frame. */
#ifndef TG_BACKEND_HANDWRITTEN_HANDWRITTEN_H
#define TG_BACKEND_HANDWRITTEN_HANDWRITTEN_H

#include "backend/emit/launch.h"

/* What a value is, or what a pointer points to. PTX tells less than C++ does. */
typedef enum {
    C_SIGNED = 1,
    C_UNSIGNED,
    C_BOOL,
    C_FLOAT,
    C_HALF,
    C_BFLOAT,
    C_OTHER, /* such as void or a struct */
    C_BITS,  /* of PTX: an integer, a float or an address */
    C_WORD   /* of PTX: an integer or an address */
} CKind;

typedef enum { BY_VALUE = 1, BY_POINTER, BY_CONST_POINTER } Passing;

typedef struct {
    Passing passing;
    CKind kind;
    int bytes;
} CType;

/* One kernel of a module of PTX. */
typedef struct {
    const char *ptx; /* all of the module */
    const char *symbol;
    VEC(CType) parameters;
    int64_t required_block[3]; /* zeros unless it has .reqntid */
    int64_t most_threads;      /* 0 unless it has .maxntid */
} PtxEntry;

/* ptx.c. An empty name stands for the only kernel. `file` is for messages. */
PtxEntry ptx_find_entry(Context *ctx, const char *ptx, const char *name, const char *file);
const char *ptx_renamed(Context *ctx, const PtxEntry *entry, const char *name);

/* nvcc.c. `name` is an expression of C++, such as `ops::tile<32>`. */
PtxEntry nvcc_compile(Context *ctx, const BackendOptions *options, const char *file, const char *name);

/* signature.c. Checks the node's arguments against the kernel's parameters, and adds them to the launch. */
void pass_arguments(Context *ctx, const Node *node, const PtxEntry *entry, Launch *launch);

/* lower.c. `entries` keeps what has been read or compiled, from one call to the next. */
void handwritten_lower(Lowering *lowering, const BackendOptions *options, Map *entries);

#endif
