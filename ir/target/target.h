/* All that the compiler knows of the machine that it compiles for. */
#ifndef TG_IR_TARGET_TARGET_H
#define TG_IR_TARGET_TARGET_H

#include <stdbool.h>

#include "ir/target/atom.h"
#include "ir/target/gemm_rates.h"

typedef enum { TARGET_CPU, TARGET_CUDA, TARGET_CUDA_SIM, TARGET_OPENCL, TARGET_HIP } TargetKind;

typedef struct {
    TargetKind kind;
    const char *arch;
    bool is_gpu; /* real or simulated */

    /* These are the facts of the architecture. A CPU's cores count as its SMs. */
    int sm_count;            /* that the kernels are planned for; they are right on any number */
    int vector_bytes;        /* of the widest access */
    int warp_size;           /* in threads */
    int block_threads;       /* the most that a block may have */
    int sm_registers;        /* of 32 bits, which the resident threads share */
    int sm_shared_bytes;     /* which the resident blocks share */
    int block_shared_bytes;  /* that a block may take on every GPU that runs the architecture's code */
    int sm_warps, sm_blocks; /* the most that are resident */
    int sm_partitions;       /* each has a share of the registers, and a warp takes all of its own from one */
    int register_granule, shared_granule; /* in which a warp gets registers, and a block bytes */
    int reserved_shared_bytes;            /* that the system adds to each block's */
    int l2_line_bytes;
    int ptx_version;   /* 81 for PTX 8.1; kept low, so that old drivers can compile the kernels */
    int least_toolkit; /* 124 if the CUDA Toolkit must be 12.4 or later */

    /* These are the figures of a typical device, for the cost model. Rates are peaks, for each microsecond.
     */
    const char *device; /* as a sentence names it: "an H100" */
    int l2_bytes;
    double byte_rate;        /* of its memory */
    double flop_rate;        /* in f32, without the tensor cores */
    double tensor_flop_rate; /* in dense matmuls of 16-bit floats that accumulate in f32 */
    double launch_time;      /* the microseconds that a kernel with nothing to do takes in a CUDA graph */
    double event_time;       /* the microseconds that waiting for another stream adds */

    /* These are the features that kernels may use. */
    const MmaAtom *mma, *wgmma; /* of a warp and of a warpgroup, or NULL */
    int max_cluster;            /* in blocks; 1 without clusters */
    bool has_shuffles; /* a warp's lanes exchange registers; without them a warp is only a range of threads */
    bool has_grid_sync; /* the blocks of a launch see each other's stores, and a running one always goes on */
    bool has_narrow_atomics; /* they take floats, and integers of fewer than 32 bits */
    bool has_async_copy;     /* cp.async */
    bool has_streams;
    bool has_stmatrix;
    bool has_tma;
    bool has_pdl; /* programmatic dependent launch: a kernel may start before the one before it ends */
    bool has_packed_half;    /* one instruction adds or multiplies a pair of either 16-bit float */
    bool has_vector_atomics; /* one instruction adds up to four f32s to memory */
    bool is_portable;        /* a later GPU can compile its PTX */

    const GemmRates *gemm_rates; /* for the cost model of the wgmma GEMM; NULL without `wgmma` */

    /* These are the user's choices. */
    bool uses_tf32;         /* f32 matmuls may round their operands to 11 bits */
    bool convolves_in_tf32; /* so may convolutions, which `uses_tf32` leaves out */
    bool is_deterministic;  /* no result may depend on the order in which threads happen to run */
    bool has_line_info;     /* kernels say which source line each instruction comes from */
} Target;

/* What a matmul is part of. As in PyTorch, a Fourier transform is never rounded to TF32. */
typedef enum { MATMUL_PLAIN, MATMUL_OF_CONVOLUTION, MATMUL_OF_FFT } MatmulUse;

static inline bool target_allows_tf32(const Target *target, MatmulUse use)
{
    return use == MATMUL_OF_CONVOLUTION ? target->convolves_in_tf32
                                        : use == MATMUL_PLAIN && target->uses_tf32;
}

/* The kernels of the other targets are functions of the host. */
static inline bool target_has_device_code(const Target *target)
{
    return target->kind != TARGET_CPU && target->kind != TARGET_CUDA_SIM;
}

/* A block has 64 KiB on AMD's GPUs, and OpenCL promises only 32. Both need smaller tiles. */
static inline bool target_is_short_of_shared(const Target *target)
{
    return target->is_gpu && target->block_shared_bytes < 96 << 10;
}

/* TF32, ldmatrix and the kernels for quantized weights all come with NVIDIA's atom. */
static inline bool target_has_mma_sync(const Target *target)
{
    return target->mma == &MMA_SYNC;
}

/* Whether the architecture is one of those that this kind of target takes. */
bool target_takes(TargetKind kind, const Target *architecture);

/* `arch` may be NULL for the default. Returns false if it is not an architecture of that kind of target. */
bool target_init(Target *target, TargetKind kind, const char *arch);

/* Goes through all architectures. It gives NULL after the last. */
const Target *target_architecture(int number);

#endif
