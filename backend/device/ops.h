/* The one table through which kernels touch a GPU. nvptx.c implements it in PTX, sim.c by calls into the
 * simulation, an instruction at a time, opencl.c with OpenCL's built-ins, and amdgpu.c with AMD's intrinsics.
 * Everything above this table is the same code for all. A device leaves out the operations of the features
 * that its target lacks. */
#ifndef TG_BACKEND_DEVICE_OPS_H
#define TG_BACKEND_DEVICE_OPS_H

#include "backend/llvm/gen.h"
#include "ir/plan/plan.h"

/* The instructions that have a fixed form, each with its result and whether it is free of effects. The
 * functions of runtime/sim/abi.h say what they take. */
#define GPU_INSTRUCTIONS(X)                   \
    X(THREAD, I32, true)                      \
    X(BLOCK, I32, true)                       \
    X(BLOCK_COUNT, I32, true)                 \
    X(GRID_WAIT, VOID, false)                 \
    X(GRID_WAIT_EAGERLY, VOID, false)         \
    X(BARRIER, VOID, false)                   \
    X(BARRIER_ARRIVE, VOID, false)            \
    X(WARP_SYNC, VOID, false)                 \
    X(CLUSTER_MEET, VOID, false)              \
    X(CLUSTER_SYNC, VOID, false)              \
    X(FENCE, VOID, false)                     \
    X(ASYNC_FENCE, VOID, false)               \
    X(YIELD, VOID, false)                     \
    X(SHUFFLE, I32, false)                    \
    X(SHUFFLE_XOR, I32, false)                \
    X(BALLOT, I32, false)                     \
    X(COPY_COMMIT, VOID, false)               \
    X(COPY_WAIT, VOID, false)                 \
    X(COPY_ARRIVE, VOID, false)               \
    X(MBARRIER_INIT, VOID, false)             \
    X(MBARRIER_PUBLISH, VOID, false)          \
    X(MBARRIER_ARRIVE, VOID, false)           \
    X(MBARRIER_ARRIVE_REMOTE, VOID, false)    \
    X(MBARRIER_EXPECT, VOID, false)           \
    X(MBARRIER_WAIT, VOID, false)             \
    X(MBARRIER_WAIT_FOR_CLUSTER, VOID, false) \
    X(PREFETCH_BYTES, VOID, false)            \
    X(PREFETCH_TENSOR_MAP, VOID, false)       \
    X(STORE_MATRICES, VOID, false)            \
    X(STORE_TRANSPOSED, VOID, false)          \
    X(WGMMA_FENCE, VOID, false)               \
    X(WGMMA_COMMIT, VOID, false)              \
    X(WGMMA_WAIT, VOID, false)                \
    X(TAKE_REGISTERS, VOID, false)            \
    X(YIELD_REGISTERS, VOID, false)           \
    X(WIDEN_F16, F32, true)                   \
    X(WIDEN_LOW_BF16, F32, true)              \
    X(WIDEN_HIGH_BF16, F32, true)             \
    X(NARROW_F16, I16, true)                  \
    X(NARROW_BF16, I16, true)                 \
    X(NARROW_PAIR_F16, I32, true)             \
    X(NARROW_PAIR_BF16, I32, true)            \
    X(NARROW_PAIR_F8E4M3, I16, true)          \
    X(ROUND_TF32, I32, true)                  \
    X(AND_OR, I32, true)                      \
    X(PERMUTE_BYTES, I32, true)               \
    X(FAST_EXP2, F32, true)                   \
    X(FAST_RECIPROCAL, F32, true)             \
    X(FAST_DIV, F32, true)

#define GPU_ENUMERATOR(name, result, is_pure) GPU_##name,
typedef enum { GPU_INSTRUCTIONS(GPU_ENUMERATOR) GPU_INSTRUCTION_COUNT } Instruction;

enum { WORD_BYTES = 4, VECTOR_BYTES = 16, VECTOR_WORDS = VECTOR_BYTES / WORD_BYTES, MBARRIER_BYTES = 8 };

/* Without shuffles, a block's shared memory starts with a vector for each thread, through which they exchange
 * values. */
static inline int exchange_bytes(const Target *target, int threads)
{
    return target->has_shuffles ? 0 : threads * VECTOR_BYTES;
}

/* The shared memory that is left to a skeleton. */
static inline int shared_room(const Target *target, int threads)
{
    return target->block_shared_bytes - exchange_bytes(target, threads);
}

typedef enum {
    CACHE_NORMAL,
    CACHE_CONSTANT, /* nothing writes it during the call */
    CACHE_COHERENT  /* another block of this launch writes or reads it */
} Caching;

/* A buffer in global memory. */
typedef struct {
    Value base;
    ElementType element;
    Caching caching;
    L2Policy l2_policy;
    bool is_overwritten; /* the kernel also stores into it, perhaps by another argument */
} Memory;

/* `width` neighbours from element `index + offset`, or one element for each of a vector of indices. */
typedef struct {
    Value index;
    int64_t offset;
    int width;
    int alignment; /* the first neighbour's position is a multiple of this; 0 is as 1 */
    Value mask;    /* NULL, one condition, or one for each element */
} Place;

/* The bytes at address + offset in the shared memory of this block or, unless `rank` is NULL, of the block
 * that has that rank in the cluster. */
typedef struct {
    Value address;
    int offset;
    Value rank;
} SharedPlace;

/* A box of a tensor map. It goes to `target` in each of `multicast` blocks, whose barriers count its bytes.
 * Without a barrier it only goes into the L2 cache. */
typedef struct {
    Value map;
    Values coordinates;
    Value target, barrier;
    int multicast;
    bool evicts_first;
} TmaCopy;

/* An operand of wgmma: a tile in shared memory that is swizzled by 128 bytes or, for A, four registers. */
typedef struct {
    Value descriptor; /* the lower word, which counts in units of WGMMA_DESCRIPTOR_UNIT bytes */
    bool is_transposed;
    Value registers;
} WgmmaOperand;

/* The upper word of every descriptor has a swizzle of 128 bytes, and 1024 bytes from 8 lines to the next 8.
 */
enum { WGMMA_DESCRIPTOR_UNIT = 16, WGMMA_DESCRIPTOR_HIGH = 1 << 30 | 1024 / WGMMA_DESCRIPTOR_UNIT };

/* D = A * B, plus D where `accumulates` holds. Each thread has n / 2 accumulators. */
typedef struct {
    const Variable *accumulators;
    int n;
    DType a_type, b_type; /* only 8-bit floats may differ */
    WgmmaOperand a, b;
    Value accumulates;
} Wgmma;

/* An access is aligned to its size, which is at most 16 bytes, and has one index and at most one mask. */
typedef struct {
    /* Gives the device's name for a function of the C library, such as "exp", on these operands. */
    const char *(*math_name)(Gen *g, const char *function, Values operands);
    Value (*instruction)(Gen *g, Instruction instruction, VectorType result, bool is_pure, Values operands);
    /* Applies a sum, a difference, a product, an extreme or an FMA to words that hold two 16-bit floats. */
    Value (*apply_to_pairs)(Gen *g, Prim prim, DType dtype, Values words);

    Value (*load)(Gen *g, Memory memory, Place place); /* gives 0 where the mask is false */
    void (*store)(Gen *g, Memory memory, Place place, Value value);
    void (*prefetch)(Gen *g, Memory memory, Place place);
    Value (*atomic_address)(Gen *g, Memory memory, Value index);
    /* Adds to two or four f32s, each atomically. The place has no mask. */
    void (*add_vector)(Gen *g, Memory memory, Place place, Value value);
    Value (*take_ticket)(Gen *g, Value counter);

    Value (*shared_base)(Gen *g);
    Value (*load_shared)(Gen *g, VectorType type, SharedPlace place);
    void (*store_shared)(Gen *g, SharedPlace place, Value value);
    /* Stores into another block, and counts the bytes at that block's barrier. */
    void (*store_async)(Gen *g, SharedPlace place, Value words, Value barrier);
    /* Copies `bytes`, of which it reads `read`, and fills the rest with zeros. */
    void (*copy_async)(Gen *g, Value target, Memory memory, Value index, int bytes, Value read);
    void (*tma_copy)(Gen *g, TmaCopy copy);

    /* Gives four 8 x 8 matrices of 16-bit elements, a word each. Each lane names one row. */
    Value (*load_matrices)(Gen *g, SharedPlace row, bool transposes);
    /* Issues the target's `mma` atom. The fragments are vectors of words. */
    Value (*mma)(Gen *g, DType dtype, Value a, Value b, Value accumulators);
    /* Makes registers that an asynchronous wgmma can write. */
    Variable *(*registers)(Gen *g, int count, Value initial);
    void (*wgmma)(Gen *g, Wgmma wgmma);
    /* Keeps what computes the values before this point, and what uses them after it. */
    void (*pin)(Gen *g, Value *values, int count);
} DeviceOps;

extern const DeviceOps NVPTX_OPS, SIM_OPS, OPENCL_OPS, AMDGPU_OPS;

static inline const DeviceOps *device_ops(const Gen *g)
{
    static const DeviceOps *const DEVICES[] = {[TARGET_CUDA] = &NVPTX_OPS,
                                               [TARGET_CUDA_SIM] = &SIM_OPS,
                                               [TARGET_OPENCL] = &OPENCL_OPS,
                                               [TARGET_HIP] = &AMDGPU_OPS};
    ASSERT(g->target.is_gpu);
    return DEVICES[g->target.kind];
}

static inline const char *libm_name(Gen *g, const char *function, Values operands)
{
    return arena_printf(&g->ctx->arena, "%s%s", function,
                        type_of(operands.items[0]).element == ELEMENT_F32 ? "f" : "");
}

#define GPU_SIGNATURE(name, result, is_pure) {ELEMENT_##result, is_pure},

static inline Value gpu_do(Gen *g, Instruction instruction, Values operands)
{
    static const struct {
        ElementType result;
        bool is_pure;
    } SIGNATURES[] = {GPU_INSTRUCTIONS(GPU_SIGNATURE)};
    return device_ops(g)->instruction(g, instruction, (VectorType){SIGNATURES[instruction].result, 1},
                                      SIGNATURES[instruction].is_pure, operands);
}

#endif
