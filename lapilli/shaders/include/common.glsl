// Every kernel includes this first.
//
// Specialization constants 0 to 7 describe the bindings of the same number (elements.glsl), 8 is
// the workgroup's size, and a kernel's own start at 9. Every push block starts with first_group
// and has a <name>_offset for each binding.
#extension GL_EXT_control_flow_attributes : require
#ifdef SUBGROUP_ARITHMETIC
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif
#ifdef SUBGROUP_SHUFFLE
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#ifdef STORAGE16
#extension GL_EXT_shader_16bit_storage : require
#endif
#ifdef WIDE_ACCESS
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif
#ifdef ADDRESSES
#extension GL_EXT_buffer_reference : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
// The binding puts each buffer's address here, so no record of a dispatch holds one.
#define ADDRESS_FIELDS layout(offset = 128) uint64_t addresses[8];
#else
#define ADDRESS_FIELDS
#endif

layout(local_size_x_id = 8) in;
layout(constant_id = 8) const uint GROUP_SIZE = 64;

// The engine lays a kernel's workgroups over as many axes and dispatches as the device needs.
// GROUP is a workgroup's number among them all, and LANE an invocation's within its workgroup.
#define GROUP (push.first_group + gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)
#define LANE gl_LocalInvocationID.x
#define INVOCATION (GROUP * GROUP_SIZE + LANE)
#define UNROLL [[unroll]]

// Compilers may assume that no float is NaN or infinite, so these go by bit patterns.
#define NAN uintBitsToFloat(0x7FC00000u)
#define INFINITY uintBitsToFloat(0x7F800000u)
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
const float LOWEST = -3.4028234e38;

// `PRECISE vec4 r = pin(a + b)` rounds r as written: nothing is fused into it, or reordered across it.
// MoltenVK turns `precise` into calls that are not optimised, so there the value passes through an
// integer operation instead, with a zero that the compiler cannot know.
#ifdef PINNED
#define PRECISE
vec4 pin(vec4 v) { return uintBitsToFloat(floatBitsToUint(v) | gl_WorkGroupID.z); }
#else
#define PRECISE precise
#define pin(v) (v)
#endif

uvec4 magnitude_bits(vec4 v) { return floatBitsToUint(v) & 0x7FFFFFFFu; }
bvec4 is_nan(vec4 v) { return greaterThan(magnitude_bits(v), uvec4(0x7F800000u)); }
bvec4 is_infinite(vec4 v) { return equal(magnitude_bits(v), uvec4(0x7F800000u)); }
bvec4 is_minus_infinity(vec4 v) { return equal(floatBitsToUint(v), uvec4(0xFF800000u)); }
bool is_nan(float v) { return (floatBitsToUint(v) & 0x7FFFFFFFu) > 0x7F800000u; }
bvec4 either(bvec4 a, bvec4 b) { return mix(a, bvec4(true), b); }
bvec4 both(bvec4 a, bvec4 b) { return mix(bvec4(false), a, b); }

// Returns an integer that orders as the float does, with both zeros alike and every NaN on top.
int rank_of(float v) {
    int magnitude = floatBitsToInt(v) & 0x7FFFFFFF;
    return is_nan(v) ? 0x7FFFFFFF : floatBitsToInt(v) < 0 ? -magnitude : magnitude;
}

uint ceil_div(uint a, uint b) { return a / b + uint(a % b != 0u); }
// Returns how many of `length` elements remain from `index` on, or 0 past the end.
uint left(uint length, uint index) { return length - min(index, length); }
// Returns a mask of a vec4's first n components.
bvec4 first(uint n) { return lessThan(uvec4(0, 1, 2, 3), uvec4(n)); }
float total(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
