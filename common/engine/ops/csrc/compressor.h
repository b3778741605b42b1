// Makes the compressed copy of a weight; see CompressedView.
#pragma once

#include <vector>

#include "kernels.h"

namespace kvrelay {

// How many words of `room` `compress` needs for this weight, rounded up to whole cache lines.
size_t compressed_words(WeightView weight);
// Squares that cannot be compressed go to `whole`, which must outlive the view. The view is empty
// if the weight is not worth compressing.
CompressedView compress(WeightView weight, uint32_t* room, std::vector<uint32_t>& whole);

}  // namespace kvrelay
