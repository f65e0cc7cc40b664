// sample: fills a mini-batch from decoded images: crop, flip, rotation, mosaic and colour.
//
// Reads    script: a Picture per image from byte `first` on, and the boxes that they refer to
//          pixels: images as rows of 8-bit RGB or, except on a CPU, as a JPEG's planes of Y, Cb and Cr
// Writes   input[batch][height][width][4], boxes[batch][max_boxes], counts[batch] (overwritten)
// Defines  GREY (one channel, not three); RUN, the pixels that a work-item writes
// Launch   axis 1 is the image; a group on axis 0 covers RUN pixels per item
// Edges    any size; what lies outside a source image takes its tile's `fill`
//
// Interpolates bilinearly without antialiasing, as Darknet does. A pixel that is hit squarely, with
// no change of colour, gives exactly value / 255.

// These mirror the structs in src/ops/sample.rs.
typedef struct {
    float4 to_x, to_y; // source column and row = x * .x + y * .y + .z, up to .w
    float4 fill;
    float4 colour;     // hue shift from 0 to 6; saturation; exposure; whether any applies
    uint4 image;       // first byte / 16, width, height; for planes 4, + 1 and + 2 if Cb and Cr are halved across and down
} Tile;

typedef struct {
    uint cut_x, cut_y, first_word, count;
    Tile tiles[4]; // top left, top right, bottom left, bottom right of the cut
} Picture;

#define TRUTH_WORDS 5
// Rounding can put an image's edge this far outside it.
#define MARGIN 0.01f

INLINE float4 rgb_at(__global const uchar *p) {
#if IS_CPU // one load; the byte past the last pixel is padding
    return convert_float4(vload4(0, p));
#else
    return (float4)(p[0], p[1], p[2], 0.0f);
#endif
}

// A CPU looks pixels up one by one, and then recolours a vector of them.
#if IS_CPU
#define LANES 16
typedef float16 floats;
#else
#define LANES 1
typedef float floats;
#endif
typedef union { floats all; float lane[LANES]; } Lanes;

// Shifts hue and scales saturation and value, on a scale of 0 to 255.
INLINE void recolour(Lanes *rgb, const Lanes *colour) {
    floats r = rgb[0].all, g = rgb[1].all, b = rgb[2].all, zero = 0.0f, one = 1.0f, tiny = 1e-6f;
    floats high = LARGER(r, LARGER(g, b)), range = high - LESSER(r, LESSER(g, b));
    floats sector = high == r ? zero : high == g ? 2.0f * one : 4.0f * one;
    floats lean = high == r ? g - b : high == g ? b - r : r - g;
    floats hue = sector + DIVIDE(lean, LARGER(range, tiny)) + colour[0].all;
    hue = hue > 5.0f ? hue - 6.0f : hue;
    floats saturation = DIVIDE(range, LARGER(high, tiny)) * colour[1].all, value = high * colour[2].all;
    value = LESSER(value, 255.0f * one);
    floats chroma = value * LESSER(saturation, one);
    EACH(c, 3) {
        // A channel is full within one sixth of a turn of its own hue, and least beyond two.
        floats fade = 2.0f - fabs(fabs(hue - 2.0f * c) - 3.0f);
        fade = LARGER(fade, zero);
        rgb[c].all = colour[3].all != 0.0f ? value - chroma * LESSER(fade, one) : rgb[c].all;
    }
}

// The 2x2 values of a plane around a place, which may lie just outside it.
typedef struct {
    uint first, width;
    float2 share;
} Square;

INLINE Square square_at(uint2 size, float2 at) {
    const int2 low = min(convert_int2(at), as_int2(size - 2));
    return (Square){low.y * size.x + low.x, size.x, fmin(fmax(at - convert_float2(low), 0.0f), 1.0f)};
}

INLINE float interpolated(__global const uchar *pixels, uint plane, Square square) {
    __global const uchar *top = pixels + (plane + square.first), *bottom = top + square.width;
    // These bits are those of 256 more than each value, and cost less than a conversion.
    const float4 v = as_float4((uint4)(top[0], top[1], bottom[0], bottom[1]) * 0x8000u + 0x43800000u);
    const float2 columns = v.lo + (v.hi - v.lo) * square.share.y;
    return columns.x + (columns.y - columns.x) * square.share.x - 256.0f;
}

// A halved plane's values lie midway between their pixels.
INLINE float4 planes_at(__global const uchar *pixels, uint4 image, float2 at) {
    const uint2 halved = (uint2)(image.w, image.w >> 1) & 1, size = (image.yz + halved) >> halved;
    const Square luma = square_at(image.yz, at), chroma = square_at(size, select(at, at * 0.5f - 0.25f, halved != 0));
    const uint cb = image.y * image.z, cr = cb + size.x * size.y;
    return (float4)(interpolated(pixels, 0, luma), interpolated(pixels, cb, chroma), interpolated(pixels, cr, chroma), 0.0f);
}

INLINE float4 planes_to_rgb(float4 c) {
    const float cb = c.y - 128.0f, cr = c.z - 128.0f;
    const float3 rgb = (float3)(c.x + 1.402f * cr, c.x - 0.344136f * cb - 0.714136f * cr, c.x + 1.772f * cb);
    return (float4)(fmin(fmax(rgb, 0.0f), 255.0f), 0.0f);
}

INLINE float4 look_up(__global const uchar *pixels, __global const Tile *tile, float x, float y) {
    float4 to_x = tile->to_x, to_y = tile->to_y;
    uint4 image = tile->image;
    float u = x * to_x.x + y * to_x.y + to_x.z, last_u = to_x.w;
    float v = x * to_y.x + y * to_y.y + to_y.z, last_v = to_y.w;
    const bool inside = u >= -MARGIN && v >= -MARGIN && u <= last_u + MARGIN && v <= last_v + MARGIN;
    pixels += 16 * (size_t)image.x;
    if (!IS_CPU && image.w) return planes_to_rgb(inside ? planes_at(pixels, image, (float2)(u, v)) : tile->fill);
    if (!inside) return tile->fill;
    int column = (int)u, row = (int)v;
    __global const uchar *top = pixels + 3 * (row * image.y + column);
    __global const uchar *bottom = top + (row + 1 < image.z ? 3 * image.y : 0);
    int right = column + 1 < image.y ? 3 : 0;
    float across = LARGER(u - column, 0.0f), down = LARGER(v - row, 0.0f);
    float4 a = rgb_at(top), b = rgb_at(top + right), c = rgb_at(bottom), d = rgb_at(bottom + right);
    a += (b - a) * across;
    c += (d - c) * across;
    return a + (c - a) * down;
}

__kernel void sample(__global const uint *restrict script, uint first,
                     __global const uchar *restrict pixels, __global stored *restrict input,
                     __global uint *restrict boxes, __global uint *restrict counts, uint max_boxes,
                     uint width, uint height) {
    uint image = get_global_id(1), area = width * height;
    __global const Picture *picture = (__global const Picture *)(script + first / 4) + image;
    uint4 head = *(__global const uint4 *)picture;

    if (get_global_id(0) == 0) counts[image] = head.w;
    for (uint word = get_global_id(0); word < head.w * TRUTH_WORDS; word += get_global_size(0))
        boxes[image * max_boxes * TRUTH_WORDS + word] = script[head.z + word];

    uint items = get_local_size(0), at = get_group_id(0) * items * RUN + get_local_id(0);
    uint x = at % width, y = at / width, step_x = items % width, step_y = items / width;
#if !IS_CPU // A GPU's run is short, and its loads overlap if nothing ends it early.
#pragma unroll
#endif
    for (uint run = 0; run < RUN && (!IS_CPU || at < area); run += LANES) {
        Lanes rgb[3], colour[4];
        bool recolours = false;
        // Lanes past the last pixel are looked up like any place, and then dropped.
        for (int lane = 0; lane < LANES; lane++) {
            __global const Tile *tile = picture->tiles + (x >= head.x) + 2 * (y >= head.y);
            float4 c = look_up(pixels, tile, x, y), change = tile->colour;
            rgb[0].lane[lane] = c.x, rgb[1].lane[lane] = c.y, rgb[2].lane[lane] = c.z;
            colour[0].lane[lane] = change.x, colour[1].lane[lane] = change.y;
            colour[2].lane[lane] = change.z, colour[3].lane[lane] = change.w;
            recolours |= change.w != 0.0f;
            x += step_x;
            y += step_y + (x >= width);
            x -= x >= width ? width : 0;
        }
        if (recolours) recolour(rgb, colour);
        for (int lane = 0; lane < LANES && at < area; lane++, at += items) {
            float4 c = (float4)(rgb[0].lane[lane], rgb[1].lane[lane], rgb[2].lane[lane], 0.0f);
            float4 share = c * (1.0f / 255.0f);
#if !BF16 // one correction makes the product the correctly rounded quotient
            share = fma(fma(share, (float4)-255.0f, c), (float4)(1.0f / 255.0f), share);
#endif
#if GREY
            share = (float4)(dot(share, (float4)(0.299f, 0.587f, 0.114f, 0.0f)), 0.0f, 0.0f, 0.0f);
#endif
            store4(input + 4 * ((size_t)image * area + at), share);
        }
    }
}
