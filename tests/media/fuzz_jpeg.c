/* A libFuzzer target for the JPEG reader. An input is VIEW_BYTES that choose a view, and then the file.
 *
 * The reader itself only runs with AVX2 or NEON. So the portable path gets the pixels of each file that the reader
 * takes, as it would from libjpeg-turbo, and must resize them to the same bytes.
 *
 * With REPLAY defined it needs no libFuzzer: it runs the files that it is given, and prints a digest of each result.
 */
#include <stdio.h>
#include <stdlib.h>

#include "jpeg_header.h"

#define VIEW_BYTES 11
#define MOST_PIXELS (1 << 16) /* Larger images only make it slower. */
#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "Failed: %s\n", #condition), abort()))

static long inputs, decoded, portable;
static uint64_t digest;

/* Any four bytes give a box that fits, and zeros give the whole. */
static Box part_of(int height, int width, const uint8_t *choice) {
    const int top = choice[0] * height / 256, left = choice[1] * width / 256;
    return (Box){top, left, height - top - choice[2] * (height - top) / 256, width - left - choice[3] * (width - left) / 256};
}

static View view_of(int height, int width, const uint8_t *choice) {
    const int rows = choice[8] + 1, columns = choice[9] + 1;
    return (View){part_of(height, width, choice), rows, columns, part_of(rows, columns, choice + 4), choice[10] % 3, choice[10] >> 7};
}

static void compare_with_portable(const uint8_t *file, size_t size, int height, int width, const View *view, const uint8_t *expected) {
    const Box all = {0, 0, height, width};
    const size_t area = height * width, count = CHANNELS * view->crop.height * view->crop.width;
    uint8_t *planes = malloc(CHANNELS * area), *pixels = malloc(CHANNELS * area), *out = malloc(count);
    WeightCache cache = {0};
    /* A block outside the view may still make the reader give up. */
    if (resize_jpeg(file, size, height, width, &(View){all, height, width, all, BILINEAR, 0}, &cache, planes)) {
        for (size_t i = 0; i < area; i++)
            for (int c = 0; c < CHANNELS; c++) pixels[CHANNELS * i + c] = planes[c * area + i];
        uses_simd = 0, portable++;
        REQUIRE(!resize_jpeg(file, size, height, width, view, &cache, out));
        REQUIRE(resize(read_array, &(Array){pixels, CHANNELS * width, CHANNELS, 1}, view, &cache, out));
        REQUIRE(!memcmp(out, expected, count));
    }
    free_weight_cache(&cache), free(planes), free(pixels), free(out);
}

static void report(void) { fprintf(stderr, "%s: inputs=%ld decoded=%ld portable=%ld\n", SIMD_NAME, inputs, decoded, portable); }

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (!inputs++) atexit(report);
    digest = 0, uses_simd = HAS_SIMD();
    if (size <= VIEW_BYTES) return 0;
    size -= VIEW_BYTES;
    uint8_t *file = memcpy(malloc(size), input + VIEW_BYTES, size);
    Header header;
    const int has_size = read_header(&header, file, file + size) && header.height && (int64_t)header.height * header.width <= MOST_PIXELS;
    const int height = has_size ? header.height : 8, width = has_size ? header.width : 8;
    const View view = view_of(height, width, input);
    REQUIRE(view_fits(&view, height, width));
    const size_t count = CHANNELS * view.crop.height * view.crop.width;
    uint8_t *out = malloc(count);
    WeightCache cache = {0};
    if (resize_jpeg(file, size, height, width, &view, &cache, out)) {
        decoded++, digest = 1;
        for (size_t i = 0; i < count; i++) digest = (digest ^ out[i]) * 0x100000001B3; /* FNV-1a's step */
        compare_with_portable(file, size, height, width, &view, out);
    }
    free_weight_cache(&cache), free(file), free(out);
    return 0;
}

#ifdef REPLAY
int main(int count, char **paths) {
    static uint8_t input[1 << 20];
    for (int i = 1; i < count; i++) {
        FILE *file = fopen(paths[i], "rb");
        REQUIRE(file);
        LLVMFuzzerTestOneInput(input, fread(input, 1, sizeof input, file));
        printf("%llx\n", (unsigned long long)digest);
        fclose(file);
    }
    return 0;
}
#endif
