// Adds the places that one axis's indices name to those of the axes before it.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, count, entries, entry_step;
    uint indices_offset, indices_step, places_offset, fault_offset, fault_code;
} push;
layout(constant_id = 9) const bool FIRST = true;

#include "include/elements.glsl"
INPUT(0, indices)
INOUT(1, places)
INOUT(2, fault)
#include "index/places.glsl"

void main() {
    if (INVOCATION >= push.count) return;
    uint before = FIRST ? 0u : places_bits(INVOCATION);
    uint own = place_of(indices_int(INVOCATION * push.indices_step));
    places_put(INVOCATION, before == NOWHERE || own == NOWHERE ? NOWHERE : before + own);
}
