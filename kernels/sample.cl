// sample: fills a mini-batch from decoded images: crop, flip, rotation, mosaic and colour.
//
// Reads    script: a Picture per image from byte `first` on, and the boxes that they refer to
//          pixels: images as rows of 8-bit RGB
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
    float4 colour;     // hue shift in sixths of a turn; saturation; exposure; whether any applies
    uint4 image;       // first byte / 16, width, height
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

INLINE float lesser(float a, float b) { return a < b ? a : b; }
INLINE float greater(float a, float b) { return a > b ? a : b; }

// Shifts hue and scales saturation and value, on a scale of 0 to 255.
INLINE float4 recolour(float4 c, float4 colour) {
    float high = greater(c.x, greater(c.y, c.z)), range = high - lesser(c.x, lesser(c.y, c.z));
    float sector = high == c.x ? 0.0f : high == c.y ? 2.0f : 4.0f;
    float lean = high == c.x ? c.y - c.z : high == c.y ? c.z - c.x : c.x - c.y;
    float hue = sector + DIVIDE(lean, greater(range, 1e-6f)) + colour.x;
    float saturation = lesser(DIVIDE(range, greater(high, 1e-6f)) * colour.y, 1.0f);
    float value = lesser(high * colour.z, 255.0f);
    // A channel is full within one sixth of a turn of its own hue, and least beyond two.
    float4 away = hue - (float4)(0.0f, 2.0f, 4.0f, 0.0f);
    away = fabs(away - 6.0f * rint(away * (1.0f / 6.0f)));
    return value - value * saturation * clamp(away - 1.0f, 0.0f, 1.0f);
}

INLINE float4 look_up(__global const uchar *pixels, __global const Tile *tile, float x, float y) {
    float4 to_x = tile->to_x, to_y = tile->to_y;
    uint4 image = tile->image;
    float u = x * to_x.x + y * to_x.y + to_x.z, last_u = to_x.w;
    float v = x * to_y.x + y * to_y.y + to_y.z, last_v = to_y.w;
    if (!(u >= -MARGIN && v >= -MARGIN && u <= last_u + MARGIN && v <= last_v + MARGIN))
        return tile->fill;
    int column = (int)u, row = (int)v;
    __global const uchar *top = pixels + 16 * (size_t)image.x + 3 * (row * image.y + column);
    __global const uchar *bottom = top + (row + 1 < image.z ? 3 * image.y : 0);
    int right = column + 1 < image.y ? 3 : 0;
    float across = greater(u - column, 0.0f), down = greater(v - row, 0.0f);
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
    for (uint run = 0; run < RUN && at < area; run++, at += items) {
        __global const Tile *tile = picture->tiles + (x >= head.x) + 2 * (y >= head.y);
        float4 c = look_up(pixels, tile, x, y), colour = tile->colour;
        if (colour.w != 0.0f) c = recolour(c, colour);
        float4 share = c * (1.0f / 255.0f);
#if !BF16 // one correction makes the product the correctly rounded quotient
        share = fma(fma(share, -255.0f, c), 1.0f / 255.0f, share);
#endif
#if GREY
        share = (float4)(dot(share.xyz, (float3)(0.299f, 0.587f, 0.114f)), 0.0f, 0.0f, 0.0f);
#endif
        store4(input + 4 * ((size_t)image * area + at), (float4)(share.xyz, 0.0f));
        x += step_x;
        y += step_y + (x >= width);
        x -= x >= width ? width : 0;
    }
}
