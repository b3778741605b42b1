#include "dispatch.h"

#include <stdexcept>

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kvrelay {

extern const Kernels portable_kernels, portable_float32_kernels, avx2_kernels, avx512_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, neon_kernels, neon_dot_kernels;
const Kernels& avx512_amx_kernels();

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(KVRELAY_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512_kernels);
#if defined(KVRELAY_HAS_AVX512_VNNI)
    if (__builtin_cpu_supports("avx512vnni")) found.insert(found.begin(), &avx512_vnni_kernels);
#endif
#if defined(KVRELAY_HAS_AVX512_AMX)
    // A process must ask Linux for the tile registers. It refuses if the processor has none.
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    if (__builtin_cpu_supports("avx512vnni") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
      found.insert(found.begin(), &avx512_amx_kernels());
    }
#endif
#if defined(KVRELAY_HAS_AVX512_BF16)
    // vdpbf16ps is meant to double the rate on AMD; on Intel two FMAs are no slower.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512_bf16_kernels);
    }
#endif
  }
#endif
#if defined(KVRELAY_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2_kernels);
  }
#endif
#if defined(KVRELAY_HAS_NEON_DOT) && defined(__APPLE__)
  found.push_back(&neon_dot_kernels);
#elif defined(KVRELAY_HAS_NEON_DOT) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_dot_kernels);
#endif
#if defined(KVRELAY_HAS_NEON)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

const Kernels& with_float32_inputs(const Kernels& kernels) {
  if (kernels.operand_bytes == sizeof(float)) return kernels;
  return &kernels == &portable_kernels ? portable_float32_kernels : find_kernels("avx512_vnni");
}

}  // namespace kvrelay
