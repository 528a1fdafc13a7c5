/* Bytes to normalised floats. */
#include "kernel.h"
#include "simd.h"

/* Compilers vectorise this well, NEON included. */
static void normalize_plainly(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    if (!in) memset(out, 0, count * sizeof(float));
    else for (ptrdiff_t i = 0; i < count; i++) out[i] = in[i] * scale + offset;
}

#ifdef __x86_64__
/* A float batch is larger than the cache, so it is written past it. */
SIMD static void normalize_past_cache(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    ptrdiff_t i = MIN(count, (ptrdiff_t)(-(uintptr_t)out % VECTOR / sizeof(float)));
    normalize_plainly(in, out, i, scale, offset);
    for (; i + 8 <= count; i += 8) {
        __m256 values = _mm256_setzero_ps();
        if (in) {
            values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + i))));
            values = _mm256_add_ps(_mm256_mul_ps(values, _mm256_set1_ps(scale)), _mm256_set1_ps(offset));
        }
        _mm256_stream_ps(out + i, values);
    }
    normalize_plainly(in ? in + i : NULL, out + i, count - i, scale, offset);
    _mm_sfence();
}
#else
#define normalize_past_cache normalize_plainly
#endif

void normalize(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset) {
    if (uses_simd) normalize_past_cache(in, out, count, scale, offset);
    else normalize_plainly(in, out, count, scale, offset);
}
