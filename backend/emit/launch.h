/* Launches: the device functions that a kernel becomes, and what each is started with. */
#ifndef TG_BACKEND_EMIT_LAUNCH_H
#define TG_BACKEND_EMIT_LAUNCH_H

#include "backend/backend.h"
#include "backend/emit/memory.h"
#include "runtime/abi.h"

/* This describes a TgTensorMap, TMA's view of an argument of the kernel. Its sizes are in elements. */
typedef struct {
    int argument;
    int rank, swizzle_bytes;
    bool keeps_bits; /* else an f32 is rounded to TF32 */
    Expr start;
    Expr sizes[TG_MAX_MAP_RANK], strides[TG_MAX_MAP_RANK];
    int box[TG_MAX_MAP_RANK];
} TensorMap;

typedef enum {
    INPUT_ARGUMENT,
    INPUT_PREFETCHED,
    INPUT_SCRATCH,
    INPUT_COUNTERS,
    INPUT_SIZE,
    INPUT_TENSOR_MAP,
    INPUT_FAULTS,
    INPUT_FIRST_CHECK /* where the step's checks start among the image's */
} InputKind;

typedef struct {
    InputKind kind;
    int number; /* of an argument, a prefetched buffer or a scratch buffer */
    Expr size;
    const TensorMap *map;
    Value value;
} LaunchInput;

typedef struct {
    const char *name;
    Gen *gen;
    /* A hand-written kernel has these three in place of `gen`, `threads` and `shared_bytes`. */
    const char *ptx;
    Expr *shape; /* by TgShapePart */
    Loc loc;

    Expr blocks;
    int threads, cluster, shared_bytes;
    int resident_blocks; /* how many must fit on an SM, or 0 */
    bool uses_pdl;
    const char *schedule; /* in words, for `tgc explain`; NULL where there was no choice worth telling */
    VEC(LaunchInput) inputs;
} Launch;

/* A lowering is one kernel on its way to launches, which run in order. */
typedef struct {
    Context *ctx;
    Target target;
    const Plan *plan;
    const Kernel *kernel;
    const char *prefix; /* of the functions' names */
    Tuner tuner;
    VEC(Launch *) launches;
    VEC(Expr) scratch; /* the bytes of each buffer that lives only while they run */
    int counters;
    bool *is_overwritten; /* for each argument, as in Memory */
} Lowering;

/* An emitter writes one launch. */
typedef struct {
    Context *ctx;
    Gen *g;
    const Kernel *kernel;
    Lowering *lowering;
    Launch *launch;
    Map known; /* what has been computed, and in which scope */
    int leaf_count;
} Emitter;

/* `threads` is 1 on the CPU. */
Emitter *launch_begin(Lowering *lowering, int threads);
const char *launch_next_name(const Lowering *lowering);

/* Adds a phrase to the launch's schedule. The first names the skeleton. */
__attribute__((format(printf, 2, 3))) void launch_describe(Emitter *e, const char *format, ...);

/* A launch of no blocks is skipped, so a factor of 0 or 1 chooses among launches at run time. */
void launch_end(Emitter *e, Expr blocks);

/* Gives a run-time size, like a dim: the number of the GPU's SMs, or of the CPU's threads. */
Expr size_sm_count(Context *ctx);

/* Returns the number of a new buffer, which holds anything at first. */
int lowering_scratch(Lowering *lowering, Expr bytes);

Memory launch_argument(Emitter *e, int number);
Value launch_prefetched(Emitter *e, int number); /* a pointer */
Memory launch_scratch(Emitter *e, int number, ElementType element);

/* Gives `count` i32s. They are all 0 when the kernel starts, and the kernel must leave them 0. */
Memory launch_counters(Emitter *e, int count);

Value launch_size(Emitter *e, Expr size); /* an i64 */
Value launch_tensor_map(Emitter *e, TensorMap map);

/* Fails the call with the kernel's check of that number. */
void launch_raise(Emitter *e, int check, Value value);

#endif
