/* A baseline JPEG's segments, up to its scan. Whatever is rare, or would make libjpeg warn, is refused. */
#pragma once
#include "kernel.h"
#include "simd.h"

enum { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, SOI = 0xD8, EOI, SOS, DQT, DRI = 0xDD, APP0 = 0xE0, APP1, APP14 = 0xEE, APP15, COM = 0xFE };
#define TABLES 4
#define LONGEST_SIDE 65500 /* libjpeg's limit */

typedef struct {
    int id, across, down; /* its blocks in one MCU */
    int quant_index;
    const uint8_t *quant, *dc, *ac; /* tables, as the file holds them */
} Component;

typedef struct {
    int height, width, count, restart_interval, may_rotate;
    Component components[CHANNELS];
    const uint8_t *quant[TABLES], *huffman[2][TABLES], *scan;
} Header;

static int two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int read_frame(Header *header, const uint8_t *at, int size) {
    if (header->count || size < 6 || at[0] != 8 || (at[5] != 1 && at[5] != CHANNELS) || size != 6 + 3 * at[5]) return 0;
    header->height = two_bytes(at + 1), header->width = two_bytes(at + 3), header->count = at[5];
    for (int i = 0; i < header->count; i++) {
        const int id = at[6 + 3 * i], sampling = at[7 + 3 * i], table = at[8 + 3 * i];
        /* Ids that count up from 0 or 1 rule out "RGB". Only luma may have more than one block. */
        if (id != at[6] + i || at[6] > 1 || table >= TABLES) return 0;
        if (sampling != 0x11 && (i > 0 || (sampling != 0x21 && sampling != 0x22))) return 0;
        const int blocks = header->count == 1 ? 0x11 : sampling;
        header->components[i] = (Component){id, blocks >> 4, blocks & 15, table};
    }
    /* libjpeg upsamples very narrow images in another way. */
    return header->width >= 8 && MAX(header->height, header->width) <= LONGEST_SIDE;
}

static int read_quant_tables(Header *header, const uint8_t *at, int size) {
    for (; size >= 65 && at[0] < TABLES && !memchr(at + 1, 0, 64); at += 65, size -= 65) header->quant[at[0]] = at + 1;
    return size == 0;
}

static int read_huffman_tables(Header *header, const uint8_t *at, int size) {
    while (size >= 17) {
        int symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += at[length];
        if (at[0] >> 4 > 1 || (at[0] & 15) >= TABLES || symbols > 256) return 0;
        header->huffman[at[0] >> 4][at[0] & 15] = at + 1;
        if ((size -= 17 + symbols) > 0) at += 17 + symbols;
    }
    return size == 0;
}

static int read_scan_header(Header *header, const uint8_t *at, int size) {
    if (!header->count || size != 4 + 2 * header->count || at[0] != header->count) return 0;
    for (int i = 0; i < header->count; i++) {
        Component *component = header->components + i;
        const int dc = at[2 + 2 * i] >> 4, ac = at[2 + 2 * i] & 15;
        if (at[1 + 2 * i] != component->id || dc >= TABLES || ac >= TABLES) return 0;
        component->dc = header->huffman[0][dc], component->ac = header->huffman[1][ac];
        component->quant = header->quant[component->quant_index];
        if (!component->dc || !component->ac || !component->quant) return 0;
    }
    header->scan = at + size;
    return !memcmp(at + size - 3, "\0\x3F\0", 3);
}

static int read_segment(Header *header, int marker, const uint8_t *at, int size) {
    switch (marker) {
    case SOF0: case SOF1: return read_frame(header, at, size);
    case DQT: return read_quant_tables(header, at, size);
    case DHT: return read_huffman_tables(header, at, size);
    case SOS: return read_scan_header(header, at, size);
    case DRI: return size == 2 && (header->restart_interval = two_bytes(at), 1);
    case APP0: return size < 6 || memcmp(at, "JFIF", 5) || at[5] == 1;    /* its major version */
    case APP1: return header->may_rotate = 1;                              /* EXIF or XMP */
    case APP14: return size < 12 || memcmp(at, "Adobe", 5) || at[11] == 1; /* YCbCr */
    default: return (marker > APP0 && marker <= APP15) || marker == COM;
    }
}

static int read_header(Header *header, const uint8_t *at, const uint8_t *end) {
    *header = (Header){0};
    if (end - at < 2 || at[0] != 0xFF || at[1] != SOI) return 0;
    for (at += 2; !header->scan; at += 2 + two_bytes(at + 2)) {
        if (end - at < 4 || at[0] != 0xFF || two_bytes(at + 2) < 2 || two_bytes(at + 2) > end - at - 2) return 0;
        if (!read_segment(header, at[1], at + 4, two_bytes(at + 2) - 2)) return 0;
    }
    return 1;
}
