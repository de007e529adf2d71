/* The image of a compiled plan. */
#ifndef TG_BACKEND_IMAGE_IMAGE_H
#define TG_BACKEND_IMAGE_IMAGE_H

#include "backend/jobs.h"

/* `lowerings` is parallel to the plan's kernels, and `jobs` holds all their launches, in order. */
Bytes image_write(const Plan *plan, Target target, const Lowering *lowerings, JobList jobs);

#endif
