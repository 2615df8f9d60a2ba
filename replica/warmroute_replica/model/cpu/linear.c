// output = input @ weight.T + bias, with the weight packed so that it is read once, in order.
//
// The weight is cut into panels of PANEL outputs. A float32 panel is [inputs][PANEL]. A bfloat16
// one is [inputs / 2][PANEL][2], so that a 32-bit lane holds one output's weights for two inputs.
// Inputs are padded with zeros to a multiple of STRIP, and outputs to whole panels.
#include "kernels.h"

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#include <immintrin.h>
#define HAS_PAIR_PRODUCT
typedef element operand;
#else
typedef float operand;
#endif

enum {
  PANEL = 2 * LANES,
  STRIP = 16,
  TILE_ROWS = REGISTERS == 32 ? 12 : 6,  // two sums for each row fill the registers
  BLOCK_BYTES = 384 * 1024,              // of input, which stays in the L2 cache as panels pass
  MIN_BLOCK_TILES = 4,
};

const int64_t panel_outputs = PANEL, strip_inputs = STRIP;

typedef struct {
  const operand *input;  // [inputs / STRIP][TILE_ROWS][STRIP]
  const char *panel;
  const char *upcoming;  // this tile's share of the next panel, to fetch meanwhile
  int64_t upcoming_step, strips;
} Product;

INLINE void multiply(Product tile, floats (*result)[2], const int rows, const bool is_narrow) {
  floats sums[TILE_ROWS][2];
  UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
  const words *weights = (const words *)tile.panel;
  for (int64_t strip = 0; strip < tile.strips; strip++, tile.input += TILE_ROWS * STRIP) {
#pragma GCC unroll 1
    for (int at = 0; at < STRIP; at += 2, weights += is_narrow ? 2 : 4) {
      for (int line = 0; line < CEIL_DIV((is_narrow ? 2 : 4) * LANES * 4, CACHE_LINE); line++)
        __builtin_prefetch(tile.upcoming + line * CACHE_LINE, 0, 2);
      tile.upcoming += tile.upcoming_step;
#ifdef HAS_PAIR_PRODUCT
      UNROLLED for (int row = 0; row < rows; row++) {
        int32_t pair;
        memcpy(&pair, tile.input + row * STRIP + at, sizeof pair);
        UNROLLED for (int side = 0; side < 2; side++) sums[row][side] = _mm512_dpbf16_ps(
            sums[row][side], (__m512bh)weights[side], (__m512bh)_mm512_set1_epi32(pair));
      }
#else
      UNROLLED for (int half = 0; half < 2; half++) {
        words column[2];
        UNROLLED for (int side = 0; side < 2; side++) {
          if (!is_narrow) column[side] = weights[2 * half + side];
          else if (half) column[side] = weights[side] & 0xffff0000;
          else column[side] = weights[side] << 16;
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          float x = tile.input[row * STRIP + at + half];
          UNROLLED for (int side = 0; side < 2; side++) sums[row][side] += (floats)column[side] * x;
        }
      }
#endif
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    result[row][0] = sums[row][0];
    result[row][1] = sums[row][1];
  }
}

static void multiply_any(Product tile, floats (*result)[2], int rows, bool is_narrow) {
#define CASE(n)                                                                  \
  case n:                                                                        \
    if (n > TILE_ROWS) break;                                                    \
    if (is_narrow || sizeof(element) == 2) multiply(tile, result, n, true);      \
    else multiply(tile, result, n, false);                                       \
    break;
  switch (rows) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
    CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
  }
}

// Copy one row into its tile, where every address is a constant away from one pointer.
static void stage_row(operand *to, const element *from, int64_t inputs) {
  for (int64_t at = 0; at < inputs; at += STRIP, to += TILE_ROWS * STRIP) {
    UNROLLED for (int lane = 0; lane < STRIP; lane += LANES) {
      floats x = load(from + at + lane, inputs - at - lane);
#ifdef HAS_PAIR_PRODUCT
      store(to + lane, LANES, x);
#else
      *(floats *)(to + lane) = x;
#endif
    }
  }
}

bool linear(const Linear *layer, element *output, const element *input, int64_t rows,
            int64_t threads) {
  if (!rows) return true;
  int64_t inputs = layer->inputs, outputs = layer->outputs, weight_size = layer->weight_size;
  int64_t strips = CEIL_DIV(inputs, STRIP), panels = CEIL_DIV(outputs, PANEL);
  int64_t tiles = CEIL_DIV(rows, TILE_ROWS), tile_rows = CEIL_DIV(rows, tiles);
  int64_t tile_size = strips * TILE_ROWS * STRIP, tile_bytes = tile_size * sizeof(operand);
  int64_t blocks = CEIL_DIV(tiles, MAX(MIN_BLOCK_TILES, BLOCK_BYTES / tile_bytes));
  int64_t panel_bytes = strips * STRIP * PANEL * weight_size;
  operand *staged = aligned_alloc(CACHE_LINE, tiles * tile_bytes);
  if (!staged) return false;

#pragma omp parallel num_threads(threads) if (panels * strips * rows > 256)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
      operand *to = staged + row / tile_rows * tile_size + row % tile_rows * STRIP;
      stage_row(to, input + row * inputs, inputs);
    }
#pragma omp for schedule(guided) nowait
    for (int64_t task = 0; task < blocks * panels; task++) {
      int64_t block = task / panels, column = task % panels * PANEL;
      int64_t first = block * tiles / blocks, count = (block + 1) * tiles / blocks - first;
      const char *panel = layer->weight + task % panels * panel_bytes;
      for (int64_t index = 0; index < count; index++) {
        int64_t row = (first + index) * tile_rows, height = MIN(tile_rows, rows - row);
        Product tile = {
            .input = staged + (first + index) * tile_size,
            .panel = panel,
            .upcoming = panel + panel_bytes + index * panel_bytes / count,
            .upcoming_step = 2 * PANEL * weight_size / count,
            .strips = strips,
        };
        for (int64_t r = 0; r < height; r++)  // or the stores below would each wait for memory
          for (size_t at = 0; at < PANEL; at += CACHE_LINE / sizeof(element))
            __builtin_prefetch(output + (row + r) * outputs + column + at, 1, 2);
        floats result[TILE_ROWS][2];
        multiply_any(tile, result, height, weight_size == 2);
        for (int side = 0; side < 2; side++) {
          int64_t at = column + side * LANES;
          floats offset = layer->bias ? load(layer->bias + at, outputs - at) : splat(0);
          for (int64_t r = 0; r < height; r++)
            store(output + (row + r) * outputs + at, outputs - at, result[r][side] + offset);
        }
      }
    }
  }
  free(staged);
  return true;
}
