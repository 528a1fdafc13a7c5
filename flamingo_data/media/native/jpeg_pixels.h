/* Coefficients to RGB in the very arithmetic of libjpeg's defaults: the exact integer DCT, and smooth upsampling. */
#pragma once
#include "jpeg_huffman.h"

/* A real block's coefficients have a length of about 1024 at most. From 2048, libjpeg's 16-bit sums may overflow. */
#define LONGEST_BLOCK 2000

/* One component's samples. Each row has a vector's room on either side. */
typedef struct {
    uint8_t *samples;
    ptrdiff_t stride;
    int height, width;
} Plane;

typedef struct {
    Plane planes[CHANNELS];
    int is_grey, halved_across, halved_down;
} Planes;

/* A quantisation table, with each row twice: for two blocks. A coefficient at its bound makes the block too long. */
typedef struct { int16_t factors[8][16], lowest[8][16], highest[8][16]; } QuantTable;

static void build_quant_table(QuantTable *quant, const uint8_t *table) {
    for (int i = 0; i < 2 * 64; i++) {
        const int factor = table[i / 2], bound = LONGEST_BLOCK / factor + 1, row = ZIGZAG[i / 2] / 8, column = ZIGZAG[i / 2] % 8 + i % 2 * 8;
        quant->factors[row][column] = factor, quant->lowest[row][column] = -bound, quant->highest[row][column] = bound;
    }
}

/* Loads two blocks. Returns the square of each one's length, in all of its half. */
SIMD INLINE Vec dequantize(const int16_t *blocks, const QuantTable *quant, Vec rows[8]) {
    Vec squares = all32(0);
    for (int i = 0; i < 8; i++) {
        const Vec row = load_halves(blocks + 8 * i, blocks + 64 + 8 * i);
        rows[i] = times16(min16(max16(row, load(quant->lowest[i])), load(quant->highest[i])), load(quant->factors[i]));
        squares = add32(squares, dot_pairs(rows[i], rows[i]));
    }
    for (int i = 0; i < 2; i++) squares = add32(zip_low32(squares, squares), zip_high32(squares, squares));
    return squares;
}

SIMD INLINE int are_short_enough(Vec squares) {
    int32_t each[8];
    store(each, squares);
    return MAX(each[0], each[4]) <= LONGEST_BLOCK * LONGEST_BLOCK;
}

/* One pass of the inverse DCT over four columns, given rows 0 and 4, 2 and 6, 1 and 3, and 5 and 7 in pairs. */
SIMD INLINE void inverse_dct_of_pairs(const Vec in[4], Vec bias, int bits, Vec out[8]) {
    static const int16_t odd[4][4] = {
        {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363}};
    const Vec sum = add32(dot_pairs(in[0], all_pairs(8192, 8192)), bias), outer = dot_pairs(in[1], all_pairs(10703, 4433));
    const Vec gap = add32(dot_pairs(in[0], all_pairs(8192, -8192)), bias), inner = dot_pairs(in[1], all_pairs(4433, -10704));
    const Vec even[4] = {add32(sum, outer), add32(gap, inner), sub32(gap, inner), sub32(sum, outer)};
    for (int i = 0; i < 4; i++) {
        const Vec rest = add32(dot_pairs(in[2], all_pairs(odd[i][0], odd[i][1])), dot_pairs(in[3], all_pairs(odd[i][2], odd[i][3])));
        out[i] = shift32(add32(even[i], rest), bits), out[7 - i] = shift32(sub32(even[i], rest), bits);
    }
}

/* Transform the columns of two blocks, and make them rows. */
SIMD INLINE void inverse_dct_pass(Vec rows[8], int bits, int offset) {
    static const int partners[4][2] = {{0, 4}, {2, 6}, {1, 3}, {5, 7}};
    const Vec bias = all32((2 * offset + 1) << (bits - 1));
    Vec pairs[4], left[8], right[8], upper[4], lower[4];
    for (int i = 0; i < 4; i++) pairs[i] = zip_low16(rows[partners[i][0]], rows[partners[i][1]]);
    inverse_dct_of_pairs(pairs, bias, bits, left);
    for (int i = 0; i < 4; i++) pairs[i] = zip_high16(rows[partners[i][0]], rows[partners[i][1]]);
    inverse_dct_of_pairs(pairs, bias, bits, right);
    for (int i = 0; i < 8; i++) rows[i] = pack32(left[i], right[i]);
    columns_of_four(rows, upper), columns_of_four(rows + 4, lower);
    for (int i = 0; i < 4; i++) rows[2 * i] = zip_low64(upper[i], lower[i]), rows[2 * i + 1] = zip_high64(upper[i], lower[i]);
}

/* Two neighbouring blocks to eight rows of sixteen samples. Returns what `dequantize` does. */
SIMD INLINE Vec inverse_dct_blocks(const int16_t *blocks, const QuantTable *quant, uint8_t *out, ptrdiff_t stride) {
    Vec rows[8];
    const Vec squares = dequantize(blocks, quant, rows);
    inverse_dct_pass(rows, 11, 0);
    inverse_dct_pass(rows, 18, 128);
    for (int i = 0; i < 8; i += 2) store_halves(out + i * stride, out + (i + 1) * stride, swap_middle(pack16(rows[i], rows[i + 1])));
    return squares;
}

SIMD INLINE Vec three_to_one(Vec near, Vec far) { return add16(add16(near, near), add16(near, far)); }

/* A chroma plane, less 128, at 32 pixels from an even `x`: in the order of `zip_low8`, and then of `zip_high8`. */
SIMD INLINE void read_chroma(const Planes *image, const uint8_t *near, const uint8_t *far, int x, Vec out[2]) {
    if (image->halved_across) {
        Vec sums[3];
        for (int i = 0; i < 3; i++) sums[i] = three_to_one(load_widened(near + x / 2 + i - 1), load_widened(far + x / 2 + i - 1));
        const Vec even = shift16(add16(three_to_one(sums[1], sums[0]), all16((image->halved_down ? 8 : 4) - 128 * 16)), 4);
        const Vec odd = shift16(add16(three_to_one(sums[1], sums[2]), all16((image->halved_down ? 7 : 8) - 128 * 16)), 4);
        out[0] = zip_low16(even, odd), out[1] = zip_high16(even, odd);
    } else {
        out[0] = sub16(zip_low8(load(near + x), all32(0)), all16(128));
        out[1] = sub16(zip_high8(load(near + x), all32(0)), all16(128));
    }
}

SIMD INLINE void to_rgb(Vec luma, Vec blue, Vec red, Vec out[CHANNELS]) {
    const Vec to_green = all_pairs(-22554, 18734), half = all32(1 << 15);
    const Vec low = shift32(add32(dot_pairs(zip_low16(blue, red), to_green), half), 16);
    const Vec high = shift32(add32(dot_pairs(zip_high16(blue, red), to_green), half), 16);
    out[0] = add16(add16(luma, red), times_fraction(red, all16(13173)));
    out[1] = add16(sub16(luma, red), pack32(low, high));
    out[2] = add16(add16(luma, add16(blue, blue)), times_fraction(blue, all16(-7471)));
}

SIMD static void read_planes(const void *source, int y, int left, int count, uint8_t *out, ptrdiff_t stride) {
    const Planes image = *(const Planes *)source;
    const Plane blue = image.planes[1], red = image.planes[2];
    const uint8_t *luma = image.planes[0].samples + y * image.planes[0].stride;
    if (image.is_grey) {
        for (int c = 0; c < CHANNELS; c++) memcpy(out + c * stride, luma + left, count);
        return;
    }
    const int row = y >> image.halved_down, neighbour = !image.halved_down ? row : y % 2 ? MIN(row + 1, blue.height - 1) : MAX(row - 1, 0);
    const ptrdiff_t near = row * blue.stride, far = neighbour * blue.stride;
    for (int x = left & ~1; x < left + count; x += VECTOR) {
        Vec blues[2], reds[2], low[CHANNELS], high[CHANNELS];
        read_chroma(&image, blue.samples + near, blue.samples + far, x, blues);
        read_chroma(&image, red.samples + near, red.samples + far, x, reds);
        to_rgb(zip_low8(load(luma + x), all32(0)), blues[0], reds[0], low);
        to_rgb(zip_high8(load(luma + x), all32(0)), blues[1], reds[1], high);
        for (int c = 0; c < CHANNELS; c++) store(out + c * stride + (x - left), pack16(low[c], high[c]));
    }
}
