/* Pooled lookup in FBGEMM's quantized tables, for x86-64 with AVX2. accelerated.py compiles it.
 *
 * The arithmetic is the same as FBGEMM's, so the results are bit-identical. Only the memory access
 * differs. The ids of a tile of bags are first checked and converted to addresses, so that
 * prefetching can continue across the ends of bags and tables.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum {
    AHEAD = 16,             /* rows between a prefetch and its use */
    BURST = 8,              /* rows whose pages are looked up together */
    TILE = 256,             /* bags whose ids are resolved together; a thread's piece of work */
    IDS_PER_THREAD = 4096,  /* with fewer, waking a thread costs more than it saves */
    HUGE_PAGE = 2 << 20,
    LARGE_OUTPUT = 4 << 20, /* bytes; a larger output bypasses the cache and uses huge pages */
};
enum { FLOAT32, FLOAT16, BFLOAT16, STREAMED_FLOAT32 };

typedef const uint8_t *Row;

/* One pooled feature. accelerated.py writes these as rows of int64. */
typedef struct {
    Row table;
    int64_t rows, row_bytes, bits, dim, mean, key, column;
} Feature;

/* A KeyedJaggedTensor, whose bag for a key and a sample is number `key * batch + sample`. */
typedef struct {
    const void *ids;
    const float *weights;
    const int64_t *offsets;
    int64_t id_bytes, batch;
} Input;

typedef struct {
    void *values;
    int64_t width, format;
} Output;

typedef struct {
    const Feature *feature;
    const Row *rows;
    const float *weights;
    int64_t length, place; /* of its first column in the output */
} Bag;

INLINE int64_t integer(const void *array, int64_t bytes, int64_t at) {
    return bytes == 8 ? ((const int64_t *)array)[at] : ((const int32_t *)array)[at];
}

/* The eight values that start at `at`. They take `bits` bytes, and no more is read. */
INLINE __m256 unpack(Row at, int bits) {
    if (bits == 32) return _mm256_loadu_ps((const float *)at);
    if (bits == 16) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
    if (bits == 8)
        return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at)));
    int32_t word; /* ends with the values; for int2, its first half holds earlier data */
    memcpy(&word, at + bits - 4, 4);
    __m256i shifts = bits == 4 ? _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)
                               : _mm256_setr_epi32(16, 18, 20, 22, 24, 26, 28, 30);
    __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
    return _mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32((1 << bits) - 1)));
}

INLINE void store(const Output *out, int64_t place, __m256 values) {
    if (out->format == FLOAT32) {
        _mm256_storeu_ps((float *)out->values + place, values);
    } else if (out->format == STREAMED_FLOAT32) {
        _mm256_stream_ps((float *)out->values + place, values);
    } else {
        __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
        if (out->format == BFLOAT16) { /* FBGEMM rounds ties away from zero, and torch to even */
            __m256i top = _mm256_castps_si256(values);
            top = _mm256_srli_epi32(_mm256_add_epi32(top, _mm256_set1_epi32(1 << 15)), 16);
            halves = _mm256_castsi256_si128(top);
            halves = _mm_packus_epi32(halves, _mm256_extracti128_si256(top, 1));
        }
        _mm_storeu_si128((__m128i *)((uint16_t *)out->values + place), halves);
    }
}

/* Pool `vectors` × 8 columns of a bag, from column `first` on. The sums stay in registers. */
INLINE void pool_columns(Bag bag, int64_t first, int bits, int vectors, Output out) {
    const int header = bits <= 8 ? 4 : 0; /* an fp16 scale and bias */
    const int64_t start = header + first * bits / 8;
    /* The three cache lines around these columns are prefetched. The middle one goes first, for
     * several rows at once, so that their misses in the TLB overlap. */
    const int64_t low = (start - header) / 128 * 128;
    const int64_t high = MIN(low + 128, bag.feature->dim * bits / 8) + header - 1;
    __m256 sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = _mm256_setzero_ps();
    for (int64_t i = 0; i < bag.length; i++) {
        if ((uintptr_t)(bag.rows + i) / sizeof(Row) % BURST == 0) {
            UNROLLED for (int next = 0; next < BURST; next++)
                PREFETCH(bag.rows[i + 2 * AHEAD + next] + (low + high) / 2);
        }
        PREFETCH(bag.rows[i + AHEAD] + low);
        PREFETCH(bag.rows[i + AHEAD] + high);
        Row row = bag.rows[i];
        __m256 scale = _mm256_set1_ps(bag.weights ? bag.weights[i] : 1), bias = scale;
        if (header) {
            int32_t pair;
            memcpy(&pair, row, 4);
            __m256 both = _mm256_cvtph_ps(_mm_set1_epi32(pair));
            if (bag.weights) both = _mm256_mul_ps(both, scale);
            scale = _mm256_moveldup_ps(both), bias = _mm256_movehdup_ps(both);
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (header) sums[v] = _mm256_add_ps(sums[v], bias);
            sums[v] = _mm256_fmadd_ps(unpack(row + start + v * bits, bits), scale, sums[v]);
        }
    }
    __m256 factor = _mm256_set1_ps(bag.feature->mean && bag.length ? 1.0f / bag.length : 1);
    UNROLLED for (int v = 0; v < vectors; v++)
        store(&out, bag.place + first + 8 * v, _mm256_mul_ps(sums[v], factor));
}

INLINE void pool_bag(Bag bag, int bits, Output out) {
    const int64_t dim = bag.feature->dim;
    int64_t done = 0;
    for (; bits < 32 && done + 64 <= dim; done += 64) pool_columns(bag, done, bits, 8, out);
    for (; done + 32 <= dim; done += 32) pool_columns(bag, done, bits, 4, out);
    /* The last eight overlap those before them, so that nothing past the row is read. */
    for (; done < dim; done += 8) pool_columns(bag, MIN(done, dim - 8), bits, 1, out);
}

/* Pool `count` bags, from number `begin` on. They are numbered feature by feature. */
static int pool_tile(const Feature *features, Input in, int64_t begin, int count, Output out) {
    Bag bags[TILE];
    int64_t starts[TILE], total = 0, sample = begin % in.batch;
    const Feature *feature = features + begin / in.batch;
    for (int b = 0; b < count; b++) {
        const int64_t *span = in.offsets + feature->key * in.batch + sample;
        bags[b] = (Bag){feature, NULL, in.weights ? in.weights + span[0] : NULL, span[1] - span[0],
                        sample * out.width + feature->column};
        starts[b] = span[0], total += bags[b].length;
        if (++sample == in.batch) sample = 0, feature++;
    }

    Row *rows = malloc((total + 3 * AHEAD) * sizeof *rows), *next = rows;
    if (!rows) return 0;
    int inside = 1;
    for (int b = 0; b < count; b++) {
        const Feature table = *bags[b].feature;
        bags[b].rows = next;
        for (int64_t i = starts[b], end = i + bags[b].length; i < end; i++) {
            uint64_t id = integer(in.ids, in.id_bytes, i); /* a negative one becomes huge */
            inside &= id < (uint64_t)table.rows;
            *next++ = (Row)((uintptr_t)table.table + id * table.row_bytes);
        }
    }
    for (int i = 0; i < 3 * AHEAD; i++) next[i] = features->table; /* only ever prefetched */
    for (int i = 0; i < 2 * AHEAD; i++) PREFETCH(rows[i] + 64);
    for (int i = 0; i < AHEAD; i++) PREFETCH(rows[i]);

    for (int b = 0; b < count && inside; b++) {
        switch (bags[b].feature->bits) { /* as a constant, so that each gets code of its own */
        case 2: pool_bag(bags[b], 2, out); break;
        case 4: pool_bag(bags[b], 4, out); break;
        case 8: pool_bag(bags[b], 8, out); break;
        case 16: pool_bag(bags[b], 16, out); break;
        default: pool_bag(bags[b], 32, out);
        }
    }
    _mm_sfence(); /* for streamed stores */
    free(rows);
    return inside;
}

/* Whether the lengths are those of `id_count` ids. If so, `offsets` has their running sum. */
static int accumulate(const void *lengths, int64_t length_bytes, int64_t count, int64_t id_count,
                      int64_t *offsets) {
    int64_t sum = offsets[0] = 0;
    for (int64_t bag = 0; bag < count; bag++) {
        int64_t length = integer(lengths, length_bytes, bag);
        if (length < 0 || length > id_count - sum) return 0;
        offsets[bag + 1] = sum += length;
    }
    return sum == id_count;
}

/* A large output is often newly mapped memory, whose page faults can take as long as the lookup.
 * Ordinary stores to it would also evict rows from the cache. */
static void prepare_if_large(Output *out, const Feature *features, int64_t count, int64_t batch) {
    uintptr_t begin = (uintptr_t)out->values;
    uintptr_t end = begin + batch * out->width * (out->format == FLOAT32 ? 4 : 2);
    if (end - begin < LARGE_OUTPUT) return;
    uintptr_t first = begin + -begin % HUGE_PAGE, last = end - end % HUGE_PAGE;
    madvise((void *)first, last - first, MADV_HUGEPAGE);
    int whole_lines = out->format == FLOAT32 && begin % 64 == 0;
    for (int64_t f = 0; f < count; f++) whole_lines &= features[f].dim % 16 == 0;
    if (whole_lines) out->format = STREAMED_FLOAT32;
}

/* Fill `values`, or return 0 if an id is out of range or the lengths do not match the ids. */
int pool(const Feature *features, int64_t count, int64_t keys, int64_t batch, const void *ids,
         int64_t id_bytes, int64_t id_count, const void *lengths, int64_t length_bytes,
         const float *weights, void *values, int64_t format, int64_t threads) {
    int64_t *offsets = malloc((keys * batch + 1) * sizeof *offsets), bags = count * batch;
    int good = offsets && accumulate(lengths, length_bytes, keys * batch, id_count, offsets);
    if (good) {
        Input in = {ids, weights, offsets, id_bytes, batch};
        Output out = {values, features[count - 1].column + features[count - 1].dim, format};
        prepare_if_large(&out, features, count, batch);
        threads = id_count < IDS_PER_THREAD ? 1 : MIN(threads, id_count / IDS_PER_THREAD);
#pragma omp parallel for schedule(dynamic) reduction(& : good) num_threads(threads)
        for (int64_t begin = 0; begin < bags; begin += TILE)
            good &= pool_tile(features, in, begin, MIN(TILE, bags - begin), out);
    }
    free(offsets);
    return good;
}
