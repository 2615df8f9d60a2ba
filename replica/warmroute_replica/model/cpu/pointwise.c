// What a Llama-style layer does between its projections. Each is one pass, where torch makes several.
#include <math.h>

#include "vector.h"

enum { PARALLEL_ELEMENTS = 8192 };

// Add `change` to `state` unless it is null, and write the result's RMS norm to `output`.
void add_and_norm(element *output, element *state, const element *change, const element *weight,
                  int64_t rows, int64_t size, double epsilon, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > PARALLEL_ELEMENTS)
  for (int64_t row = 0; row < rows; row++) {
    element *own = state + row * size;
    floats squares = splat(0);
    for (int64_t at = 0; at < size; at += LANES) {
      floats x = load(own + at, size - at);
      if (change) store(own + at, size - at, x += load(change + row * size + at, size - at));
      squares += x * x;
    }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    float scale = 1 / sqrtf(sum / size + epsilon);
    for (int64_t at = 0; at < size; at += LANES) {
      floats x = load(own + at, size - at) * scale * load(weight + at, size - at);
      store(output + row * size + at, size - at, x);
    }
  }
}

// Rotary embedding, in place. `states` is [rows][heads][size]; `cosines` and `sines` are [rows][size].
void rotate(element *states, const element *cosines, const element *sines, int64_t rows,
            int64_t heads, int64_t size, int64_t threads) {
  int64_t half = size / 2;
#pragma omp parallel for num_threads(threads) if (rows * heads * size > PARALLEL_ELEMENTS)
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t at = 0; at < half; at += LANES) {
      int64_t count = half - at;
      floats cosine = load(cosines + row * size + at, count);
      floats sine = load(sines + row * size + at, count);
      for (int64_t head = 0; head < heads; head++) {
        element *pair = states + (row * heads + head) * size + at;
        floats x = load(pair, count), y = load(pair + half, count);
        store(pair, count, x * cosine - y * sine);
        store(pair + half, count, y * cosine + x * sine);
      }
    }
  }
}

// gate = silu(gate) * up
void gate_in_place(element *gate, const element *up, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > PARALLEL_ELEMENTS)
  for (int64_t at = 0; at < count; at += LANES) {
    floats x = load(gate + at, count - at);
    store(gate + at, count - at, x * sigmoid(x) * load(up + at, count - at));
  }
}
