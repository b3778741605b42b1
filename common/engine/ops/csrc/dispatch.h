// Chooses kernels for the processor at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// Those that this processor can run, fastest first.
std::vector<const Kernels*> runnable_kernels();
const Kernels& find_kernels(const std::string& name);
// These, or their nearest kin whose inputs are not bf16 pairs.
const Kernels& with_float32_inputs(const Kernels& kernels);

}  // namespace kvrelay
