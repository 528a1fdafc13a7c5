/* Bytes to normalised floats. */
#include "kernel.h"
#include "simd.h"

/* Compilers vectorise this well, NEON included. */
INLINE void normalize_plainly(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    if (!in) memset(out, 0, count * sizeof(float));
    else for (ptrdiff_t i = 0; i < count; i++) out[i] = in[i] * scale + offset;
}

#ifdef __x86_64__
SIMD INLINE __m256 eight_floats(__m128i bytes, float scale, float offset) {
    const __m256 values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
    return _mm256_add_ps(_mm256_mul_ps(values, _mm256_set1_ps(scale)), _mm256_set1_ps(offset));
}

/* A float batch is larger than the cache, so it is written past it. A patch of 14 by 14 starts on only 16 bytes. */
SIMD static void normalize_past_cache(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    ptrdiff_t i = MIN(count, (ptrdiff_t)(-(uintptr_t)out % 16 / sizeof(float)));
    if (i) normalize_plainly(in, out, i, scale, offset);
    for (; i + 8 <= count; i += 8) {
        const __m256 values = in ? eight_floats(_mm_loadl_epi64((const __m128i *)(in + i)), scale, offset) : _mm256_setzero_ps();
        _mm_stream_ps(out + i, _mm256_castps256_ps128(values)), _mm_stream_ps(out + i + 4, _mm256_extractf128_ps(values, 1));
    }
    if (in && i + 4 <= count) {
        int32_t bytes;
        memcpy(&bytes, in + i, sizeof bytes);
        _mm_stream_ps(out + i, _mm256_castps256_ps128(eight_floats(_mm_cvtsi32_si128(bytes), scale, offset)));
        i += 4;
    }
    if (i < count) normalize_plainly(in ? in + i : NULL, out + i, count - i, scale, offset);
}
#define finish_stores _mm_sfence
#else
#define normalize_past_cache normalize_plainly
#define finish_stores()
#endif

static void normalize_run(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    if (uses_simd) normalize_past_cache(in, out, count, scale, offset);
    else normalize_plainly(in, out, count, scale, offset);
}

void normalize(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    normalize_run(in, out, count, scale, offset);
    finish_stores();
}

INLINE void copy_lines(const uint8_t *in, ptrdiff_t width, int side, uint8_t *out) {
    for (int y = 0; y < side; y++) memcpy(out + y * side, in + y * width, side);
}

/* With a constant side, a line is a move or two. */
static void copy_square(const uint8_t *in, ptrdiff_t width, int side, uint8_t *out) {
    if (side == 14) copy_lines(in, width, 14, out);
    else if (side == 16) copy_lines(in, width, 16, out);
    else copy_lines(in, width, side, out);
}

ptrdiff_t patch_floats(const Clip *clip, const Patching *patching) {
    const ptrdiff_t block = (ptrdiff_t)patching->side * patching->merge;
    if (patching->side < 1 || patching->side > LONGEST_PATCH_SIDE || patching->merge < 1 || patching->frames < 1) return -1;
    if (clip->height % block || clip->width % block) return -1;
    return ROUND_UP(clip->frames, patching->frames) * CHANNELS * clip->height * clip->width;
}

/* The patch whose corner is `corner` bytes into each plane, from the frame `first` on. */
static float *normalize_patch(const Clip *clip, const Patching *patching, ptrdiff_t first, ptrdiff_t corner, float *out) {
    uint8_t square[LONGEST_PATCH_SIDE * LONGEST_PATCH_SIDE];
    const int area = patching->side * patching->side;
    for (int c = 0; c < CHANNELS; c++) {
        for (ptrdiff_t frame = first; frame < first + patching->frames; frame++, out += area) {
            if (frame < clip->frames)
                copy_square(clip->data + (frame * CHANNELS + c) * clip->height * clip->width + corner, clip->width, patching->side, square);
            normalize_run(square, out, area, patching->scale[c], patching->offset[c]);
        }
    }
    return out;
}

void normalize_patches(const Clip *clip, const Patching *patching, float *out) {
    const ptrdiff_t side = patching->side, block = side * patching->merge;
    for (ptrdiff_t frame = 0; frame < clip->frames; frame += patching->frames)
        for (ptrdiff_t top = 0; top < clip->height; top += block)
            for (ptrdiff_t left = 0; left < clip->width; left += block)
                for (ptrdiff_t y = top; y < top + block; y += side)
                    for (ptrdiff_t x = left; x < left + block; x += side)
                        out = normalize_patch(clip, patching, frame, y * clip->width + x, out);
    finish_stores();
}
