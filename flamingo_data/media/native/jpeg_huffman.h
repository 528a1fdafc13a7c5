/* A scan's bits to coefficients. libjpeg spends most of its time here, on branches that cannot be predicted.
 * So stuffed bytes are removed beforehand, and one look-up gives all that a symbol needs, its value's bits included.
 * Each look-up has to wait for the one before it, so most give two symbols.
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

/* Up to two AC symbols in one register. The lower half is a `Symbol` for the last, which counts the bits and the
 * places of both. The upper half has the place, the bits and the value of a short one before it: the lead.
 * Without a lead, a zero goes to the next place.
 */
typedef uint64_t Pair;
INLINE size_t place_of(Pair pair) { return (uint8_t)(pair >> 8); }
INLINE size_t lead_place_of(Pair pair) { return pair >> 56; }
INLINE int lead_bits_of(Pair pair) { return (uint8_t)(pair >> 48); }
INLINE int16_t lead_value_of(Pair pair) { return (int16_t)(pair >> 32); }

/* Added to a symbol, it makes the pair in which `symbol` leads that one. */
INLINE Pair as_lead(Symbol symbol, int16_t value) {
    const Pair bits = (uint8_t)symbol, place = place_of(symbol);
    return bits | (place + 1) << 8 | (Pair)(uint16_t)value << 32 | bits << 48 | place << 56;
}

typedef struct {
    HuffmanTable single;
    Pair pairs[1 << QUICK_BITS];
} AcTable;

typedef struct {
    const uint8_t *next;
    uint64_t ahead; /* starts at the top */
    uint64_t count;
} Bits;

/* From the order in the file to rows and columns. All that lies past a block goes to 0, which is written last. */
static const uint8_t ZIGZAG[64 + 16 + END_OF_BLOCK] = {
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

/* The lower half of a value's range stands for negative values. */
INLINE int with_sign(int value, int mask) { return value - (mask & (2 * value - mask) >> 31); }

SIMD static int build_ac_table(AcTable *ac, const uint8_t *table) {
    if (!build_huffman_table(&ac->single, table, 1)) return 0;
    const Symbol *quick = ac->single.quick;
    for (int start = 0, count; start < 1 << QUICK_BITS; start += count) {
        const Symbol first = quick[start];
        const int bits = (uint8_t)first, room = bits ? MAX(QUICK_BITS - bits, 0) : 0, mask = first >> 16;
        const Pair lead = as_lead(first, with_sign(start >> room & mask, mask));
        /* Codes are in the order of their lengths, so those that fit into the room come first. */
        const int fitting = room && place_of(first) != END_OF_BLOCK ? ac->single.limit[room] : 0;
        count = 1 << room;
        for (int i = 0; i < fitting; i++) ac->pairs[start + i] = lead + quick[i << bits];
        for (int i = fitting; i < count; i++) ac->pairs[start + i] = first;
    }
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

/* Afterwards there are 56 bits or more: enough to take two quick pairs, and look up a third. */
SIMD INLINE void refill(Bits *bits) {
    uint64_t word;
    memcpy(&word, bits->next, sizeof word);
    bits->ahead |= __builtin_bswap64(word) >> bits->count;
    bits->next += 7 - (bits->count >> 3);
    bits->count |= 56;
}

SIMD INLINE void pass(Bits *bits, uint8_t count) { bits->ahead <<= count & 63, bits->count -= count; }

SIMD INLINE Symbol look_up(const Bits *bits, const HuffmanTable *huffman) { return huffman->quick[bits->ahead >> (64 - QUICK_BITS)]; }

/* Pass a code that is too long for the quick table. What is left of the symbol is its value. */
SIMD INLINE Symbol take_long_code(Bits *bits, const HuffmanTable *huffman) {
    refill(bits);
    for (int length = QUICK_BITS + 1; length <= 16; length++) {
        const int code = bits->ahead >> (64 - length);
        if (code < huffman->limit[length]) {
            pass(bits, length);
            refill(bits);
            return huffman->all[code + huffman->offset[length]];
        }
    }
    return make_symbol(0, 64, 0); /* No such code. This run ends the block where no valid one ends. */
}

SIMD INLINE int peek_value(const Bits *bits, Symbol symbol) { return with_sign(bits->ahead >> (-symbol & 63) & symbol >> 16, symbol >> 16); }

/* Stores the values of `pair`. Unless that ends the block, it moves on to the next pair and returns 1. */
SIMD INLINE int take_pair(Bits *bits, const AcTable *ac, Pair *pair, size_t *index, int16_t *block) {
    if (__builtin_expect(!*pair, 0)) *pair = take_long_code(bits, &ac->single);
    const size_t last = *index + place_of(*pair), lead_at = ZIGZAG[*index + lead_place_of(*pair)], at = ZIGZAG[last];
    const int lead_value = lead_value_of(*pair), value = peek_value(bits, *pair), goes_on = last < 63;
    /* The look-up comes before the stores, so that it need not wait for their addresses. */
    if (goes_on) pass(bits, *pair), *index = last + 1, *pair = ac->pairs[bits->ahead >> (64 - QUICK_BITS)];
    block[lead_at] = lead_value, block[at] = value;
    return goes_on;
}

/* Into a block of zeros. `last_dc` carries from block to block. */
SIMD INLINE int read_block(Bits *bits, const HuffmanTable *dc, const AcTable *ac, int16_t *last_dc, int16_t *block) {
    refill(bits);
    Symbol symbol = look_up(bits, dc);
    if (__builtin_expect(!symbol, 0) && place_of(symbol = take_long_code(bits, dc))) return 0;
    *last_dc += peek_value(bits, symbol);
    pass(bits, symbol);
    size_t index = 1;
    Pair pair = ac->pairs[bits->ahead >> (64 - QUICK_BITS)];
    do refill(bits);
    while (take_pair(bits, ac, &pair, &index, block) && take_pair(bits, ac, &pair, &index, block));
    /* If the lead has filled the block, the other symbol was the next block's. */
    if (__builtin_expect(index + lead_place_of(pair) >= 63, 0) && lead_bits_of(pair)) pair = lead_bits_of(pair) | lead_place_of(pair) << 8;
    pass(bits, pair), index += place_of(pair);
    block[0] = *last_dc;
    return (index == 63) | (index >= END_OF_BLOCK);
}
