/* The cost model: a roofline over the figures in Target. Fusion, the streams pass and `tgc explain` all judge
 * by it. Times are in microseconds. */
#ifndef TG_IR_TARGET_COST_H
#define TG_IR_TARGET_COST_H

#include "ir/plan/plan.h"
#include "ir/target/target.h"

typedef struct {
    double bytes, flops;
    bool is_on_tensor_cores; /* its arithmetic is that of matmuls of 16-bit or 8-bit floats */
    bool is_fp8;             /* which go twice as fast */
    const Kernel *kernel;
    Scalar f32_matmul; /* NULL, or one that the target may run on the tensor cores */
} Work;

/* The kernel's work at the largest dims. */
Work kernel_work(Context *ctx, const Kernel *kernel);

/* The time below which no kernel can do the work: that of its bytes or of its FLOPs, at the peak rates. */
typedef struct {
    double time;
    bool is_arithmetic; /* the FLOPs set it, not the bytes */
} Bound;

Bound cost_bound(const Target *target, Work work);

/* How long the work is likely to keep the whole device busy. A launch takes Target.launch_time on top. */
double cost_busy_time(const Target *target, Work work);

/* The two rates at which fusion trades: the most bytes that memory moves during one launch, and the
 * operations that take as long as one byte does. Both are rounded to powers of two. */
double cost_bytes_per_launch(const Target *target);
int cost_operations_per_byte(const Target *target);

typedef struct {
    int blocks, percent; /* on one SM, and their share of its warps */
    const char *limit;   /* what the SM runs out of */
} Occupancy;

/* `registers` is for each thread, and the other two figures are for each block. */
Occupancy cost_occupancy(const Target *gpu, int threads, int registers, int shared_bytes);

#endif
