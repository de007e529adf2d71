#include "ir/target/target.h"

#include <string.h>

#include "ir/base/arena.h"

/* The times of a launch and of an event are an H100's, and stand for every GPU. */
#define NVIDIA(name, ptx, toolkit)                                                                          \
    .kind = TARGET_CUDA, .arch = (name), .is_gpu = true, .block_threads = 1024, .has_shuffles = true,       \
    .has_grid_sync = true, .has_narrow_atomics = true, .has_async_copy = true, .has_streams = true,         \
    .vector_bytes = 16, .warp_size = 32, .sm_registers = 1 << 16, .sm_partitions = 4,                       \
    .register_granule = 256, .shared_granule = 128, .reserved_shared_bytes = 1 << 10, .l2_line_bytes = 128, \
    .launch_time = 2.5, .event_time = 1, .ptx_version = (ptx), .least_toolkit = (toolkit), .mma = &MMA_SYNC

/* A portable architecture's blocks take no more shared memory than every later GPU has. */
#define PORTABLE(name, ptx, toolkit) \
    NVIDIA(name, ptx, toolkit), .block_shared_bytes = 99 << 10, .is_portable = true

/* The PTX ISA gives all of these to sm_90 and every later target. The portable size of a cluster is 8, but a
 * GPU with as few SMs as a Jetson's may allow less. */
#define SINCE_HOPPER(cluster)                                                         \
    .max_cluster = (cluster), .has_stmatrix = true, .has_tma = true, .has_pdl = true, \
    .has_packed_half = true, .has_vector_atomics = true

#define AMPERE(name) PORTABLE(name, 81, 124), .max_cluster = 1
#define BLACKWELL(name, ptx, toolkit) PORTABLE(name, ptx, toolkit), SINCE_HOPPER(8)

/* The limits of a compute capability, as cuda::arch_traits in NVIDIA's CCCL gives them. */
#define SM(warps, blocks, shared_kib) \
    .sm_warps = (warps), .sm_blocks = (blocks), .sm_shared_bytes = (shared_kib) << 10

/* A device's published figures, with its rates in GB/s and TFLOP/s. */
#define DEVICE(name, sms, l2_mib, memory, f32, tensor)                                            \
    .device = (name), .sm_count = (sms), .l2_bytes = (l2_mib) << 20, .byte_rate = (memory) * 1e3, \
    .flop_rate = (f32) * 1e6, .tensor_flop_rate = (tensor) * 1e6

#define AMD(name, wave, atom)                                                                      \
    .kind = TARGET_HIP, .arch = (name), .is_gpu = true, .vector_bytes = 16, .warp_size = (wave),   \
    .block_threads = 1024, .block_shared_bytes = 64 << 10, .max_cluster = 1, .l2_line_bytes = 128, \
    .launch_time = 2.5, .mma = &(atom), .has_shuffles = true, .has_narrow_atomics = true

#define H100_SXM SM(64, 32, 228), DEVICE("an H100", 132, 50, 3350, 67, 989)

/* This CPU has two 8-wide FMA units in each core, and two channels of DDR5-4800. No pass asks for its cache.
 */
#define DESKTOP_CPU DEVICE("8 cores at 3 GHz", 8, 0, 76.8, 0.768, 0.768), .l2_line_bytes = 64

/* The first of each kind is its default. The tensor rates of the Jetsons and the GB10 are published only for
 * narrower types, and are scaled from those. A B300 is taken to be a B200 in these figures. */
static const Target ARCHITECTURES[] = {
    {.arch = "x86-64-v3", .vector_bytes = 32, DESKTOP_CPU},
    {.arch = "x86-64-v4", .vector_bytes = 64, DESKTOP_CPU},
    {NVIDIA("sm_90a", 81, 124), H100_SXM, .block_shared_bytes = 227 << 10, .wgmma = &WGMMA,
     .gemm_rates = &H100_GEMM_RATES, SINCE_HOPPER(8)},
    {AMPERE("sm_80"), SM(64, 32, 164), DEVICE("an A100", 108, 40, 2040, 19.5, 312)},
    {AMPERE("sm_86"), SM(48, 16, 100), DEVICE("an A40", 84, 6, 696, 37.4, 149.7)},
    {AMPERE("sm_87"), SM(48, 16, 164), DEVICE("a Jetson AGX Orin", 16, 4, 204.8, 5.3, 42.5)},
    {AMPERE("sm_89"), SM(48, 24, 100), DEVICE("an RTX 4090", 128, 72, 1008, 82.6, 165.2)},
    {PORTABLE("sm_90", 81, 124), SINCE_HOPPER(8), H100_SXM},
    {BLACKWELL("sm_100", 87, 128), SM(64, 32, 228), DEVICE("a B200", 148, 126, 7700, 75, 2250)},
    {BLACKWELL("sm_103", 88, 129), SM(64, 32, 228), DEVICE("a B300", 148, 126, 7700, 75, 2250)},
    {PORTABLE("sm_110", 90, 130), SINCE_HOPPER(4), SM(48, 24, 228),
     DEVICE("a Jetson Thor", 20, 32, 273, 8.06, 258)},
    {BLACKWELL("sm_120", 87, 128), SM(48, 24, 100), DEVICE("an RTX 5090", 170, 96, 1792, 104.8, 209.5)},
    {BLACKWELL("sm_121", 88, 129), SM(48, 24, 100), DEVICE("a GB10", 48, 24, 273, 31, 125)},
    {.kind = TARGET_OPENCL,
     .arch = "spirv64",
     .is_gpu = true,
     .vector_bytes = 16,
     .warp_size = 32,
     .block_threads = 256,
     .block_shared_bytes = 32 << 10,
     .max_cluster = 1,
     .l2_line_bytes = 64,
     .launch_time = 2.5,
     DEVICE("an Arc A770", 32, 16, 560, 19.7, 19.7)},
    {AMD("gfx942", 64, MFMA), DEVICE("an MI300X", 304, 32, 5300, 163.4, 1307.4)},
    {AMD("gfx1100", 32, WMMA_RDNA3), DEVICE("an RX 7900 XTX", 96, 6, 960, 61.4, 123)},
    {AMD("gfx1201", 32, WMMA_RDNA4), DEVICE("an RX 9070 XT", 64, 8, 640, 48.7, 195)},
};

bool target_takes(TargetKind kind, const Target *architecture)
{
    if (kind == TARGET_CUDA_SIM)
        return architecture->kind == TARGET_CUDA || architecture->kind == TARGET_HIP;
    return architecture->kind == kind;
}

bool target_init(Target *target, TargetKind kind, const char *arch)
{
    for (const Target *each = ARCHITECTURES; each < ARCHITECTURES + COUNT_OF(ARCHITECTURES); each++) {
        if (target_takes(kind, each) && (!arch || strcmp(arch, each->arch) == 0)) {
            *target = *each;
            target->kind = kind;
            return true;
        }
    }
    return false;
}

const Target *target_architecture(int number)
{
    return number < COUNT_OF(ARCHITECTURES) ? &ARCHITECTURES[number] : NULL;
}
