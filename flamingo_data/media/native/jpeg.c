/* Decodes and resizes a baseline JPEG, with libjpeg-turbo's pixels. Only the blocks in the view get an inverse DCT.
 *
 * It never rejects a file: at anything unusual it returns 0, and libjpeg-turbo decodes the file instead.
 */
#include <stdlib.h>

#include "jpeg_header.h"

int upright_jpeg_size(const uint8_t *data, size_t size, int *height, int *width) {
    Header header;
    if (!read_header(&header, data, data + size) || header.may_rotate || !header.height) return 0;
    return *height = header.height, *width = header.width, 1;
}

#ifdef SIMD_NAME
#include "jpeg_pixels.h"

#define BLOCK_BYTES (64 * sizeof(int16_t))

typedef struct {
    HuffmanTable dc;
    const AcTable *ac;
    QuantTable quant;
    int16_t last_dc, *blocks; /* those of one row of MCUs, line after line */
    uint8_t *memory;          /* its plane's */
    int across, down, blocks_in_line;
} Channel;

typedef struct {
    Header header;
    Channel channels[CHANNELS];
    AcTable *ac_tables; /* one for each channel, of which the last is mostly not needed */
    Planes image;
    int columns, rows; /* of MCUs */
    /* The file's unread bytes, and the copy of those between two restart markers. */
    const uint8_t *next, *end;
    uint8_t *interval, *interval_end;
    Bits bits;
    int intervals, left_in_interval;
} Decoder;

SIMD static int set_up(Decoder *decoder) {
    const Header *header = &decoder->header;
    const Component *luma = header->components;
    decoder->columns = (header->width - 1) / (8 * luma->across) + 1, decoder->rows = (header->height - 1) / (8 * luma->down) + 1;
    decoder->image = (Planes){.is_grey = header->count == 1, .halved_across = luma->across - 1, .halved_down = luma->down - 1};
    if (!(decoder->ac_tables = malloc(header->count * sizeof(AcTable)))) return 0;
    for (int c = 0; c < header->count; c++) {
        const Component *component = header->components + c;
        Channel *channel = decoder->channels + c;
        Plane *plane = decoder->image.planes + c;
        channel->across = component->across, channel->down = component->down;
        channel->blocks_in_line = ROUND_UP(decoder->columns * channel->across, 2);
        plane->stride = 8 * channel->blocks_in_line + 2 * VECTOR;
        plane->height = (header->height * channel->down - 1) / luma->down + 1;
        plane->width = (header->width * channel->across - 1) / luma->across + 1;
        channel->blocks = malloc(channel->down * channel->blocks_in_line * BLOCK_BYTES);
        channel->memory = malloc(8 * channel->down * decoder->rows * plane->stride);
        if (!channel->blocks || !channel->memory) return 0;
        const int shares_ac = c && component->ac == component[-1].ac;
        channel->ac = shares_ac ? channel[-1].ac : decoder->ac_tables + c;
        if (!build_huffman_table(&channel->dc, component->dc, 0) || !(shares_ac || build_ac_table(decoder->ac_tables + c, component->ac))) return 0;
        plane->samples = channel->memory + VECTOR;
        build_quant_table(&channel->quant, component->quant);
    }
    decoder->next = header->scan;
    return (decoder->interval = malloc(decoder->end - decoder->next + BITS_PADDING)) != NULL;
}

static int start_interval(Decoder *decoder, int mcus_left) {
    const int wanted = decoder->header.restart_interval, is_last = !wanted || wanted >= mcus_left;
    decoder->left_in_interval = is_last ? mcus_left : wanted;
    decoder->interval_end = unstuff(&decoder->next, decoder->end, decoder->interval, is_last ? EOI : RST0 + decoder->intervals++ % 8);
    decoder->bits = (Bits){decoder->interval};
    for (int c = 0; c < CHANNELS; c++) decoder->channels[c].last_dc = 0;
    return decoder->interval_end != NULL;
}

/* Apart from its caller, so that the bits stay in registers. */
SIMD __attribute__((noinline)) static int read_blocks(Bits *from, Channel *channel, int column) {
    Bits bits = *from;
    int valid = 1;
    for (int i = 0; i < channel->across * channel->down; i++) {
        int16_t *block = channel->blocks + 64 * ((i >> 1) * channel->blocks_in_line + column * channel->across + (i & 1));
        valid &= read_block(&bits, &channel->dc, channel->ac, &channel->last_dc, block);
    }
    *from = bits;
    return valid;
}

SIMD static int read_mcu_row(Decoder *decoder, int row) {
    Channel *const first = decoder->channels, *const end = first + decoder->header.count;
    for (Channel *channel = first; channel < end; channel++) memset(channel->blocks, 0, channel->down * channel->blocks_in_line * BLOCK_BYTES);
    for (int column = 0; column < decoder->columns; column++) {
        if (!decoder->left_in_interval && !start_interval(decoder, (decoder->rows - row) * decoder->columns - column)) return 0;
        for (Channel *channel = first; channel < end; channel++)
            if (!read_blocks(&decoder->bits, channel, column)) return 0;
        const int64_t unread_bits = 8 * (decoder->interval_end - decoder->bits.next) + (int64_t)decoder->bits.count;
        decoder->left_in_interval--;
        if (unread_bits < 0 || (!decoder->left_in_interval && unread_bits >= 8)) return 0;
    }
    return 1;
}

SIMD static int inverse_dct_mcu_row(Decoder *decoder, int row, Box needed) {
    Vec longest = all32(0);
    for (int c = 0; c < decoder->header.count; c++) {
        Channel *channel = decoder->channels + c;
        const Plane *plane = decoder->image.planes + c;
        /* Upsampling also takes the samples next to those that are needed. */
        const int across = c ? decoder->image.halved_across : 0, down = c ? decoder->image.halved_down : 0;
        const int top = (needed.top >> down) - down, bottom = ((needed.top + needed.height - 1) >> down) + down;
        const int left = MAX((needed.left >> across) - across, 0);
        const int right = MIN(((needed.left + needed.width - 1) >> across) + across, plane->width - 1);
        for (int line = 0; line < channel->down; line++) {
            const int y = 8 * (row * channel->down + line);
            if (y + 7 < top || y > bottom) continue;
            uint8_t *out = plane->samples + y * plane->stride;
            const int16_t *blocks = channel->blocks + 64 * line * channel->blocks_in_line;
            for (int x = left & ~15; x <= right; x += 16)
                longest = max32(longest, inverse_dct_blocks(blocks + 64 * (x / 8), &channel->quant, out + x, plane->stride));
            for (int i = 0; across && i < 8; i++, out += plane->stride) out[-1] = out[0], out[plane->width] = out[plane->width - 1];
        }
    }
    return are_short_enough(longest);
}

int resize_jpeg(const uint8_t *data, size_t size, int height, int width, const View *view, WeightCache *cache, uint8_t *out) {
    Decoder *decoder = uses_simd ? calloc(1, sizeof(Decoder)) : NULL;
    if (!decoder) return 0;
    const Box needed = pixels_needed(view);
    decoder->end = data + size;
    int valid = read_header(&decoder->header, data, decoder->end) && decoder->header.height == height &&
                decoder->header.width == width && set_up(decoder);
    /* Rows below the view are read too, since damage there is libjpeg-turbo's to judge. */
    for (int row = 0; valid && row < decoder->rows; row++) valid = read_mcu_row(decoder, row) && inverse_dct_mcu_row(decoder, row, needed);
    valid = valid && resize(read_planes, &decoder->image, view, cache, out);
    for (int c = 0; c < CHANNELS; c++) free(decoder->channels[c].blocks), free(decoder->channels[c].memory);
    free(decoder->ac_tables), free(decoder->interval), free(decoder);
    return valid;
}
#else
int resize_jpeg(const uint8_t *data, size_t size, int height, int width, const View *view, WeightCache *cache, uint8_t *out) { return 0; }
#endif
