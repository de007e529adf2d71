/* From the shapes of a call's inputs to its dims, and from those to every size. */
#ifndef TG_RUNTIME_SIZES_H
#define TG_RUNTIME_SIZES_H

#include "runtime/image.h"
#include "runtime/tensor.h"

/* The value of a dim, or of a size that depends on one, while it is not known. */
#define TG_UNKNOWN INT64_MIN

/* One size of a declared shape, or TG_UNKNOWN. With `dims` NULL, no dim is known. */
int64_t tg_declared_size(const TgImage *image, TgSizeRef size, const int64_t *dims);

/* The type and shape of an input, output, weight or state, with -1 for what is not known and no data. */
TgTensor tg_declared_tensor(const TgImage *image, const TgBuffer *buffer, const int64_t *dims);

/* Finds as many of the unknown `dims` as the inputs decide, then checks every shape that can be checked.
 * An input whose `ndim` is TG_NONE is absent. */
TgStatus tg_solve_dims(const TgImage *image, const TgEntry *entry, const TgTensor *inputs, int64_t *dims,
                       TgError *error);

/* Checks that the value of a dim is in its range. */
TgStatus tg_check_dim(const TgImage *image, int dim, int64_t value, TgError *error);

/* Checks the shape of a tensor for `buffer`, as far as the dims are known. */
TgStatus tg_check_shape(const TgImage *image, const TgBuffer *buffer, const TgTensor *tensor,
                        const int64_t *dims, TgError *error);

/* Fails with a message that gives the tensor's type and the declared one. */
TgStatus tg_fail_mismatch(const TgImage *image, const TgBuffer *buffer, const TgTensor *tensor,
                          const int64_t *dims, TgError *error);

const char *tg_buffer_kind_name(const TgBuffer *buffer);

/* Puts "input 'x' " before a message that lacks a subject, and returns `status`. */
TgStatus tg_blame(const TgImage *image, const TgBuffer *buffer, TgStatus status, TgError *error);

/* Runs the whole size program. A dim that is unknown counts as its least value. */
TgStatus tg_evaluate_sizes(const TgImage *image, const int64_t *dims, int64_t processors, int rank,
                           int64_t *sizes, TgError *error);

#endif
