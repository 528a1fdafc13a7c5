/* Resizing with antialiasing.
 *
 * The arithmetic is that of torch's uint8 `interpolate`: 16-bit weights, a horizontal pass, then a vertical one,
 * each rounded to bytes. So pixels.py gives the same values when this is not compiled.
 * Unlike torch, it computes only what the crop keeps, and flips and separates the channels on the way.
 */
#include <math.h>
#include <stdlib.h>

#include "kernel.h"
#include "simd.h"

#define BAND 8 /* rows that are narrowed together */
#define PI 3.14159265358979323846

int uses_simd;

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(PI * x) / (PI * x); }

static double weigh(double x, int filter) {
    const double a = -0.5;
    x = fabs(x);
    if (filter == LANCZOS) return x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2.0 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0.0;
}

static double support_of(int filter, double scale) { return (filter + 1) * MAX(scale, 1.0); }

typedef struct { ptrdiff_t first, end; } Span;

static Span inputs_of(ptrdiff_t output, ptrdiff_t size, double scale, int filter) {
    const double center = scale * (output + 0.5), support = support_of(filter, scale);
    return (Span){MAX((ptrdiff_t)(center - support + 0.5), 0), MIN((ptrdiff_t)(center + support + 0.5), size)};
}

/* Inputs are taken in pairs, so this starts at an even one. */
static Span inputs_of_all(ptrdiff_t start, ptrdiff_t count, ptrdiff_t size, ptrdiff_t resized, int filter) {
    const double scale = (double)size / resized;
    return (Span){inputs_of(start, size, scale, filter).first & ~1, inputs_of(start + count - 1, size, scale, filter).end};
}

Box pixels_needed(const View *view) {
    const Span rows = inputs_of_all(view->crop.top, view->crop.height, view->box.height, view->height, view->filter);
    const Span columns = inputs_of_all(view->crop.left, view->crop.width, view->box.width, view->width, view->filter);
    return (Box){view->box.top + rows.first, view->box.left + columns.first, rows.end - rows.first, columns.end - columns.first};
}

static int box_fits(Box box, int height, int width) {
    return box.top >= 0 && box.left >= 0 && box.height > 0 && box.width > 0 &&
           (int64_t)box.top + box.height <= height && (int64_t)box.left + box.width <= width;
}

int view_fits(const View *view, int height, int width) {
    return box_fits(view->box, height, width) && box_fits(view->crop, view->height, view->width) &&
           view->filter >= BILINEAR && view->filter <= LANCZOS;
}

static void free_axis(Axis *axis) { free(axis->first), free(axis->weights); }

void free_weight_cache(WeightCache *cache) { free_axis(&cache->rows), free_axis(&cache->columns), free_axis(&cache->flipped_columns); }

/* Compute the weights for outputs [start, start + count) of a resize from `size` to `resized`, unless `axis` has them. */
static int weigh_axis(Axis *axis, ptrdiff_t size, ptrdiff_t resized, ptrdiff_t start, ptrdiff_t count, int filter, int flip) {
    const struct Scaling scaling = {size, resized, start, count, filter, flip};
    if (!memcmp(&axis->scaling, &scaling, sizeof scaling)) return 1;
    free_axis(axis);
    const double scale = (double)size / resized, shrink = scale >= 1.0 ? 1.0 / scale : 1.0;
    const ptrdiff_t most_taps = (ptrdiff_t)ceil(support_of(filter, scale)) * 2 + 2, padded = ROUND_UP(count, VECTOR);
    const Span all = inputs_of_all(start, count, size, resized, filter);
    double *exact = calloc((count + 1) * most_taps, sizeof(double)), largest = 0.0;
    *axis = (Axis){.lowest = all.first, .highest = all.end};
    axis->first = calloc(padded, sizeof(ptrdiff_t));
    axis->weights = calloc(padded * most_taps, sizeof(int16_t));
    if (!exact || !axis->first || !axis->weights) return free(exact), 0;

    /* Outputs outside the crop count too, because the largest weight of all sets the precision. */
    for (ptrdiff_t i = 0; i < resized; i++) {
        const int kept = i >= start && i < start + count;
        const ptrdiff_t slot = !kept ? count : flip ? start + count - 1 - i : i - start;
        const Span span = inputs_of(i, size, scale, filter);
        const ptrdiff_t taps = span.end - span.first, odd = span.first % 2; /* A zero weight makes the start even. */
        double *weights = exact + slot * most_taps + odd, total = 0.0;
        for (ptrdiff_t j = 0; j < taps; j++)
            total += weights[j] = weigh((j + span.first - scale * (i + 0.5) + 0.5) * shrink, filter);
        for (ptrdiff_t j = 0; j < taps; j++) {
            weights[j] /= total;
            largest = MAX(largest, weights[j]);
        }
        if (kept) {
            axis->first[slot] = span.first - odd - axis->lowest;
            axis->taps = MAX(axis->taps, ROUND_UP(taps + odd, 2));
        }
    }
    while (axis->bits < 22 && (int)(0.5 + largest * (1 << (axis->bits + 1))) < (1 << 15)) axis->bits++;
    for (ptrdiff_t i = 0; i < count; i++) {
        for (ptrdiff_t j = 0; j < axis->taps; j++) {
            const double weight = exact[i * most_taps + j] * (1 << axis->bits);
            axis->weights[i * axis->taps + j] = (int16_t)(weight + copysign(0.5, weight));
        }
    }
    axis->scaling = scaling;
    return free(exact), 1;
}

/* Each pass has a portable form and a vector form with the same results. Both may run a little past a row's end. */

static uint8_t to_byte(int32_t sum, int bits) {
    sum = (sum + (1 << (bits - 1))) >> bits;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

/* Narrows a band, which is BAND * CHANNELS lines of `reach` bytes, to as many of `stride` bytes. */
static void across_portable(const Axis *axis, const uint8_t *band, ptrdiff_t reach, uint8_t *out, ptrdiff_t stride) {
    for (int line = 0; line < BAND * CHANNELS; line++) {
        for (ptrdiff_t x = 0; x < axis->scaling.count; x++) {
            int32_t sum = 0;
            for (ptrdiff_t j = 0; j < axis->taps; j++)
                sum += band[line * reach + axis->first[x] + j] * axis->weights[x * axis->taps + j];
            out[line * stride + x] = to_byte(sum, axis->bits);
        }
    }
}

/* `taps` rows of `length` bytes to one. */
static void down_portable(const int16_t *weights, ptrdiff_t taps, int bits, const uint8_t *rows, ptrdiff_t length, uint8_t *out) {
    for (ptrdiff_t x = 0; x < length; x += VECTOR) {
        int32_t sums[VECTOR] = {0};
        for (ptrdiff_t j = 0; j < taps; j++)
            for (int i = 0; i < VECTOR; i++) sums[i] += rows[j * length + x + i] * weights[j];
        for (int i = 0; i < VECTOR; i++) out[x + i] = to_byte(sums[i], bits);
    }
}

INLINE void copy_row(const Array *array, int y, int x, int count, uint8_t *restrict planes, ptrdiff_t stride) {
    const uint8_t *restrict in = array->data + y * array->row + x * array->pixel;
    uint8_t *restrict red = planes, *restrict green = planes + stride, *restrict blue = planes + 2 * stride;
    if (array->pixel == 1)
        for (int c = 0; c < CHANNELS; c++) memcpy(planes + c * stride, in + c * array->channel, count);
    else if (array->pixel == CHANNELS && array->channel == 1) /* With constant steps, compilers vectorise it. */
        for (ptrdiff_t i = 0; i < count; i++) red[i] = in[3 * i], green[i] = in[3 * i + 1], blue[i] = in[3 * i + 2];
    else
        for (int i = 0; i < count; i++, in += array->pixel)
            red[i] = in[0], green[i] = in[array->channel], blue[i] = in[2 * array->channel];
}

#ifdef SIMD_NAME
SIMD INLINE Vec weight_pair(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return all32(pair);
}

SIMD INLINE Vec to_bytes(const Vec sums[4], int bits) {
    return pack16(pack32(shift32(sums[0], bits), shift32(sums[1], bits)), pack32(shift32(sums[2], bits), shift32(sums[3], bits)));
}

/* Turn a band on its side: each vector gets one channel of two neighbouring columns, for all eight rows. */
SIMD INLINE void gather_columns(const uint8_t *band, ptrdiff_t reach, ptrdiff_t count, Vec *pairs) {
    for (ptrdiff_t x = 0; x < count; x += 16, pairs += 8 * CHANNELS) {
        for (int c = 0; c < CHANNELS; c++) {
            const uint8_t *top = band + c * reach + x;
            Vec rows[4], columns[4];
            for (int i = 0; i < 4; i++) rows[i] = load_halves(top + i * CHANNELS * reach, top + (i + 4) * CHANNELS * reach);
            columns_of_four(rows, columns);
            for (int i = 0; i < 4; i++) {
                pairs[2 * i * CHANNELS + c] = zip_low8(columns[i], all32(0));
                pairs[(2 * i + 1) * CHANNELS + c] = zip_high8(columns[i], all32(0));
            }
        }
    }
}

/* And back: sixteen columns of sums to sixteen bytes in each row. */
SIMD INLINE void scatter_rows(const Vec sums[16], int bits, uint8_t *out, ptrdiff_t length) {
    static const uint8_t by_row[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    Vec fours[4];
    for (int i = 0; i < 4; i++) fours[i] = pick_bytes(to_bytes(sums + 4 * i, bits), load_halves(by_row, by_row));
    const Vec left[2] = {zip_low32(fours[0], fours[1]), zip_high32(fours[0], fours[1])};
    const Vec right[2] = {zip_low32(fours[2], fours[3]), zip_high32(fours[2], fours[3])};
    for (int i = 0; i < 4; i++) {
        const Vec row = i % 2 ? zip_high64(left[i / 2], right[i / 2]) : zip_low64(left[i / 2], right[i / 2]);
        store_halves(out + i * length, out + (i + 4) * length, row);
    }
}

/* Inlined with a constant `taps` for the usual scales, so that the inner loop unrolls. */
SIMD INLINE void across_taps(const Axis *axis, const Vec *pairs, uint8_t *out, ptrdiff_t stride, ptrdiff_t taps) {
    const int bits = axis->bits;
    const Vec half = all32(1 << (bits - 1));
    const int16_t *weights = axis->weights;
    for (ptrdiff_t x = 0; x < axis->scaling.count; x += 16) {
        Vec sums[CHANNELS][16];
        for (int i = 0; i < 16; i++, weights += taps) {
            const Vec *pair = pairs + (axis->first[x + i] >> 1) * CHANNELS;
            Vec red = half, green = half, blue = half;
            for (ptrdiff_t j = 0; j < taps; j += 2, pair += CHANNELS) {
                const Vec weight = weight_pair(weights + j);
                red = add32(red, dot_pairs(weight, pair[0]));
                green = add32(green, dot_pairs(weight, pair[1]));
                blue = add32(blue, dot_pairs(weight, pair[2]));
            }
            sums[0][i] = red, sums[1][i] = green, sums[2][i] = blue;
        }
        for (int c = 0; c < CHANNELS; c++) scatter_rows(sums[c], bits, out + c * stride + x, CHANNELS * stride);
    }
}

/* `pairs` has room for the band in 16 bits. */
SIMD static void across_simd(const Axis *axis, const uint8_t *band, ptrdiff_t reach, Vec *pairs, uint8_t *out, ptrdiff_t stride) {
    gather_columns(band, reach, axis->highest - axis->lowest, pairs);
    switch (axis->taps) {
    case 6: across_taps(axis, pairs, out, stride, 6); break;
    case 8: across_taps(axis, pairs, out, stride, 8); break;
    default: across_taps(axis, pairs, out, stride, axis->taps);
    }
}

SIMD INLINE void down_taps(const int16_t *weights, ptrdiff_t taps, int bits, const uint8_t *rows, ptrdiff_t length, uint8_t *restrict out) {
    const Vec zero = all32(0), half = all32(1 << (bits - 1));
    for (ptrdiff_t x = 0; x < length; x += VECTOR) {
        Vec sums[4] = {half, half, half, half};
        for (ptrdiff_t j = 0; j < taps; j += 2) {
            const Vec upper = load(rows + j * length + x), lower = load(rows + (j + 1) * length + x);
            const Vec left = zip_low8(upper, lower), right = zip_high8(upper, lower), pair = weight_pair(weights + j);
            sums[0] = add32(sums[0], dot_pairs(zip_low8(left, zero), pair));
            sums[1] = add32(sums[1], dot_pairs(zip_high8(left, zero), pair));
            sums[2] = add32(sums[2], dot_pairs(zip_low8(right, zero), pair));
            sums[3] = add32(sums[3], dot_pairs(zip_high8(right, zero), pair));
        }
        store(out + x, to_bytes(sums, bits));
    }
}

SIMD static void down_simd(const int16_t *weights, ptrdiff_t taps, int bits, const uint8_t *rows, ptrdiff_t length, uint8_t *out) {
    switch (taps) {
    case 4: down_taps(weights, 4, bits, rows, length, out); break;
    case 6: down_taps(weights, 6, bits, rows, length, out); break;
    default: down_taps(weights, taps, bits, rows, length, out);
    }
}

SIMD static void copy_row_simd(const Array *array, int y, int x, int count, uint8_t *planes, ptrdiff_t stride) {
    copy_row(array, y, x, count, planes, stride);
}
#else
#define across_simd(axis, band, reach, pairs, out, stride) across_portable(axis, band, reach, out, stride)
#define down_simd down_portable
#define copy_row_simd copy_row
#endif

void read_array(const void *array, int y, int x, int count, uint8_t *planes, ptrdiff_t stride) {
    if (uses_simd) copy_row_simd(array, y, x, count, planes, stride);
    else copy_row(array, y, x, count, planes, stride);
}

/* Each buffer is an allocation of its own, so that a sanitizer sees a step from one into the next. */
static void *allocate_vectors(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, VECTOR, bytes) ? NULL : memory;
}

static int run_passes(ReadRow *read, const void *image, Box needed, const Axis *rows, const Axis *columns, uint8_t *out) {
    const ptrdiff_t reach = ROUND_UP(needed.width + columns->taps + 2 * VECTOR, VECTOR);
    const ptrdiff_t stride = ROUND_UP(columns->scaling.count, VECTOR), length = CHANNELS * stride;
    const ptrdiff_t narrowed_bytes = (needed.height + rows->taps + BAND) * length, band_bytes = BAND * CHANNELS * reach;
    /* What lies past the data is left as it is, since it only ever meets a weight of zero. */
    uint8_t *narrowed = allocate_vectors(narrowed_bytes), *finished = allocate_vectors(length);
    uint8_t *padded_band = allocate_vectors(VECTOR + band_bytes);
    void *pairs = allocate_vectors(2 * band_bytes);
    if (!narrowed || !finished || !padded_band || !pairs) return free(narrowed), free(finished), free(padded_band), free(pairs), 0;
    uint8_t *band = padded_band + VECTOR;

    for (int y = 0; y < needed.height; y += BAND) {
        for (int i = 0; i < MIN(BAND, needed.height - y); i++)
            read(image, needed.top + y + i, needed.left, needed.width, band + i * CHANNELS * reach, reach);
        if (uses_simd) across_simd(columns, band, reach, pairs, narrowed + y * length, stride);
        else across_portable(columns, band, reach, narrowed + y * length, stride);
    }
    for (ptrdiff_t y = 0; y < rows->scaling.count; y++) {
        /* Rows need not start at an even one, so most can do with a pair of taps fewer. */
        const int16_t *weights = rows->weights + y * rows->taps;
        ptrdiff_t first = 0, end = rows->taps;
        while (!weights[end - 1] && end > 2) end--;
        while (!weights[first] && end - first > 2) first++;
        if ((end - first) % 2 && first) first--;
        else if ((end - first) % 2) end++;
        const uint8_t *top = narrowed + (rows->first[y] + first) * length;
        (uses_simd ? down_simd : down_portable)(weights + first, end - first, rows->bits, top, length, finished);
        for (int c = 0; c < CHANNELS; c++)
            memcpy(out + (c * rows->scaling.count + y) * columns->scaling.count, finished + c * stride, columns->scaling.count);
    }
    return free(narrowed), free(finished), free(padded_band), free(pairs), 1;
}

int resize(ReadRow *read, const void *image, const View *view, WeightCache *cache, uint8_t *out) {
    const Box box = view->box, crop = view->crop;
    Axis *rows = &cache->rows, *columns = view->flip ? &cache->flipped_columns : &cache->columns;
    return weigh_axis(rows, box.height, view->height, crop.top, crop.height, view->filter, 0) &&
           weigh_axis(columns, box.width, view->width, crop.left, crop.width, view->filter, view->flip) &&
           run_passes(read, image, pixels_needed(view), rows, columns, out);
}
