/* A warp's way to its weights. A band is 16 lines of them, which are the rows of the tensor cores' left
 * operand. A span of each goes through a slot in shared memory that is the warp's own, and is decoded in
 * registers. */
#ifndef TG_BACKEND_GPU_CODED_BAND_H
#define TG_BACKEND_GPU_CODED_BAND_H

#include "backend/gpu/coded/codes.h"
#include "backend/gpu/mma_product.h"

enum { BLOCK_REGISTERS = 4 };

/* A lane has a line in each half. They may belong to different matrices, whose codes are alike. */
typedef struct {
    const Codes *codes[2];
    Point lines[2];
} Band;

int band_slot_bytes(const Codes *codes);

/* Starts asynchronous copies. The lanes must meet between their end and band_read, and between that and the
 * next fetch into the slot. */
void band_fetch(Emitter *e, const Band *band, Value span, Value slot);

typedef struct {
    const Codes *codes;
    Value words[2], scales[2];
} BandSpan;

BandSpan band_read(Gen *g, const Codes *codes, Value slot);

/* The span's block of 16 inputs that has this number, as a vector of registers. It still lacks its group's
 * scale. */
Value band_decode(Gen *g, const BandSpan *span, int block);
Value band_scale(Gen *g, const BandSpan *span, int half, int block); /* an f32 */
void band_decode_scaled(Gen *g, const BandSpan *span, int block, Value *parts);

/* A vector of the other factor, as one for each plane. */
void split_planes(Gen *g, const Codes *codes, Value inputs, Value *planes);

#endif
