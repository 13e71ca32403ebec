// Copies words between a staging buffer and device memory, for a binding that has no transfer
// commands of its own. A workgroup moves 1,024 words.
#version 450

layout(local_size_x = 128) in;
layout(push_constant) uniform Push { uint source_start, target_start, words; } push;
layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) writeonly buffer Target { uint target[]; };

void main() {
    for (uint pass = 0; pass < 8; pass++) {
        uint word = gl_WorkGroupID.x * 1024u + pass * 128u + gl_LocalInvocationID.x;
        if (word < push.words) target[push.target_start + word] = source[push.source_start + word];
    }
}
