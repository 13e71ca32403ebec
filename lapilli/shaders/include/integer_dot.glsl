// Dot products of signed bytes that are packed four to a word.
#extension GL_EXT_spirv_intrinsics : require

// This is OpSDot on packed words, which GLSL itself has only from glslang 15.2 on.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int dot4(uint a, uint b, spirv_literal int packing);

// Returns `sum` plus the dot product of 16 bytes with 16 others.
int add_dot16(int sum, uvec4 u, uvec4 v) {
    return dot4(u.w, v.w, 0) + (dot4(u.z, v.z, 0) + (dot4(u.y, v.y, 0) + (dot4(u.x, v.x, 0) + sum)));
}
