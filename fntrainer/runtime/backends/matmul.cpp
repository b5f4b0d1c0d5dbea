// A float32 matmul for AVX2 and AVX-512. matmul.py says when it is used, and keeps to the shapes
// that it takes: the result's columns are a multiple of 16. Operands may have any strides.
//
// Each element is summed in one order, whatever the vectors' width or the number of threads, rows
// or columns.

#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

namespace {

using Index = int64_t;

// A tile of the result fills three quarters of the registers.
#ifdef __AVX512F__
using Vector = __m512;
#define VECTOR(op) _mm512_##op##_ps
constexpr int COLUMNS = 64;
#else
using Vector = __m256;
#define VECTOR(op) _mm256_##op##_ps
constexpr int COLUMNS = 16;
#endif
constexpr int ROWS = 6, LANES = sizeof(Vector) / sizeof(float), UNIT = 16;
// A packed block of the right operand stays in the L2 cache.
constexpr Index DEPTH = 128, WIDTH = 384;
// A transposed left operand is copied in bands of so many rows, once it outgrows the L1 cache.
constexpr Index BAND = 48, L1_FLOATS = 8192;

struct Matrix {
  float* data;
  Index down, across;
  Matrix from(Index row, Index column) const {
    return {data + row * down + column * across, down, across};
  }
};

Index smaller(Index a, Index b) { return a < b ? a : b; }

Index clamped(Index x, Index low, Index high) { return x < low ? low : smaller(x, high); }

// Where this thread's share of `total` starts, or with `next` where it ends.
Index share(Index total, int next) {
  return total * (omp_get_thread_num() + next) / omp_get_num_threads();
}

// The length of the fewest equal blocks of at most `most`, rounded up to a multiple of `unit`.
Index block_length(Index total, Index most, Index unit) {
  Index blocks = (total + most - 1) / most;
  return (total + blocks * unit - 1) / (blocks * unit) * unit;
}

// Four rows of eight columns, from a matrix whose columns are dense.
void pack_transposed(Matrix b, float* to) {
  __m256 x[4];
  for (int j = 0; j < 4; j++) x[j] = _mm256_loadu2_m128(b.from(0, j + 4).data, b.from(0, j).data);
  __m256 low = _mm256_unpacklo_ps(x[0], x[1]), low2 = _mm256_unpacklo_ps(x[2], x[3]);
  __m256 high = _mm256_unpackhi_ps(x[0], x[1]), high2 = _mm256_unpackhi_ps(x[2], x[3]);
  _mm256_store_ps(to, _mm256_shuffle_ps(low, low2, 0x44));
  _mm256_store_ps(to + COLUMNS, _mm256_shuffle_ps(low, low2, 0xEE));
  _mm256_store_ps(to + 2 * COLUMNS, _mm256_shuffle_ps(high, high2, 0x44));
  _mm256_store_ps(to + 3 * COLUMNS, _mm256_shuffle_ps(high, high2, 0xEE));
}

// Lays a block out as dense panels of [depth, COLUMNS]. The last may be only partly filled.
void pack(Matrix b, Index depth, Index width, float* panels) {
  auto place = [=](Index k, Index j) {
    return panels + (j / COLUMNS * depth + k) * COLUMNS + j % COLUMNS;
  };
  Index done = b.across == 1 ? depth : b.down == 1 ? depth / 4 * 4 : 0;
  if (b.across == 1) {
    for (Index k = 0; k < done; k++)
      for (Index j = 0; j < width; j += UNIT)
        memcpy(place(k, j), b.from(k, j).data, UNIT * sizeof(float));
  } else {
    for (Index j = 0; j < width; j += 8)
      for (Index k = 0; k < done; k += 4) pack_transposed(b.from(k, j), place(k, j));
  }
  for (Index k = done; k < depth; k++)
    for (Index j = 0; j < width; j++) *place(k, j) = *b.from(k, j).data;
}

template <int rows, int columns>
void multiply_tile(Matrix a, const float* b, Matrix c, Index depth, bool add) {
  constexpr int vectors = columns / LANES;
  Vector sums[rows][vectors], parts[vectors];
#pragma GCC unroll 24
  for (int x = 0; x < rows * vectors; x++) {
    int i = x / vectors, j = x % vectors;
    sums[i][j] = VECTOR(setzero)();
    if (j * LANES % UNIT == 0) _mm_prefetch(c.data + i * c.down + j * LANES, _MM_HINT_T0);
  }
  const float* column = a.data;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; k++, b += COLUMNS, column += a.across) {
#pragma GCC unroll 4
    for (int j = 0; j < vectors; j++) parts[j] = VECTOR(load)(b + j * LANES);
#pragma GCC unroll 24
    for (int x = 0; x < rows * vectors; x++) {
      int i = x / vectors, j = x % vectors;
      sums[i][j] = VECTOR(fmadd)(VECTOR(set1)(column[i * a.down]), parts[j], sums[i][j]);
    }
  }
#pragma GCC unroll 24
  for (int x = 0; x < rows * vectors; x++) {
    int i = x / vectors, j = x % vectors;
    float* to = c.data + i * c.down + j * LANES;
    VECTOR(storeu)(to, add ? sums[i][j] + VECTOR(loadu)(to) : sums[i][j]);
  }
}

// Whole tiles, and then a narrower one for the columns that are left.
template <int rows, int columns = COLUMNS>
void multiply_strip(Matrix a, const float* b, Matrix c, Index depth, Index width, bool add) {
  Index j = 0;
  for (; j + columns <= width; j += columns)
    multiply_tile<rows, columns>(a, b + j * depth, c.from(0, j), depth, add);
  if constexpr (columns > UNIT)
    if (j < width)
      multiply_strip<rows, columns - UNIT>(a, b + j * depth, c.from(0, j), depth, width - j, add);
}

constexpr decltype(&multiply_strip<1>) STRIPS[ROWS] = {multiply_strip<1>, multiply_strip<2>,
                                                       multiply_strip<3>, multiply_strip<4>,
                                                       multiply_strip<5>, multiply_strip<6>};

void multiply_block(Matrix a, const float* b, Matrix c, Index m, Index depth, Index width,
                    bool add) {
  alignas(64) static thread_local float copy[DEPTH * BAND];
  for (Index top = 0; top < m; top += BAND) {
    Index rows = smaller(BAND, m - top);
    Matrix band = a.from(top, 0);
    if (a.down == 1 && rows % 8 == 0 && a.across * depth >= L1_FLOATS) {
      for (Index k = 0; k < depth; k++)
        for (Index i = 0; i < rows; i += 8)
          _mm256_store_ps(copy + k * BAND + i, _mm256_loadu_ps(band.data + k * a.across + i));
      band = {copy, 1, BAND};
    }
    for (Index i = 0; i < rows; i += ROWS) {
      auto strip = STRIPS[smaller(ROWS, rows - i) - 1];
      strip(band.from(i, 0), b, c.from(top + i, 0), depth, width, add);
    }
  }
}

void multiply(Matrix a, Matrix b, Matrix c, Index m, Index n, Index k) {
  alignas(64) static thread_local float panels[DEPTH * WIDTH];
  if (!m || !n) return;
  Index most_depth = block_length(k, DEPTH, 8), most_width = block_length(n, WIDTH, COLUMNS);
  for (Index j = 0; j < n; j += most_width) {
    for (Index p = 0; p < k; p += most_depth) {
      Index width = smaller(most_width, n - j), depth = smaller(most_depth, k - p);
      pack(b.from(p, j), depth, width, panels);
      multiply_block(a.from(0, p), panels, c.from(0, j), m, depth, width, p > 0);
    }
  }
}

}  // namespace

extern "C" {

// Fills the dense `result`. Each operand is an address and two strides.
void fntrainer_matmul(float* result, Matrix a, Matrix b, Index m, Index n, Index k, Index threads) {
  Matrix c{result, n, 1};
#pragma omp parallel num_threads(threads)
  {
    // Each thread reads the whole of one operand, so the larger is split.
    Index total = n > m ? n : m, unit = n > m ? UNIT : 8, units = (total + unit - 1) / unit;
    Index start = share(units, 0) * unit, end = smaller(share(units, 1) * unit, total);
    if (n > m) multiply(a, b.from(0, start), c.from(0, start), m, end - start, k);
    else multiply(a.from(start, 0), b, c.from(start, 0), end - start, n, k);
  }
}

// The next two take groups of consecutive rows, which stop at `ends`. However uneven the groups
// are, each thread takes an equal share of all their rows.

// Multiplies each group of `a` by its own matrix, `step` after the last, and zeroes the other rows.
void fntrainer_grouped_product(float* result, Matrix a, Matrix b, const int32_t* ends, Index groups,
                               Index m, Index n, Index k, Index step, Index threads) {
  Matrix c{result, n, 1};
  Index used = ends[groups - 1];
#pragma omp parallel num_threads(threads)
  {
    for (Index g = 0, start = 0; g < groups; start = ends[g++]) {
      Index top = clamped(share(used, 0), start, ends[g]);
      Index bottom = clamped(share(used, 1), start, ends[g]);
      Matrix own{b.data + g * step, b.down, b.across};
      multiply(a.from(top, 0), own, c.from(top, 0), bottom - top, n, k);
    }
    Index top = used + share(m - used, 0), bottom = used + share(m - used, 1);
    memset(c.from(top, 0).data, 0, (bottom - top) * n * sizeof(float));
  }
}

// Stacks the [m, n] products of each group of the columns of `a` and of the rows of `b`.
void fntrainer_grouped_outer(float* result, Matrix a, Matrix b, const int32_t* ends, Index groups,
                             Index m, Index n, Index threads) {
#pragma omp parallel num_threads(threads)
  for (Index g = 0, start = 0; g < groups; start = ends[g++]) {
    Matrix c{result + g * m * n, n, 1};
    Index k = ends[g] - start;
    if (k == 0) {
      memset(c.from(share(m, 0), 0).data, 0, (share(m, 1) - share(m, 0)) * n * sizeof(float));
      continue;
    }
    // Threads that share a group divide its result, so that no sum is split.
    Index top = clamped(share(ends[groups - 1], 0) - start, 0, k) * m / k;
    Index bottom = clamped(share(ends[groups - 1], 1) - start, 0, k) * m / k;
    multiply(a.from(top, start), b.from(start, 0), c.from(top, 0), bottom - top, n, k);
  }
}

// fntrainer_matmul for Inductor's C++ wrapper. Tensors are read through torch's stable C interface.
int32_t aoti_torch_get_data_ptr(void* tensor, void** data);
int32_t aoti_torch_get_sizes(void* tensor, Index** sizes);
int32_t aoti_torch_get_strides(void* tensor, Index** strides);

int32_t aoti_torch_fntrainer_matmul_out(void* out, void* left, void* right, Index threads) {
  void *tensors[] = {out, left, right}, *data[3];
  Index *sizes[3], *strides[3];
  for (int i = 0; i < 3; i++) {
    if (aoti_torch_get_data_ptr(tensors[i], &data[i]) ||
        aoti_torch_get_sizes(tensors[i], &sizes[i]) ||
        aoti_torch_get_strides(tensors[i], &strides[i]))
      return 1;
  }
  auto matrix = [&](int i) { return Matrix{(float*)data[i], strides[i][0], strides[i][1]}; };
  fntrainer_matmul((float*)data[0], matrix(1), matrix(2), sizes[0][0], sizes[0][1], sizes[1][1],
                   threads);
  return 0;
}
}
