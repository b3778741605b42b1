// Chooses kernels for the processor at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// The kernel sets that this processor can run, fastest first.
std::vector<const Kernels*> runnable_kernels();
const Kernels& find_kernels(const std::string& name);
// Returns `kernels` if they hold matmul inputs as float32. Otherwise returns the variant for the
// same instruction set that does.
const Kernels& with_float32_inputs(const Kernels& kernels);

}  // namespace kvrelay
