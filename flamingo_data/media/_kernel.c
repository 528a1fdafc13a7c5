/* Resizing and normalising, each in one call that holds no GIL.
 *
 * The arithmetic is that of torch's antialiased uint8 `interpolate`: 16-bit weights, a horizontal pass, then a
 * vertical one, each rounded to bytes. So pixels.py gives the same values when this file is not compiled.
 * Unlike torch, it computes only what the crop keeps, and flips and separates the channels on the way.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#define HAS_AVX2() __builtin_cpu_supports("avx2")
#endif

#define CHANNELS 3
#define VECTOR 32 /* bytes */
#define BAND 8    /* rows that are narrowed together */
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

/* How the kept outputs of one axis draw on its inputs. Outputs past `count` have zero weights. */
typedef struct {
    Py_ssize_t count, taps, lowest, highest;
    int bits;
    Py_ssize_t *first;
    int16_t *weights; /* `taps` for each output */
} Axis;

enum { BILINEAR, BICUBIC, LANCZOS };

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(Py_MATH_PI * x) / (Py_MATH_PI * x); }

static double filter(double x, int cubic) {
    const double a = -0.5;
    x = fabs(x);
    if (cubic == LANCZOS) return x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    if (cubic == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2.0 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0.0;
}

/* Plan outputs [start, start + count) of a resize from `size` to `resized`. Returns 0 if memory ran out. */
static int plan_axis(Axis *axis, Py_ssize_t size, Py_ssize_t resized, Py_ssize_t start, Py_ssize_t count, int cubic,
                     int flip) {
    const double scale = (double)size / resized, shrink = scale >= 1.0 ? 1.0 / scale : 1.0;
    const double support = (cubic + 1.0) * (scale >= 1.0 ? scale : 1.0);
    const Py_ssize_t most_taps = (Py_ssize_t)ceil(support) * 2 + 2, padded = ROUND_UP(count, VECTOR);
    double *exact = calloc((count + 1) * most_taps, sizeof(double)), largest = 0.0;
    *axis = (Axis){.count = count, .lowest = size};
    axis->first = calloc(padded, sizeof(Py_ssize_t));
    axis->weights = calloc(padded * most_taps, sizeof(int16_t));
    if (!exact || !axis->first || !axis->weights) return free(exact), 0;

    /* Outputs outside the crop count too, because the largest weight of all sets the precision. */
    for (Py_ssize_t i = 0; i < resized; i++) {
        const int kept = i >= start && i < start + count;
        const Py_ssize_t slot = !kept ? count : flip ? start + count - 1 - i : i - start;
        const double center = scale * (i + 0.5);
        const Py_ssize_t first = Py_MAX((Py_ssize_t)(center - support + 0.5), 0);
        const Py_ssize_t taps = Py_MIN((Py_ssize_t)(center + support + 0.5), size) - first;
        const Py_ssize_t odd = first % 2; /* Inputs are taken in pairs, so a zero weight makes the start even. */
        double *weights = exact + slot * most_taps + odd, total = 0.0;
        for (Py_ssize_t j = 0; j < taps; j++) total += weights[j] = filter((j + first - center + 0.5) * shrink, cubic);
        for (Py_ssize_t j = 0; j < taps; j++) {
            weights[j] /= total;
            largest = Py_MAX(largest, weights[j]);
        }
        if (kept) {
            axis->first[slot] = first - odd;
            axis->taps = Py_MAX(axis->taps, ROUND_UP(taps + odd, 2));
            axis->lowest = Py_MIN(axis->lowest, first - odd);
            axis->highest = Py_MAX(axis->highest, first + taps);
        }
    }
    while (axis->bits < 22 && (int)(0.5 + largest * (1 << (axis->bits + 1))) < (1 << 15)) axis->bits++;
    for (Py_ssize_t i = 0; i < count; i++) {
        for (Py_ssize_t j = 0; j < axis->taps; j++) {
            const double weight = exact[i * most_taps + j] * (1 << axis->bits);
            axis->weights[i * axis->taps + j] = (int16_t)(weight + copysign(0.5, weight));
        }
    }
    return free(exact), 1;
}

/* Each pass has a portable form and an AVX2 form with the same results. Both may run a little past a row's end. */

/* A band of interleaved rows to planar rows of `CHANNELS * stride` bytes. `scratch` has room for it in 16 bits. */
typedef void Across(const Axis *, const uint8_t *const rows[BAND], void *scratch, uint8_t *out, Py_ssize_t stride);
/* `taps` rows of `length` bytes to one. */
typedef void Down(const int16_t *weights, Py_ssize_t taps, int bits, const uint8_t *rows, Py_ssize_t length, uint8_t *out);
typedef void Scale(const uint8_t *in, float *out, Py_ssize_t count, float scale, float offset);

static uint8_t to_byte(int32_t sum, int bits) {
    sum = (sum + (1 << (bits - 1))) >> bits;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

static void across_portable(const Axis *axis, const uint8_t *const rows[BAND], void *scratch, uint8_t *out, Py_ssize_t stride) {
    for (int plane = 0; plane < BAND * CHANNELS; plane++) {
        const uint8_t *channel = rows[plane / CHANNELS] + plane % CHANNELS;
        for (Py_ssize_t x = 0; x < axis->count; x++) {
            int32_t sum = 0;
            for (Py_ssize_t j = 0; j < axis->taps; j++)
                sum += channel[(axis->first[x] + j) * CHANNELS] * axis->weights[x * axis->taps + j];
            out[plane * stride + x] = to_byte(sum, axis->bits);
        }
    }
}

static void down_portable(const int16_t *weights, Py_ssize_t taps, int bits, const uint8_t *rows, Py_ssize_t length, uint8_t *out) {
    for (Py_ssize_t x = 0; x < length; x += VECTOR) {
        int32_t sums[VECTOR] = {0};
        for (Py_ssize_t j = 0; j < taps; j++)
            for (int i = 0; i < VECTOR; i++) sums[i] += rows[j * length + x + i] * weights[j];
        for (int i = 0; i < VECTOR; i++) out[x + i] = to_byte(sums[i], bits);
    }
}

static void scale_portable(const uint8_t *in, float *out, Py_ssize_t count, float scale, float offset) {
    if (!in) memset(out, 0, count * sizeof(float));
    else for (Py_ssize_t i = 0; i < count; i++) out[i] = in[i] * scale + offset;
}

#ifdef AVX2
AVX2 static inline __m256i weight_pair(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

AVX2 static inline __m256i to_bytes(const __m256i sums[4], __m128i bits) {
    return _mm256_packus_epi16(_mm256_packs_epi32(_mm256_sra_epi32(sums[0], bits), _mm256_sra_epi32(sums[1], bits)),
                               _mm256_packs_epi32(_mm256_sra_epi32(sums[2], bits), _mm256_sra_epi32(sums[3], bits)));
}

#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

/* Turn a band on its side: each vector gets one channel of two neighbouring columns, for all eight rows. */
AVX2 static inline void gather_columns(const uint8_t *const rows[BAND], Py_ssize_t from, Py_ssize_t to, __m256i *pairs) {
    const __m256i paired = BOTH_HALVES(0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11, -1, -1, -1, -1), zero = _mm256_setzero_si256();
    for (Py_ssize_t at = from * CHANNELS; at < to * CHANNELS; at += 4 * CHANNELS) {
        __m256i in[4];
        for (int i = 0; i < 4; i++)
            in[i] = _mm256_shuffle_epi8(_mm256_loadu2_m128i((const __m128i *)(rows[i + 4] + at), (const __m128i *)(rows[i] + at)), paired);
        const __m256i upper = _mm256_unpacklo_epi16(in[0], in[1]), lower = _mm256_unpacklo_epi16(in[2], in[3]);
        const __m256i bytes[3] = {_mm256_unpacklo_epi32(upper, lower), _mm256_unpackhi_epi32(upper, lower),
                                  _mm256_unpacklo_epi32(_mm256_unpackhi_epi16(in[0], in[1]), _mm256_unpackhi_epi16(in[2], in[3]))};
        for (int i = 0; i < 3; i++) {
            *pairs++ = _mm256_unpacklo_epi8(bytes[i], zero);
            *pairs++ = _mm256_unpackhi_epi8(bytes[i], zero);
        }
    }
}

/* And back: sixteen columns of sums to sixteen bytes in each row. */
AVX2 static inline void scatter_rows(const __m256i sums[16], __m128i bits, uint8_t *out, Py_ssize_t length) {
    const __m256i by_row = BOTH_HALVES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i fours[4];
    for (int i = 0; i < 4; i++) fours[i] = _mm256_shuffle_epi8(to_bytes(sums + 4 * i, bits), by_row);
    const __m256i left[2] = {_mm256_unpacklo_epi32(fours[0], fours[1]), _mm256_unpackhi_epi32(fours[0], fours[1])};
    const __m256i right[2] = {_mm256_unpacklo_epi32(fours[2], fours[3]), _mm256_unpackhi_epi32(fours[2], fours[3])};
    for (int i = 0; i < 4; i++) {
        const __m256i row = i % 2 ? _mm256_unpackhi_epi64(left[i / 2], right[i / 2]) : _mm256_unpacklo_epi64(left[i / 2], right[i / 2]);
        _mm256_storeu2_m128i((__m128i *)(out + (i + 4) * length), (__m128i *)(out + i * length), row);
    }
}

/* Inlined with a constant `taps` for the usual scales, so that the inner loop unrolls. */
AVX2 static inline __attribute__((always_inline)) void across_taps(
    const Axis *axis, const __m256i *pairs, uint8_t *out, Py_ssize_t stride, Py_ssize_t taps) {
    const __m256i half = _mm256_set1_epi32(1 << (axis->bits - 1));
    const int16_t *weights = axis->weights;
    for (Py_ssize_t x = 0; x < axis->count; x += 16) {
        __m256i sums[CHANNELS][16];
        for (int i = 0; i < 16; i++, weights += taps) {
            const __m256i *pair = pairs + (axis->first[x + i] >> 1) * CHANNELS;
            __m256i red = half, green = half, blue = half;
            for (Py_ssize_t j = 0; j < taps; j += 2, pair += CHANNELS) {
                const __m256i weight = weight_pair(weights + j);
                red = _mm256_add_epi32(red, _mm256_madd_epi16(weight, pair[0]));
                green = _mm256_add_epi32(green, _mm256_madd_epi16(weight, pair[1]));
                blue = _mm256_add_epi32(blue, _mm256_madd_epi16(weight, pair[2]));
            }
            sums[0][i] = red, sums[1][i] = green, sums[2][i] = blue;
        }
        for (int c = 0; c < CHANNELS; c++)
            scatter_rows(sums[c], _mm_cvtsi32_si128(axis->bits), out + c * stride + x, CHANNELS * stride);
    }
}

AVX2 static void across_avx2(const Axis *axis, const uint8_t *const rows[BAND], void *scratch, uint8_t *out, Py_ssize_t stride) {
    __m256i *pairs = (__m256i *)ROUND_UP((uintptr_t)scratch, VECTOR);
    gather_columns(rows, axis->lowest, axis->highest, pairs + axis->lowest / 2 * CHANNELS);
    switch (axis->taps) {
    case 6: across_taps(axis, pairs, out, stride, 6); break;
    case 8: across_taps(axis, pairs, out, stride, 8); break;
    default: across_taps(axis, pairs, out, stride, axis->taps);
    }
}

AVX2 static void down_avx2(const int16_t *weights, Py_ssize_t taps, int bits, const uint8_t *rows, Py_ssize_t length, uint8_t *out) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (bits - 1));
    for (Py_ssize_t x = 0; x < length; x += VECTOR) {
        __m256i sums[4] = {half, half, half, half};
        for (Py_ssize_t j = 0; j < taps; j += 2) {
            const __m256i upper = _mm256_loadu_si256((const __m256i *)(rows + j * length + x));
            const __m256i lower = _mm256_loadu_si256((const __m256i *)(rows + (j + 1) * length + x));
            const __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
            const __m256i pair = weight_pair(weights + j);
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(left, zero), pair));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(left, zero), pair));
            sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(right, zero), pair));
            sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(right, zero), pair));
        }
        _mm256_storeu_si256((__m256i *)(out + x), to_bytes(sums, _mm_cvtsi32_si128(bits)));
    }
}

/* A float batch is larger than the cache, so it is written past it. */
AVX2 static void scale_avx2(const uint8_t *in, float *out, Py_ssize_t count, float scale, float offset) {
    Py_ssize_t i = Py_MIN(count, (Py_ssize_t)(-(uintptr_t)out % VECTOR / sizeof(float)));
    scale_portable(in, out, i, scale, offset);
    for (; i + 8 <= count; i += 8) {
        __m256 values = _mm256_setzero_ps();
        if (in) {
            values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + i))));
            values = _mm256_add_ps(_mm256_mul_ps(values, _mm256_set1_ps(scale)), _mm256_set1_ps(offset));
        }
        _mm256_stream_ps(out + i, values);
    }
    scale_portable(in ? in + i : NULL, out + i, count - i, scale, offset);
    _mm_sfence();
}
#endif

static struct { Across *across; Down *down; Scale *scale; } passes;

static int resize_image(const uint8_t *in, Py_ssize_t height, Py_ssize_t width, const Axis *rows, const Axis *columns, uint8_t *out) {
    const Py_ssize_t in_length = width * CHANNELS, reach = in_length + columns->taps * CHANNELS + VECTOR;
    const Py_ssize_t stride = ROUND_UP(columns->count, VECTOR), length = CHANNELS * stride;
    const Py_ssize_t narrowed_bytes = (rows->highest - rows->lowest + rows->taps + BAND) * length;
    /* What lies past the data is left as it is, since it only ever meets a weight of zero. */
    uint8_t *narrowed = malloc(narrowed_bytes + length + BAND * reach + BAND * reach * sizeof(int16_t));
    if (!narrowed) return 0;
    uint8_t *finished = narrowed + narrowed_bytes, *copies = finished + length, *scratch = copies + BAND * reach;

    for (Py_ssize_t y = rows->lowest; y < rows->highest; y += BAND) {
        const uint8_t *band[BAND];
        for (int i = 0; i < BAND; i++) {
            const Py_ssize_t start = Py_MIN(y + i, height - 1) * in_length;
            /* The last rows are copied to where reading past their end is safe. */
            band[i] = start + reach <= height * in_length ? in + start : memcpy(copies + i * reach, in + start, in_length);
        }
        passes.across(columns, band, scratch, narrowed + (y - rows->lowest) * length, stride);
    }
    for (Py_ssize_t y = 0; y < rows->count; y++) {
        const uint8_t *top = narrowed + (rows->first[y] - rows->lowest) * length;
        passes.down(rows->weights + y * rows->taps, rows->taps, rows->bits, top, length, finished);
        for (int channel = 0; channel < CHANNELS; channel++)
            memcpy(out + (channel * rows->count + y) * columns->count, finished + channel * stride, columns->count);
    }
    return free(narrowed), 1;
}

static PyObject *resize(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int height, width, new_height, new_width, top, left, out_height, out_width, cubic, flip, done = 0;
    if (!PyArg_ParseTuple(args, "y*(ii)(ii)(iiii)ipw*", &in, &height, &width, &new_height, &new_width, &top, &left,
                          &out_height, &out_width, &cubic, &flip, &out))
        return NULL;
    const int valid = cubic >= BILINEAR && cubic <= LANCZOS && height > 0 && width > 0 && out_height > 0 && out_width > 0 && top >= 0 && left >= 0 &&
                      (int64_t)top + out_height <= new_height && (int64_t)left + out_width <= new_width &&
                      (uint64_t)in.len == (uint64_t)height * width * CHANNELS &&
                      (uint64_t)out.len == (uint64_t)out_height * out_width * CHANNELS;
    if (valid) {
        Axis rows = {0}, columns = {0};
        Py_BEGIN_ALLOW_THREADS
        done = plan_axis(&rows, height, new_height, top, out_height, cubic, 0) &&
               plan_axis(&columns, width, new_width, left, out_width, cubic, flip) &&
               resize_image(in.buf, height, width, &rows, &columns, out.buf);
        free(rows.first), free(rows.weights), free(columns.first), free(columns.weights);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in), PyBuffer_Release(&out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the sizes do not fit the buffers");
    return done ? (Py_INCREF(Py_None), Py_None) : PyErr_NoMemory();
}

static PyObject *normalize(PyObject *module, PyObject *args) {
    PyObject *images;
    Py_buffer out;
    float scale[CHANNELS], offset[CHANNELS];
    if (!PyArg_ParseTuple(args, "O!(fff)(fff)w*", &PyList_Type, &images, scale, scale + 1, scale + 2, offset, offset + 1,
                          offset + 2, &out))
        return NULL;
    const Py_ssize_t count = PyList_GET_SIZE(images), plane = out.len / sizeof(float) / CHANNELS / Py_MAX(count, 1);
    Py_buffer *inputs = calloc(count + 1, sizeof(Py_buffer));
    if (!inputs) return PyBuffer_Release(&out), PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *image = PyList_GET_ITEM(images, i);
        if (image != Py_None && PyObject_GetBuffer(image, inputs + i, PyBUF_SIMPLE) == 0 && inputs[i].len != CHANNELS * plane)
            PyErr_SetString(PyExc_ValueError, "an image does not fit its slot");
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            const uint8_t *image = inputs[i].buf;
            for (int c = 0; c < CHANNELS; c++)
                passes.scale(image ? image + c * plane : NULL, (float *)out.buf + (i * CHANNELS + c) * plane, plane, scale[c], offset[c]);
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(inputs + i);
    free(inputs), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : (Py_INCREF(Py_None), Py_None);
}

static PyObject *use_simd(PyObject *module, PyObject *wanted) {
    passes.across = across_portable, passes.down = down_portable, passes.scale = scale_portable;
#ifdef AVX2
    if (wanted == Py_True && HAS_AVX2()) passes.across = across_avx2, passes.down = down_avx2, passes.scale = scale_avx2;
#endif
    return PyBool_FromLong(passes.across != across_portable);
}

static PyMethodDef methods[] = {
    {"resize", resize, METH_VARARGS}, {"normalize", normalize, METH_VARARGS}, {"use_simd", use_simd, METH_O}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    Py_DECREF(use_simd(NULL, Py_True));
    return PyModule_Create(&definition);
}
