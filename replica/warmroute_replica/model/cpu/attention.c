// Paged attention over the tiles that tiles.py plans, reading keys and values where they lie.
//
// A lane is one (token, query head) pair. Keys and values are then only ever broadcast, so they
// need no transposing, and the online softmax needs no sum across lanes.
#include <math.h>

#include "kernels.h"

enum {
  CHUNK = 32,                          // keys taken at a time
  BAND = 3,                            // vectors of queries taken at a time
  SPAN = REGISTERS == 32 ? 8 : 4,      // with BAND, the sums that fill the registers
};
static const float NO_PEAK = -1e30f;  // finite, so that a query that sees no key makes no NaN

typedef struct {
  element *output;
  const element *query, *keys, *values;
  int64_t window;
  float scale, softcap;
} Layer;

// Up to BAND vectors of queries, and their running softmax. Scores are in base 2.
typedef struct {
  floats (*query)[BAND], (*weighted)[BAND];  // [size]
  floats peak[BAND], total[BAND];
  ints position[BAND];
  int32_t earliest, latest;
} Band;

typedef struct {
  const float *keys, *values;  // [CHUNK][padded size], with zeros after `count`
  int32_t start, count;
  const element *upcoming[2][CHUNK];  // the next chunk's keys and values, to fetch meanwhile
} Chunk;

INLINE int64_t padded(int64_t size) { return CEIL_DIV(size, 16) * 16; }

INLINE void score(floats (*scores)[BAND], const Band *band, const Chunk *chunk, int64_t size,
                  bool fetches, const int width) {
  for (int first = 0; first < CHUNK; first += SPAN) {
    floats sums[SPAN][BAND] = {0};
    const float *keys = chunk->keys + first * size;
    for (int64_t strip = 0; strip < size; strip += 16) {
      if (fetches)
        UNROLLED for (int k = 0; k < SPAN; k++)
          __builtin_prefetch(chunk->upcoming[0][first + k] + strip, 0, 2);
      for (int64_t at = strip; at < strip + 16; at++)
        UNROLLED for (int k = 0; k < SPAN; k++)
          UNROLLED for (int v = 0; v < width; v++)
            sums[k][v] += band->query[at][v] * keys[k * size + at];
    }
    UNROLLED for (int k = 0; k < SPAN; k++)
      UNROLLED for (int v = 0; v < width; v++) scores[first + k][v] = sums[k][v];
  }
}

INLINE void cap_and_mask(floats (*scores)[BAND], const Band *band, const Chunk *chunk,
                         const Layer *layer, const int width) {
  int32_t window = layer->window;
  if (layer->softcap) {
    float cap = layer->softcap * LOG2_E;
    for (int k = 0; k < CHUNK; k++)
      for (int v = 0; v < width; v++)
        scores[k][v] = cap * (2 * sigmoid(scores[k][v] * (2 / cap)) - 1);
  }
  bool sees_all = chunk->start + CHUNK - 1 <= band->earliest && band->latest - chunk->start < window;
  if (sees_all && chunk->count == CHUNK) return;
  for (int k = 0; k < CHUNK; k++) {
    for (int v = 0; v < width; v++) {
      ints distance = band->position[v] - (k < chunk->count ? chunk->start + k : INT32_MAX);
      scores[k][v] = where((distance >= 0) & (distance < window), scores[k][v], splat(-INFINITY));
    }
  }
}

INLINE void absorb(Band *band, const Chunk *chunk, const Layer *layer, int64_t size, bool fetches,
                   const int width) {
  floats scores[CHUNK][BAND], fade[BAND];
  score(scores, band, chunk, size, fetches, width);
  cap_and_mask(scores, band, chunk, layer, width);
  for (int v = 0; v < width; v++) {
    floats peak = band->peak[v], total = splat(0);
    for (int k = 0; k < CHUNK; k++) peak = where(scores[k][v] > peak, scores[k][v], peak);
    for (int k = 0; k < CHUNK; k++) total += scores[k][v] = power_of_two(scores[k][v] - peak);
    fade[v] = power_of_two(band->peak[v] - peak);
    band->total[v] = band->total[v] * fade[v] + total;
    band->peak[v] = peak;
  }
  for (int64_t first = 0; first < size; first += SPAN) {
    floats sums[SPAN][BAND];
    UNROLLED for (int at = 0; at < SPAN; at++)
      UNROLLED for (int v = 0; v < width; v++) sums[at][v] = band->weighted[first + at][v] * fade[v];
    for (int k = 0; k < CHUNK; k++) {
      if (fetches) __builtin_prefetch(chunk->upcoming[1][k] + first, 0, 2);
      UNROLLED for (int at = 0; at < SPAN; at++)
        UNROLLED for (int v = 0; v < width; v++)
          sums[at][v] += scores[k][v] * chunk->values[k * size + first + at];
    }
    UNROLLED for (int at = 0; at < SPAN; at++)
      UNROLLED for (int v = 0; v < width; v++) band->weighted[first + at][v] = sums[at][v];
  }
}

// Note where the chunk at `start` lies. Past the tile's end, its last key stands in.
static void locate(Chunk *chunk, const Step *step, const Layer *layer, Tile tile, int64_t kv_head,
                   int32_t start) {
  int32_t position = MIN(start, tile.key_end - 1), block_size = step->block_size;
  const int32_t *block = step->tables + tile.table_start + position / block_size;
  int32_t offset = position % block_size;
  for (int k = 0; k < CHUNK; k++) {
    int64_t at = (((int64_t)*block * block_size + offset) * step->kv_heads + kv_head) * step->size;
    chunk->upcoming[0][k] = layer->keys + at;
    chunk->upcoming[1][k] = layer->values + at;
    if (++position < tile.key_end && ++offset == block_size) offset = 0, block++;
  }
}

static void stage(float *to, const element *const *from, int count, int64_t size) {
  for (int k = 0; k < CHUNK; k++)
    for (int64_t at = 0; at < padded(size); at += LANES, to += LANES)
      *(floats *)to = load(from[k] + at, k < count ? size - at : 0);
}

static void open_band(Band *band, const Step *step, const Layer *layer, Tile tile, int64_t kv_head,
                      int first_lane, int lanes) {
  int64_t group = step->heads / step->kv_heads, size = step->size;
  memset(band->query, 0, padded(size) * sizeof *band->query);
  memset(band->weighted, 0, padded(size) * sizeof *band->weighted);
  band->earliest = INT32_MAX, band->latest = 0;
  for (int v = 0; v < BAND; v++) {
    band->peak[v] = splat(NO_PEAK), band->total[v] = splat(0), band->position[v] = (ints){0};
  }
  for (int lane = 0; lane < lanes; lane++) {
    int64_t row = step->entry_rows[tile.first_entry + (first_lane + lane) / group];
    int64_t head = kv_head * group + (first_lane + lane) % group;
    int32_t position = band->position[lane / LANES][lane % LANES] = step->positions[row];
    band->earliest = MIN(band->earliest, position), band->latest = MAX(band->latest, position);
    for (int64_t at = 0; at < size; at += LANES) {
      floats x = load(layer->query + (row * step->heads + head) * size + at, size - at);
      x *= layer->scale * LOG2_E;
      UNROLLED for (int i = 0; i < LANES; i++) ((float *)band->query[at + i])[lane] = x[i];
    }
  }
}

static void close_band(const Band *band, const Step *step, const Layer *layer, Tile tile,
                       int64_t kv_head, int first_lane, int lanes) {
  int64_t group = step->heads / step->kv_heads, size = step->size;
  for (int lane = 0; lane < lanes; lane++) {
    int64_t entry = tile.first_entry + (first_lane + lane) / group, part = step->entry_parts[entry];
    int64_t head = kv_head * group + (first_lane + lane) % group;
    float total = band->total[lane / LANES][lane % LANES];
    if (part >= 0) {
      float *to = step->parts + (part * step->heads + head) * (size + 2);
      for (int64_t at = 0; at < size; at++) to[at] = ((float *)band->weighted[at])[lane];
      to[size] = band->peak[lane / LANES][lane % LANES], to[size + 1] = total;
      continue;
    }
    element *to = layer->output + (step->entry_rows[entry] * step->heads + head) * size;
    for (int64_t at = 0; at < size; at += LANES) {
      floats x;
      UNROLLED for (int i = 0; i < LANES; i++) x[i] = ((float *)band->weighted[at + i])[lane];
      store(to + at, size - at, x / total);
    }
  }
}

static bool attend_tile(const Step *step, const Layer *layer, Tile tile, int64_t kv_head) {
  int lanes = tile.entries * (step->heads / step->kv_heads), count = CEIL_DIV(lanes, BAND * LANES);
  int64_t size = padded(step->size);
  float *memory = aligned_alloc(CACHE_LINE, 2 * size * (CHUNK + count * BAND * LANES) * 4);
  if (!memory) return false;
  float *keys = memory, *values = keys + CHUNK * size;
  floats(*columns)[BAND] = (void *)(values + CHUNK * size);
  Band bands[count];
  int32_t earliest = INT32_MAX;
  for (int b = 0, lane = 0; b < count; b++, lane += BAND * LANES) {
    bands[b].query = columns + 2 * b * size, bands[b].weighted = bands[b].query + size;
    open_band(&bands[b], step, layer, tile, kv_head, lane, MIN(BAND * LANES, lanes - lane));
    earliest = MIN(earliest, bands[b].earliest);
  }

  Chunk chunk = {keys, values, .start = MAX(tile.key_start, earliest - layer->window + 1)};
  locate(&chunk, step, layer, tile, kv_head, chunk.start);
  for (; chunk.start < tile.key_end; chunk.start += CHUNK) {
    chunk.count = MIN(CHUNK, tile.key_end - chunk.start);
    stage(keys, chunk.upcoming[0], chunk.count, step->size);
    stage(values, chunk.upcoming[1], chunk.count, step->size);
    locate(&chunk, step, layer, tile, kv_head, chunk.start + CHUNK);
    for (int b = 0; b < count; b++) {
      if (chunk.start > bands[b].latest) continue;
      int width = CEIL_DIV(lanes, LANES) - b * BAND;
      if (width == 1) absorb(&bands[b], &chunk, layer, size, b == 0, 1);
      else if (width == 2) absorb(&bands[b], &chunk, layer, size, b == 0, 2);
      else absorb(&bands[b], &chunk, layer, size, b == 0, BAND);
    }
  }

  for (int b = 0, lane = 0; b < count; b++, lane += BAND * LANES)
    close_band(&bands[b], step, layer, tile, kv_head, lane, MIN(BAND * LANES, lanes - lane));
  free(memory);
  return true;
}

static void merge(const Step *step, element *output, int64_t row, int64_t head) {
  int64_t size = step->size, stride = step->heads * (size + 2);
  int64_t count = step->part_starts[row + 1] - step->part_starts[row];
  if (!count) return;
  const float *parts = step->parts + step->part_starts[row] * stride + head * (size + 2);
  float peak = NO_PEAK, total = 0, sums[padded(size)];
  memset(sums, 0, sizeof sums);
  for (int64_t p = 0; p < count; p++) peak = MAX(peak, parts[p * stride + size]);
  for (const float *part = parts; part < parts + count * stride; part += stride) {
    float weight = power_of_two(splat(part[size] - peak))[0];
    total += weight * part[size + 1];
    for (int64_t at = 0; at < size; at++) sums[at] += weight * part[at];
  }
  output += (row * step->heads + head) * size;
  for (int64_t at = 0; at < size; at += LANES)
    store(output + at, size - at, *(floats *)(sums + at) / total);
}

bool attend(const Step *step, const AttentionParams *params, element *output, const element *query,
            const element *key, const element *value, element *keys, element *values) {
  int64_t window = params->window ? MIN(params->window, INT32_MAX) : INT32_MAX;
  Layer layer = {output, query, keys, values, window, params->scale, params->softcap};
  int64_t width = step->kv_heads * step->size;
  bool succeeded = true;
#pragma omp parallel num_threads(step->threads) reduction(&& : succeeded)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < step->tokens; row++) {
      memcpy(keys + step->slots[row] * width, key + row * width, width * sizeof(element));
      memcpy(values + step->slots[row] * width, value + row * width, width * sizeof(element));
    }
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < step->tile_count * step->kv_heads; task++) {
      Tile tile = step->tiles[task / step->kv_heads];
      succeeded &= attend_tile(step, &layer, tile, task % step->kv_heads);
    }
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < step->tokens * step->heads; task++)
      merge(step, output, task / step->heads, task % step->heads);
  }
  return succeeded;
}
