/* What Hopper's matmul kernel can do. Fusion asks before it gives a product's epilogue a reduction, which no
 * other kernel has. */
#ifndef TG_IR_PRODUCTS_H
#define TG_IR_PRODUCTS_H

#include "ir/plan.h"

enum {
    MAX_PRODUCTS = 2,     /* in one kernel */
    PIECE_COLUMNS = 64,   /* of a row, which a SCALAR_REDUCE in a matmul joins; the last may have fewer */
    PRODUCT_RUN_ROWS = 16 /* Store.run in a matmul */
};

bool kernel_suits_wgmma(Context *ctx, const Kernel *kernel);

#endif
