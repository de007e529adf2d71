/* The image: what the compiler hands to the runtime that it is linked with.
 *
 * An image is one block of bytes without pointers: a TgImage, then the tables that its spans name.
 * Compiler and runtime always come from the same build, so this is no stored format. */
#ifndef TG_RUNTIME_ABI_H
#define TG_RUNTIME_ABI_H

#include <stdbool.h>
#include <stdint.h>

enum { TG_MAX_RANK = 16, TG_MAX_MAP_RANK = 5, TG_NONE = -1 };

/* Kernels assume that every buffer starts at a multiple of this many bytes. */
enum { TG_BUFFER_ALIGNMENT = 16 };

/* `count` elements that start `offset` bytes into the image, aligned to 8 bytes or more. */
typedef struct {
    uint32_t offset;
    uint32_t count;
} TgSpan;

/* The offset of a NUL-terminated string in the image. */
typedef uint32_t TgString;

/* An index into TgImage.sizes. */
typedef int32_t TgSizeRef;

typedef enum { TG_TARGET_CPU, TG_TARGET_CUDA, TG_TARGET_CUDA_SIM, TG_TARGET_OPENCL, TG_TARGET_HIP } TgTarget;

typedef enum {
    TG_DTYPE_BOOL,
    TG_DTYPE_U8,
    TG_DTYPE_I8,
    TG_DTYPE_I16,
    TG_DTYPE_I32,
    TG_DTYPE_I64,
    TG_DTYPE_F8E4M3,
    TG_DTYPE_F8E5M2,
    TG_DTYPE_F8E8M0,
    TG_DTYPE_F16,
    TG_DTYPE_BF16,
    TG_DTYPE_F32,
    TG_DTYPE_F64,
    TG_DTYPE_C64, /* only at the boundary: kernels take pairs of floats */
    TG_DTYPE_C128,
    TG_DTYPE_COUNT
} TgDType;

typedef enum {
    TG_SIZE_CONSTANT, /* `constant` */
    TG_SIZE_DIM,      /* the value of TgImage.dims[a] */
    TG_SIZE_SM_COUNT, /* the GPU's SMs, or the threads of the CPU's pool */
    TG_SIZE_ADD,
    TG_SIZE_MUL,
    TG_SIZE_DIV, /* rounds down; 0 when b is 0 */
    TG_SIZE_MOD, /* has the sign of b; 0 when b is 0 */
    TG_SIZE_MIN,
    TG_SIZE_MAX,
    TG_SIZE_NONNEGATIVE, /* 1 when a >= 0, else 0 */
    TG_SIZE_RANK,        /* of this process */
    TG_SIZE_FLOAT        /* the TgFloatOp `constant`; b repeats a if there is one operand */
} TgSizeOp;

/* An f64 is held as its bits. */
typedef enum {
    TG_FLOAT_ADD,
    TG_FLOAT_MUL,
    TG_FLOAT_DIV,
    TG_FLOAT_POW,
    TG_FLOAT_MIN,
    TG_FLOAT_MAX,
    TG_FLOAT_SQRT,
    TG_FLOAT_LOG2,
    TG_FLOAT_OF_INTEGER,
    /* From here on each gives an integer, which saturates at 2^62 and is 0 for NaN. */
    TG_FLOAT_FLOOR,
    TG_FLOAT_CEIL,
    TG_FLOAT_TRUNC,
    TG_FLOAT_ROUND /* to even */
} TgFloatOp;

/* One step of the program that computes every size from the dims. Operands precede their users. */
typedef struct {
    int32_t op;
    TgSizeRef a, b;
    int32_t reserved;
    int64_t constant;
} TgSize;

static inline bool tg_size_has_operands(const TgSize *size)
{
    return size->op != TG_SIZE_CONSTANT && size->op != TG_SIZE_DIM && size->op != TG_SIZE_SM_COUNT &&
           size->op != TG_SIZE_RANK;
}

/* Returns the second operand, which for a unary operation is the first again. */
static inline TgSizeRef tg_size_second(const TgSize *size)
{
    return size->op == TG_SIZE_NONNEGATIVE ? size->a : size->b;
}

typedef struct {
    int64_t min, max;
    TgString name;
    int32_t is_measured; /* no input gives it: a step does, from data */
    TgSpan dependents;   /* of a measured dim, the TgSizeRef of each size that depends on it, in order */
} TgDim;

typedef enum {
    TG_BUFFER_INPUT,
    TG_BUFFER_OUTPUT,
    TG_BUFFER_WEIGHT,    /* read from the checkpoint under `name`; shared by all contexts */
    TG_BUFFER_DERIVED,   /* written once by TgImage.load; shared by all contexts */
    TG_BUFFER_STATE,     /* one for each context; starts from the checkpoint's `name`, else as zeros */
    TG_BUFFER_TEMPORARY, /* lives in the workspace from `first_step` to `last_step`, both included */
    TG_BUFFER_COUNTERS   /* constant in size, for each context and stream; zeros between kernels */
} TgBufferKind;

/* Inputs, outputs, weights and state are contiguous. Weights, derived weights and state have constant sizes.
 */
typedef struct {
    int32_t kind;
    int32_t dtype;
    TgString name;
    TgString type; /* as the user wrote it, such as "f32[B, 768]" */
    TgSpan shape;  /* of TgSizeRef */
    TgSizeRef bytes;
    int32_t first_step, last_step; /* of a temporary, in the entry that owns it */
    int32_t load_only;             /* a weight that no entry reads, so it can go once `load` has run */
    /* A weight, state or input of which each rank has an equal part. `shape` and `bytes` describe the part.
     */
    int32_t is_sharded, shard_axis;
    /* The image has the bytes of the whole tensor. A weight always takes them, and a state unless the
     * checkpoint has it. */
    int32_t is_carried;
    TgSpan contents;
} TgBuffer;

/* A tiled TMA descriptor. Axis 0 is the contiguous one. What lies outside reads as zero, and an f32 is
 * rounded to TF32. */
typedef struct {
    int32_t buffer;
    int32_t dtype;
    int32_t rank;
    int32_t swizzle_bytes; /* 0, 32, 64 or 128 */
    TgSizeRef offset_bytes;
    TgSizeRef sizes[TG_MAX_MAP_RANK];
    TgSizeRef stride_bytes[TG_MAX_MAP_RANK]; /* entry 0 is unused */
    int32_t box[TG_MAX_MAP_RANK];
} TgTensorMap;

typedef enum {
    TG_ARGUMENT_BUFFER,     /* the address of TgImage.buffers[index] */
    TG_ARGUMENT_SIZE,       /* TgImage.sizes[index], as an int64_t */
    TG_ARGUMENT_TENSOR_MAP, /* TgImage.tensor_maps[index]: a CUtensorMap by value; a pointer in the simulation
                             */
    TG_ARGUMENT_FAULTS      /* the address of the context's TgFault array */
} TgArgumentKind;

typedef struct {
    int32_t kind;
    int32_t index;
    int32_t is_written;  /* the kernel stores into this buffer */
    int32_t is_constant; /* the kernel may read it before it waits for the kernel before */
} TgArgument;

/* A kernel whose check number n fails stores the value and a nonzero `raised` into element n + 1 of the
 * TgFault array, and a nonzero `raised` into element 0. It uses plain stores and carries on harmlessly. */
typedef struct {
    int64_t raised;
    int64_t value;
} TgFault;

typedef enum {
    TG_CHECK_INDEX,    /* the value is out of range for an axis of `limit` elements */
    TG_CHECK_DIVISOR,  /* an integer was divided by zero */
    TG_CHECK_ASSERTION /* an assertion does not hold */
} TgCheckKind;

typedef struct {
    int32_t kind;
    TgSizeRef limit;
    TgString location; /* "file:line:column" */
    TgString line;     /* the text of that line */
    TgString message;  /* of an assertion; may be empty */
    int32_t
        place[2]; /* its position among the entry's operations, or that of the choice or loop and its own */
} TgCheck;

/* An assertion on dims, which is checked before a call runs. */
typedef struct {
    TgSizeRef holds; /* 1 or 0 */
    TgString text;   /* such as "N % 4 == 0" */
    TgString location, line, message;
} TgCondition;

typedef struct {
    TgString name;        /* also its symbol in the code */
    int32_t threads;      /* 0 if it is hand-written: each step then has a `shape` */
    int32_t shared_bytes; /* dynamic shared memory */
    int32_t cluster;      /* blocks in a cluster, or 1 */
    /* The kernel runs griddepcontrol.wait, so programmatic dependent launch (PDL) may start it before its
     * predecessor has ended. */
    int32_t uses_pdl;
    TgSpan cubin; /* of bytes; empty unless the target is cuda */
    TgSpan ptx;   /* of bytes, the last a NUL; may be empty */
    /* The bytes of a code object for hip, or of SPIR-V for opencl. There the kernel's parameters are a buffer
     * with one word for each TgArgument, its shared memory, and a buffer for each TgArgument that is an
     * address. Such a word is an offset. */
    TgSpan module;
} TgKernel;

typedef enum {
    /* One launch, on a one-dimensional grid unless it has a `shape`. It is skipped when `blocks` is 0. */
    TG_STEP_LAUNCH,

    /* These govern the next `length` steps, nested ones included: they decide whether and how often those
     * run. Their one argument is a buffer with a bool. */
    TG_STEP_IF,
    TG_STEP_UNLESS,
    TG_STEP_WHILE, /* tests before each round, and also ends once a check has failed */

    /* These start a collective, with NCCL's meaning, beside the steps that follow. Their two arguments are
     * the source, of `blocks` elements, and the target. Both are contiguous, and parts lie in the order of
     * the ranks. Only the first two kinds may work in place. Neighbours run as one group, so they must be
     * independent. */
    TG_STEP_ALL_REDUCE,
    TG_STEP_BROADCAST,
    TG_STEP_REDUCE, /* gives zeros off the root */
    TG_STEP_ALL_GATHER,
    TG_STEP_REDUCE_SCATTER,
    TG_STEP_ALL_TO_ALL,

    /* Waits for the collective `length` steps before it, and for all earlier ones. The same step governs both
     * the wait and that collective. */
    TG_STEP_WAIT,

    /* Waits for the steps before it, and gives `dim` the value of the int64_t in its one argument. The shapes
     * of inputs, outputs and state never depend on such a dim. */
    TG_STEP_MEASURE
} TgStepKind;

/* The operator of a collective that reduces. The elements are never bool, i16 or 8-bit floats. The order is
 * that of ncclRedOp_t. */
typedef enum { TG_COMBINE_SUM, TG_COMBINE_PROD, TG_COMBINE_MAX, TG_COMBINE_MIN, TG_COMBINE_AVG } TgCombiner;

/* Stream 0 is the caller's. The other streams run only launches. */
enum { TG_STREAMS = 4 };

/* The stream order of a launch: its stream, and the events that it waits for and records. It holds even where
 * the launch is skipped, and all zeros means the caller's stream with no events. Every stream is joined
 * before a step that is no launch, at the end of a governed range of steps, and at the end of the call. */
typedef struct {
    int32_t stream;
    int32_t forks;              /* bits of the streams that first wait for all that stream 0 has so far */
    int32_t awaits[TG_STREAMS]; /* unless 0, it waits for that stream's launch this many steps before it */
    int32_t is_awaited;
    int32_t joins; /* bits of the streams that stream 0 afterwards waits for */
} TgStreamOrder;

/* How a hand-written kernel is launched. */
typedef enum {
    TG_SHAPE_GRID, /* x, y and z */
    TG_SHAPE_BLOCK = 3,
    TG_SHAPE_SHARED = 6,
    TG_SHAPE_MISFIT, /* 0, or the number of an integer argument that its parameter can't hold, from 1 */
    TG_SHAPE_COUNT
} TgShapePart;

typedef struct {
    int32_t kernel; /* of a launch */
    TgSizeRef blocks;
    TgSpan shape;     /* of TgSizeRef, by TgShapePart; empty for a generated kernel */
    TgSpan arguments; /* of TgArgument */
    TgString sources; /* the source lines fused into it, such as "gpt2.tg:12, gpt2.tg:14" */
    TgSizeRef bytes;  /* read and written, at least */
    TgSizeRef flops;
    int32_t origin; /* the step of the plan's entry that it comes from, which may make several launches */
    int32_t kind, length;
    int32_t combiner, root;
    int32_t dim; /* of a measure */
    TgStreamOrder order;
} TgStep;

/* Each dim of an entry can be solved from the shapes of its inputs, taken in some order: it is the only
 * unknown in a size that never falls as the dim grows. */
typedef struct {
    TgString name;
    TgSpan dims;        /* of int32_t, indices into TgImage.dims */
    TgSpan inputs;      /* of int32_t, indices into TgImage.buffers */
    TgSpan outputs;     /* of int32_t, indices into TgImage.buffers */
    TgSpan temporaries; /* of int32_t, indices into TgImage.buffers, by `first_step` */
    TgSpan steps;       /* of TgStep */
    TgSpan conditions;  /* of TgCondition; each may take those before it for granted */
} TgEntry;

typedef struct {
    int32_t target;
    TgString arch;     /* such as "sm_90a", "spirv64" or "x86-64-v3" */
    int32_t sm_count;  /* that the kernels were planned for, and that the simulation has by default */
    int32_t warp_size; /* 0 means 32 */
    TgSpan dims, sizes, buffers, tensor_maps, checks, kernels, entries;
    TgEntry load;         /* computes the derived weights; has no inputs, outputs or dims */
    int32_t world_size;   /* the ranks that run it together; 0 means 1 */
    uint64_t fingerprint; /* a hash of the plan and the contents, by which ranks recognize another build */
} TgImage;

/* A kernel in host code. `arguments` holds one word for each TgArgument of the step. On the CPU it is called
 * once for each block, from any thread. In the simulation it is called once for each thread of each block. */
typedef void (*TgHostKernel)(const uint64_t *arguments, int64_t block);

/* The operations of one kind of device. A program refers to one, so that only that one is linked. */
typedef struct TgDeviceOps TgDeviceOps;
extern const TgDeviceOps tg_cpu_device, tg_cuda_device, tg_sim_device, tg_opencl_device, tg_hip_device;

/* The one symbol that a compiled object defines. In an executable its name is `tg_program`. */
typedef struct TgProgram {
    const TgImage *image;
    const TgDeviceOps *device;
    const TgHostKernel *host_kernels; /* parallel to TgImage.kernels; NULL for a device's own code */
    const struct TgProgram *next;     /* the same program for the next best architecture, or NULL */
} TgProgram;

#endif
