// A place is where an entry starts in the indexed matrix, counted in elements from its offset.
// The kernel has push.entries and push.entry_step for the axis, and reports to `fault`.
#include "index/faults.glsl"

layout(constant_id = 15) const bool WRAPS = true;  // whether a negative index counts from the end
const uint NOWHERE = 0x80000000u;

uint entry_of(int index) { return uint(index) + (WRAPS && index < 0 ? push.entries : 0u); }

uint place_of(int index) {
    if (entry_of(index) < push.entries) return entry_of(index) * push.entry_step;
    report_index(index, push.entries);
    return NOWHERE;
}
