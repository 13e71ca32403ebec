// Writes the index of each true element of a mask at its running count. An invocation takes one
// element, and one entry of y: those that no element fills get the mask's size, a bad index.
// With BROADCASTS, a lone true element fills them all.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, size, wanted, counts_offset, y_offset, fault_offset, fault_code;
} push;
layout(constant_id = 13) const bool BROADCASTS = false;

#include "include/elements.glsl"
INPUT(0, counts)  // of the true elements up to and with each
OUTPUT(1, y)
INOUT(2, fault)
#include "index/faults.glsl"

uint first_true() {
    uint low = 0u, high = push.size - 1u;
    while (low < high) {
        uint middle = low + (high - low) / 2u;
        if (counts_bits(middle) > 0u) high = middle;
        else low = middle + 1u;
    }
    return low;
}

void main() {
    uint i = INVOCATION, found = counts_bits(push.size - 1u);
    if (BROADCASTS && found == 1u) {
        if (i < push.wanted) y_put(i, first_true());
        return;
    }
    if (i == 0u && found != push.wanted) report_index(int(found), push.wanted);
    if (i >= found && i < push.wanted) y_put(i, push.size);
    if (i >= push.size) return;
    uint before = i > 0u ? counts_bits(i - 1u) : 0u;
    if (counts_bits(i) > before && before < push.wanted) y_put(before, i);
}
