/* A scan's bits to coefficients. libjpeg spends most of its time here, on branches that cannot be predicted.
 * So stuffed bytes are removed beforehand, and one look-up gives all that a symbol needs, its value's bits included.
 */
#pragma once
#include "jpeg_header.h"

#define QUICK_BITS 11
#define END_OF_BLOCK 128 /* a run that leaves the block, further than any real one can */
/* Reading stops after the MCU that passes the end: six blocks of 64 symbols of 27 bits, and one load. */
#define BITS_PADDING 1400

/* The bits to pass, the zeros before the value, and a mask for the value, in one register. */
typedef uint32_t Symbol;
INLINE Symbol make_symbol(int code_bits, int run, int value_bits) { return (code_bits + value_bits) | run << 8 | ((1 << value_bits) - 1) << 16; }

typedef struct {
    Symbol quick[1 << QUICK_BITS], all[256]; /* by the next bits, with 0 for a long code; and by code */
    int limit[17], offset[17]; /* for each length, the first code that is too large, and from a code to its symbol */
} HuffmanTable;

typedef struct {
    const uint8_t *next;
    uint64_t ahead; /* starts at the top */
    uint64_t count;
} Bits;

/* From the order in the file to rows and columns. All that lies past a block goes to 0, which is written last. */
static const uint8_t ZIGZAG[64 + END_OF_BLOCK] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

SIMD static int build_huffman_table(HuffmanTable *huffman, const uint8_t *table, int is_ac) {
    int code = 0, index = 0, filled = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        huffman->offset[length] = index - code;
        huffman->limit[length] = code + table[length - 1];
        if (huffman->limit[length] >= 1 << length) return 0;
        for (; code < huffman->limit[length]; code++, index++) {
            const int byte = table[16 + index], run = is_ac && !byte ? END_OF_BLOCK : byte >> 4, size = byte & 15;
            if (is_ac ? size > 10 || (!size && (byte >> 4) % 15) : byte > 11) return 0;
            huffman->all[index] = make_symbol(0, run, size);
            for (const int end = length > QUICK_BITS ? 0 : (code + 1) << (QUICK_BITS - length); filled < end; filled++)
                huffman->quick[filled] = make_symbol(length, run, size);
        }
    }
    memset(huffman->quick + filled, 0, sizeof huffman->quick - filled * sizeof(Symbol));
    return 1;
}

/* Copy the bytes up to the next marker without their stuffing, and pass the marker. Returns the copy's end, or NULL. */
static uint8_t *unstuff(const uint8_t **from, const uint8_t *end, uint8_t *to, int marker) {
    for (const uint8_t *found; (found = memchr(*from, 0xFF, end - *from)) && found + 1 < end;) {
        memcpy(to, *from, found + 1 - *from);
        to += found + 1 - *from, *from = found + 2;
        if (found[1]) return found[1] == marker ? memset(to - 1, 0, BITS_PADDING) : NULL;
    }
    return NULL;
}

/* Afterwards there are 56 bits or more: enough to take two quick symbols, and look up a third. */
SIMD INLINE void refill(Bits *bits) {
    uint64_t word;
    memcpy(&word, bits->next, sizeof word);
    bits->ahead |= __builtin_bswap64(word) >> bits->count;
    bits->next += 7 - (bits->count >> 3);
    bits->count |= 56;
}

SIMD INLINE Symbol look_up(const Bits *bits, const HuffmanTable *huffman) { return huffman->quick[bits->ahead >> (64 - QUICK_BITS)]; }

/* Pass a code that is too long for the quick table. What is left of the symbol is its value. */
SIMD INLINE Symbol take_long_code(Bits *bits, const HuffmanTable *huffman) {
    refill(bits);
    for (int length = QUICK_BITS + 1; length <= 16; length++) {
        const int code = bits->ahead >> (64 - length);
        if (code < huffman->limit[length]) {
            bits->ahead <<= length, bits->count -= length;
            refill(bits);
            return huffman->all[code + huffman->offset[length]];
        }
    }
    return make_symbol(0, 64, 0); /* No such code. This run ends the block where no valid one ends. */
}

/* Returns the symbol's value, and moves `index` over the zeros before it. */
SIMD INLINE int take_value(Bits *bits, const HuffmanTable *huffman, Symbol symbol, size_t *index) {
    if (__builtin_expect(!symbol, 0)) symbol = take_long_code(bits, huffman);
    const int mask = symbol >> 16, value = bits->ahead >> (-symbol & 63) & mask;
    bits->ahead <<= symbol & 63, bits->count -= (uint8_t)symbol, *index += (uint8_t)(symbol >> 8);
    return value - (mask & (2 * value - mask) >> 31); /* The lower half stands for negative values. */
}

/* Into a block of zeros. `last_dc` carries from block to block. */
SIMD INLINE int read_block(Bits *bits, const HuffmanTable *dc, const HuffmanTable *ac, int16_t *last_dc, int16_t *block) {
    size_t index = 0;
    refill(bits);
    *last_dc += take_value(bits, dc, look_up(bits, dc), &index);
    /* Each look-up comes before the last value's store, so that it need not wait for that store's address. */
    for (Symbol symbol = look_up(bits, ac); ++index < 64;) {
        refill(bits);
        int value = take_value(bits, ac, symbol, &index);
        symbol = look_up(bits, ac);
        block[ZIGZAG[index]] = value;
        if (++index >= 64) break;
        value = take_value(bits, ac, symbol, &index);
        symbol = look_up(bits, ac);
        block[ZIGZAG[index]] = value;
    }
    block[0] = *last_dc;
    return index == 64 || index > END_OF_BLOCK;
}
