/* Each k-tile has new pixels, and finding a pixel's place in its image takes several divisions. So a thread
 * takes few lines, and many vectors of each. */
#include "backend/gpu/tile/patches.h"

#include "backend/emit/split.h"

enum { LINE_LANES = 4 };

void source_gather_pixels(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const SharedTile *tile = &source->tile;
    Scalar load = matrix_gather(ctx, source->scalar, kernel_var(ctx, e->kernel, tile->along));
    int lanes = LINE_LANES;
    int width = VECTOR_BYTES / dtype_bytes(tile->dtype), lines = (int)(thread->max + 1) / lanes;
    ASSERT(load && tile->lines % lines == 0 && tile->length % (lanes * width) == 0);
    Position own = modes_at(ctx, (Mode[MAX_MODES]){{lanes, 0, width}, {lines, 1, 0}}, thread);
    Value address = gen_opi(g, OP_ADD, stage, source->offset);
    for (int first = 0; first < tile->lines; first += lines) {
        Expr line = expr_offset(ctx, own.row, first);
        for (int start = 0; start < tile->length; start += lanes * width) {
            Expr position = expr_offset(ctx, own.column, start);
            Point point = tile_point(e, origin, tile->along, position, width);
            point = tile_point(e, point, tile->across, line, 1);
            SharedPlace to = shared_tile_place(e, tile, address, tile->across, line, position);
            Place from = emit_place(e, &point, load->index, load->mask,
                                    ROLE_BIT(tile->along) | ROLE_BIT(tile->across));
            gpu_copy_async(g, gen_opi(g, OP_ADD, to.address, to.offset), launch_argument(e, load->number),
                           from, VECTOR_BYTES);
        }
    }
}
