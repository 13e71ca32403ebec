// Reads of float32 through a binding's address, for lavapipe. The workgroup is exactly one subgroup.
//
// Inside a loop that driver checks each element of each lane against its binding's range. At an
// address that is the same in all lanes it checks nothing: one element is one broadcast, and LLVM
// joins neighbours that are dealt out to the lanes into one vector load.
//
// So an address must always be valid, even where no lane is active, since lavapipe runs a short
// branch regardless and a `for` loop once more. Clamp indices, and loop with `do`.
//
// The kernel defines ADDRESSES, ends its push block with ADDRESS_FIELDS, and writes through its
// bindings as any other does.
layout(buffer_reference, buffer_reference_align = 4) readonly buffer Floats { float at[]; };

// Read before any loop, which would hide from LLVM that it is a constant.
uint lane = gl_SubgroupInvocationID;

#define ADDRESS(SLOT, NAME, index) (push.addresses[SLOT] + 4ul * uint64_t(push.NAME##_offset + (index)))

Floats floats(uint64_t address, uint further) { return Floats(address + 4ul * uint64_t(further)); }

// Element `from + lane`.
float dealt(Floats source, uint from) {
    float own = source.at[from];
    UNROLL for (uint l = 1; l < GROUP_SIZE; l++) own = mix(own, source.at[from + l], lane == l);
    return own;
}
