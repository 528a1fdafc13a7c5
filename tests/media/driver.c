/* Runs the kernel on the cases that test_native.py writes to it. Every buffer has its exact size. */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"
#include "simd.h"

static void write_patches(const Clip *clip, int side) {
    const Patching patching = {side, 2, 2, {0.1f, 0.1f, 0.1f}, {-3.0f, -3.0f, -3.0f}};
    const size_t count = patch_floats(clip, &patching);
    float *floats = malloc(count * sizeof(float));
    normalize_patches(clip, &patching, floats), fwrite(floats, sizeof(float), count, stdout), free(floats);
}

int main(void) {
    struct { int is_jpeg, simd, patch_side, bytes, height, width; View view; } job;
    WeightCache cache = {0};
    while (fread(&job, sizeof job, 1, stdin)) {
        const size_t count = CHANNELS * job.view.crop.height * job.view.crop.width;
        uint8_t *data = malloc(job.bytes), *out = malloc(count);
        float *floats = malloc(count * sizeof(float));
        if (!fread(data, job.bytes, 1, stdin)) return 1;
        uses_simd = job.simd && HAS_SIMD();
        const int done = job.is_jpeg ? resize_jpeg(data, job.bytes, job.height, job.width, &job.view, &cache, out)
                                     : resize(read_array, &(Array){data, CHANNELS * job.width, CHANNELS, 1}, &job.view, &cache, out);
        putchar(done);
        if (done) normalize(out, floats, count, 0.1f, -3.0f), fwrite(floats, sizeof(float), count, stdout);
        if (done && job.patch_side) write_patches(&(Clip){out, 1, job.view.crop.height, job.view.crop.width}, job.patch_side);
        free(data), free(out), free(floats);
    }
    return free_weight_cache(&cache), 0;
}
