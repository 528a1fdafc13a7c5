/* The few vector operations that the kernel needs, for AVX2 and for NEON, with the same results.
 *
 * A Vec is 32 bytes in two halves of 16. As in AVX2, operations that move bytes stay within each half.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#define VECTOR 32 /* bytes */
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#include <immintrin.h>
#define SIMD_NAME "AVX2"
#define SIMD __attribute__((target("avx2,bmi,bmi2")))
#define HAS_SIMD() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))

typedef __m256i Vec;
#define BINARY(name, avx2, type, neon) \
    SIMD INLINE Vec name(Vec a, Vec b) { return _mm256_##avx2(a, b); }

SIMD INLINE Vec load(const void *from) { return _mm256_loadu_si256(from); }
SIMD INLINE void store(void *to, Vec v) { _mm256_storeu_si256(to, v); }
SIMD INLINE Vec load_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)), _mm_loadu_si128(high), 1);
}
SIMD INLINE void store_halves(void *low, void *high, Vec v) {
    _mm_storeu_si128(low, _mm256_castsi256_si128(v)), _mm_storeu_si128(high, _mm256_extracti128_si256(v, 1));
}
SIMD INLINE Vec load_widened(const void *bytes) { return _mm256_cvtepu8_epi16(_mm_loadu_si128(bytes)); }
SIMD INLINE Vec all32(int32_t value) { return _mm256_set1_epi32(value); }
SIMD INLINE Vec shift16(Vec v, int bits) { return _mm256_srai_epi16(v, bits); }
SIMD INLINE Vec shift32(Vec v, int bits) { return _mm256_srav_epi32(v, all32(bits)); }
/* Quarters 0, 2, 1 and 3: the one operation that crosses the halves. */
SIMD INLINE Vec swap_middle(Vec v) { return _mm256_permute4x64_epi64(v, 0xD8); }

#elif defined(__aarch64__) && !defined(__ARM_BIG_ENDIAN)
#include <arm_neon.h>
#define SIMD_NAME "NEON"
#define SIMD
#define HAS_SIMD() 1

typedef struct { uint8x16_t low, high; } Vec;
#define BINARY(name, avx2, type, neon)                                                                         \
    INLINE Vec name(Vec a, Vec b) {                                                                            \
        return (Vec){(uint8x16_t)neon((type)a.low, (type)b.low), (uint8x16_t)neon((type)a.high, (type)b.high)}; \
    }
#define DOT_PAIRS(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#define PACK32(a, b) vqmovn_high_s32(vqmovn_s32(a), b)
#define PACK16(a, b) vqmovun_high_s16(vqmovun_s16(a), b)

INLINE Vec load_halves(const void *low, const void *high) { return (Vec){vld1q_u8(low), vld1q_u8(high)}; }
INLINE void store_halves(void *low, void *high, Vec v) { vst1q_u8(low, v.low), vst1q_u8(high, v.high); }
INLINE Vec load(const void *from) { return load_halves(from, (const char *)from + 16); }
INLINE void store(void *to, Vec v) { store_halves(to, (char *)to + 16, v); }
INLINE Vec load_widened(const void *bytes) {
    return (Vec){(uint8x16_t)vmovl_u8(vld1_u8(bytes)), (uint8x16_t)vmovl_u8(vld1_u8((const uint8_t *)bytes + 8))};
}
INLINE Vec all32(int32_t value) { return (Vec){(uint8x16_t)vdupq_n_s32(value), (uint8x16_t)vdupq_n_s32(value)}; }
INLINE Vec shift16(Vec v, int bits) {
    return (Vec){(uint8x16_t)((int16x8_t)v.low >> (int16_t)bits), (uint8x16_t)((int16x8_t)v.high >> (int16_t)bits)};
}
INLINE Vec shift32(Vec v, int bits) {
    return (Vec){(uint8x16_t)((int32x4_t)v.low >> bits), (uint8x16_t)((int32x4_t)v.high >> bits)};
}
INLINE Vec swap_middle(Vec v) {
    const uint64x2_t low = (uint64x2_t)v.low, high = (uint64x2_t)v.high;
    return (Vec){(uint8x16_t)vzip1q_u64(low, high), (uint8x16_t)vzip2q_u64(low, high)};
}

#else
#define HAS_SIMD() 0
#endif

#ifdef SIMD_NAME
BINARY(add16, add_epi16, uint16x8_t, vaddq_u16)
BINARY(sub16, sub_epi16, uint16x8_t, vsubq_u16)
BINARY(times16, mullo_epi16, uint16x8_t, vmulq_u16)
BINARY(min16, min_epi16, int16x8_t, vminq_s16)
BINARY(max16, max_epi16, int16x8_t, vmaxq_s16)
BINARY(max32, max_epi32, int32x4_t, vmaxq_s32)
BINARY(add32, add_epi32, uint32x4_t, vaddq_u32)
BINARY(sub32, sub_epi32, uint32x4_t, vsubq_u32)
BINARY(times_fraction, mulhrs_epi16, int16x8_t, vqrdmulhq_s16) /* a * b / 2^15, rounded */
BINARY(dot_pairs, madd_epi16, int16x8_t, DOT_PAIRS)            /* a[0] * b[0] + a[1] * b[1], in 32 bits */
BINARY(pack32, packs_epi32, int32x4_t, PACK32)                 /* a and then b, clamped to 16 bits */
BINARY(pack16, packus_epi16, int16x8_t, PACK16)                /* and to bytes */
BINARY(pick_bytes, shuffle_epi8, uint8x16_t, vqtbl1q_u8)
BINARY(zip_low8, unpacklo_epi8, uint8x16_t, vzip1q_u8)
BINARY(zip_high8, unpackhi_epi8, uint8x16_t, vzip2q_u8)
BINARY(zip_low16, unpacklo_epi16, uint16x8_t, vzip1q_u16)
BINARY(zip_high16, unpackhi_epi16, uint16x8_t, vzip2q_u16)
BINARY(zip_low32, unpacklo_epi32, uint32x4_t, vzip1q_u32)
BINARY(zip_high32, unpackhi_epi32, uint32x4_t, vzip2q_u32)
BINARY(zip_low64, unpacklo_epi64, uint64x2_t, vzip1q_u64)
BINARY(zip_high64, unpackhi_epi64, uint64x2_t, vzip2q_u64)

SIMD INLINE Vec all_pairs(int16_t first, int16_t second) { return all32((uint16_t)first | (uint32_t)second << 16); }
SIMD INLINE Vec all16(int16_t value) { return all_pairs(value, value); }

/* Four rows of eight 16-bit values become their columns, two to a vector. */
SIMD INLINE void columns_of_four(const Vec rows[4], Vec columns[4]) {
    const Vec upper[2] = {zip_low16(rows[0], rows[1]), zip_high16(rows[0], rows[1])};
    const Vec lower[2] = {zip_low16(rows[2], rows[3]), zip_high16(rows[2], rows[3])};
    for (int i = 0; i < 2; i++)
        columns[2 * i] = zip_low32(upper[i], lower[i]), columns[2 * i + 1] = zip_high32(upper[i], lower[i]);
}
#endif
