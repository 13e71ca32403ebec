// A pair is a token with one of its chosen experts, and has the number token * top_k + slot.
// The kernel binds `indices`, and pushes top_k, num_experts and the strides of `indices`.

uint index_of(uint pair) {
    return indices_bits(pair / push.top_k * push.indices_row + pair % push.top_k * push.indices_step);
}

// An index out of range reads expert 0. The kernel that stores the op's result reports it.
uint expert_of(uint pair) {
    uint index = index_of(pair);
    return index < push.num_experts ? index : 0u;
}
