// Vector loads and stores of booleans, such as dropout's masks, for the code that Inductor writes.
// ATen's own go element by element, with a branch on each. The results are the same.

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
namespace at::vec {
inline namespace CPU_CAPABILITY {

using MaskWords = int32_t __attribute__((vector_size(sizeof(Vectorized<float>))));
using MaskBytes = int8_t __attribute__((vector_size(Vectorized<float>::size())));

template <>
inline void VecMask<float, 1>::store(bool* to, int count) {
  MaskWords words;
  mask_.store(&words);
  MaskBytes bytes = __builtin_convertvector((words < 0) & 1, MaskBytes);
  std::memcpy(to, &bytes, count);
}

template <>
template <>
inline VecMask<float, 1> VecMask<float, 1>::from(const bool* given) {
#ifdef CPU_CAPABILITY_AVX512
  auto words = (MaskWords)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)given));
#else
  auto words = (MaskWords)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)given));
#endif
  words = words != 0;
  return Vectorized<float>::loadu(&words);
}

}  // namespace CPU_CAPABILITY
}  // namespace at::vec
#endif
