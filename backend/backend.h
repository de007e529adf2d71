/* From a plan to an object file that defines a TgProgram. */
#ifndef TG_BACKEND_BACKEND_H
#define TG_BACKEND_BACKEND_H

#include "ir/plan/plan.h"
#include "ir/target/target.h"

/* A tuner picks one of the schedules that the launch of this name could have. The candidates come with the
 * best estimate first. The key describes the problem, and like each candidate it is one line of text. */
typedef struct {
    int (*choose)(void *data, const char *launch, const char *key, const char *const *candidates, int count);
    void *data;
} Tuner;

/* A watcher is told, on the caller's thread, how many launches have been compiled. The last report counts
 * them all, even if some failed. */
typedef struct {
    void (*report)(void *data, int done, int total);
    void *data;
} Watcher;

typedef struct {
    Target target;
    int variant;           /* its number among the program's architectures */
    const char *libdevice; /* the path of the math library's bitcode: libdevice for cuda, and OCML for hip */
    const char *ptxas;     /* the path of the assembler; for cuda only */
    const char *nvcc;      /* for the .cu files of hand-written kernels, which also need `scratch` */
    const char *linker;    /* the path of ld.lld; for hip only */
    const char *scratch;   /* a private folder for files that the caller removes */
    Tuner tuner;           /* optional */
    Watcher watcher;       /* optional */
} BackendOptions;

typedef struct {
    const void *data;
    size_t size;
} Bytes;

typedef VEC(Bytes) ObjectList;

/* A variant is the program for one architecture. Kernels that are host code have an object file and a symbol
 * each. */
typedef struct {
    Bytes image;
    ObjectList objects;
    VEC(const char *) symbols;
} Variant;

Variant backend_variant(const Plan *plan, const BackendOptions *options);

/* Gives position-independent x86-64 object files that define the TgProgram `symbol`, which prefers the
 * variants in their order. They need the runtime, libm and, on the CPU, libmvec. */
ObjectList backend_objects(Context *ctx, TargetKind kind, const char *symbol, const Variant *variants,
                           int count);

/* These give the optimized LLVM IR, or the PTX, of every distinct kernel. Neither needs `ptxas`, `linker` or
 * `scratch`. */
const char *backend_llvm_text(const Plan *plan, const BackendOptions *options);
const char *backend_ptx_text(const Plan *plan, const BackendOptions *options);

/* An outline has the image of backend_variant, and for each of its kernels the schedule in words, or NULL. */
typedef struct {
    Bytes image;
    const char **schedules;
} Outline;

/* Making an outline generates no host code, and so is quick for every target but cuda. */
Outline backend_outline(const Plan *plan, const BackendOptions *options);

/* Gives an image with the module's entries and buffers, but no steps. */
Bytes backend_describe(const Module *module);

#endif
