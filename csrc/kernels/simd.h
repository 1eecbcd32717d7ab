// One loop body, compiled for each instruction set and chosen at run time.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__GNUC__)
#define TFS_INLINE inline __attribute__((always_inline))
#define TFS_INLINE_LAMBDA __attribute__((always_inline))
#else
#define TFS_INLINE __forceinline
#define TFS_INLINE_LAMBDA
#endif

// Marks a short loop of fixed length. GCC would unroll it first, and then fail to vectorise it.
#if defined(__GNUC__) && !defined(__clang__)
#define TFS_VECTOR_LOOP _Pragma("GCC unroll 1")
#else
#define TFS_VECTOR_LOOP
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define TFS_X86_DISPATCH 1
#endif

namespace tfs {

// A hint that array[index] is needed soon. The index may lie outside the array.
template <class T>
TFS_INLINE void prefetch([[maybe_unused]] const T* array, [[maybe_unused]] uint64_t index) {
#if defined(__GNUC__)
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + index * sizeof(T)));
#endif
}

// The same into the second cache level, which can wait for more lines at once than the first.
TFS_INLINE void prefetch_far([[maybe_unused]] const uint8_t* bytes, [[maybe_unused]] uint64_t at) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(bytes) + at), 0, 2);
#endif
}

enum class SimdLevel { kBaseline, kAvx2, kAvx512 };

inline SimdLevel best_simd_level() {
#ifdef TFS_X86_DISPATCH
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return SimdLevel::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return SimdLevel::kAvx2;
#endif
  return SimdLevel::kBaseline;
}

inline std::atomic<SimdLevel> active_simd_level{best_simd_level()};

#ifdef TFS_X86_DISPATCH
template <auto Body, class... Arguments>
__attribute__((target("avx2"))) auto run_avx2(Arguments... arguments) {
  return Body(arguments...);
}

template <auto Body, class... Arguments>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl"))) auto run_avx512(
    Arguments... arguments) {
  return Body(arguments...);
}
#endif

// `Body` must be TFS_INLINE, or all levels would share its baseline build.
template <auto Body, class... Arguments>
auto run_simd(Arguments... arguments) {
#ifdef TFS_X86_DISPATCH
  const SimdLevel level = active_simd_level.load(std::memory_order_relaxed);
  if (level == SimdLevel::kAvx512) return run_avx512<Body>(arguments...);
  if (level == SimdLevel::kAvx2) return run_avx2<Body>(arguments...);
#endif
  return Body(arguments...);
}

}  // namespace tfs
