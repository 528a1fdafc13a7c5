/* Runs the kernel on the cases that test_native.py writes to it. Every buffer has its exact size. */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"
#include "simd.h"

int main(void) {
    struct { int is_jpeg, simd, bytes, height, width; View view; } job;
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
        free(data), free(out), free(floats);
    }
    return free_weight_cache(&cache), 0;
}
