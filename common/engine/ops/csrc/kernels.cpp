// Compiled once for each instruction set, with KVRELAY_ISA naming it.
#include "attention.h"
#include "compressed.h"
#include "quantized_matmul.h"
#include "quantized_row.h"
#include "recurrent.h"

#define JOIN(a, b) a##b
#define TABLE(isa) JOIN(isa, _kernels)
#define QUOTE(text) #text
#define NAME(isa) QUOTE(isa)

namespace kvrelay {

extern const Kernels TABLE(KVRELAY_ISA);
const Kernels TABLE(KVRELAY_ISA) = {
    NAME(KVRELAY_ISA), kTileRows, kTileRows, kCompressedRows, sizeof(Element), embed, norm,
    norm_in_place, norm_head, copy_row, to_operand, to_rows, add_scaled, linear, linear_compressed<>,
    embed_quantized, input_bytes, prepare_inputs, linear_quantized<multiply_panels>,
    linear_quantized_row, rope_and_store, attend, attend_segment, merge_segments, max_logit,
    exp_logits, combine, rotate_heads, convolve, recurrence_gates, recur, activate_row,
};

}  // namespace kvrelay
