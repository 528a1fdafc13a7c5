/* The kernel without Python. Functions that return an int return 0 if they gave up. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define CHANNELS 3
#define LONGEST_PATCH_SIDE 128

enum Filter { BILINEAR, BICUBIC, LANCZOS };
typedef struct { int top, left, height, width; } Box;

/* `box` of an image is resized to `height` by `width`, and `crop` of that is kept. */
typedef struct {
    Box box;
    int height, width;
    Box crop;
    int filter, flip;
} View;

/* How the kept outputs of one axis draw on its inputs. Outputs past `scaling.count` have zero weights. */
typedef struct {
    struct Scaling { ptrdiff_t size, resized, start, count, filter, flip; } scaling;
    ptrdiff_t taps, lowest, highest;
    int bits;
    ptrdiff_t *first;
    int16_t *weights; /* `taps` for each output */
} Axis;

/* The last weights, since the next image often has the same size. It starts as zeros, and `free_weight_cache` ends it. */
typedef struct { Axis rows, columns, flipped_columns; } WeightCache;

/* Write `count` pixels of a row to three planes that are `stride` apart. Each has a vector's room on either side. */
typedef void ReadRow(const void *image, int y, int x, int count, uint8_t *planes, ptrdiff_t stride);

/* Pixels in memory, with the bytes from one row, pixel and channel to the next. */
typedef struct {
    const uint8_t *data;
    ptrdiff_t row, pixel, channel;
} Array;

/* Bytes in the shape (frames, CHANNELS, height, width). */
typedef struct {
    const uint8_t *data;
    ptrdiff_t frames, height, width;
} Clip;

/* A patch is (CHANNELS, frames, side, side) floats. Those of each `merge` by `merge` follow each other. */
typedef struct {
    int side, merge, frames;
    float scale[CHANNELS], offset[CHANNELS];
} Patching;

/* Whether to use AVX2 or NEON. Only set it where HAS_SIMD() holds. */
extern int uses_simd;

/* resize.c. `out` is (CHANNELS, crop.height, crop.width). */
ReadRow read_array;
int view_fits(const View *view, int height, int width);
Box pixels_needed(const View *view);
int resize(ReadRow *read, const void *image, const View *view, WeightCache *cache, uint8_t *out);
void free_weight_cache(WeightCache *cache);

/* jpeg.c. The first gives up on all but a baseline JPEG without EXIF and XMP, the second on all but a flawless one of this size. */
int upright_jpeg_size(const uint8_t *data, size_t size, int *height, int *width);
int resize_jpeg(const uint8_t *data, size_t size, int height, int width, const View *view, WeightCache *cache, uint8_t *out);

/* normalize.c. Without `in`, it writes zeros. */
void normalize(const uint8_t *in, float *out, ptrdiff_t count, float scale, float offset);
/* The floats of a clip's patches, or -1 if they do not tile it. Its last frame fills up its last patches. */
ptrdiff_t patch_floats(const Clip *clip, const Patching *patching);
void normalize_patches(const Clip *clip, const Patching *patching, float *out);
