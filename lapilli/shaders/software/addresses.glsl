// Reads of 32-bit words through a binding's address, for lavapipe. The workgroup is exactly one subgroup.
//
// Inside a loop that driver checks each element of each lane against its binding's range. At an
// address that is the same in all lanes it checks nothing: one element is one broadcast, and LLVM
// joins neighbours that are dealt out to the lanes into one vector load.
//
// So an address must always be valid, even where no lane is active, since lavapipe runs a short
// branch regardless and a `for` loop once more. Clamp indices, or loop with `do`.
//
// The kernel defines ADDRESSES, ends its push block with ADDRESS_FIELDS, and writes through its
// bindings as any other does.
layout(buffer_reference, buffer_reference_align = 4) readonly buffer Words { uint at[]; };

// Read before any loop, which would hide from LLVM that it is a constant.
uint lane = gl_SubgroupInvocationID;

#define ADDRESS(SLOT, NAME, index) \
    (push.addresses[SLOT] + (NAME##_narrow ? 2ul : 4ul) * uint64_t(push.NAME##_offset + (index)))

Words words(uint64_t address, uint further) { return Words(address + 4ul * uint64_t(further)); }
uint word_at(Words source, uint index) { return source.at[index]; }
float float_at(Words source, uint index) { return uintBitsToFloat(word_at(source, index)); }

// Word `from + lane`.
uint dealt_word(Words source, uint from) {
    uint own = word_at(source, from);
    UNROLL for (uint l = 1; l < GROUP_SIZE; l++) own = mix(own, word_at(source, from + l), lane == l);
    return own;
}

float dealt(Words source, uint from) { return uintBitsToFloat(dealt_word(source, from)); }

vec4 dealt4(Words source) {
    return vec4(dealt(source, 0u), dealt(source, GROUP_SIZE), dealt(source, 2u * GROUP_SIZE), dealt(source, 3u * GROUP_SIZE));
}
