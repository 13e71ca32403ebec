// One sequence's row of `slots`, which ops/recurrent/slots.py describes. The kernel declares the
// binding, and its push block has rows, places (the padded length), slots_sequence and slots_step.

struct Slot {
    uint source, target;  // rows of the states
    bool has_source, has_target;
    uint padding;  // the places before the sequence's first token
};

Slot slot_of(uint sequence) {
    uint at = sequence * push.slots_sequence;
    uint source = slots_bits(at), target = slots_bits(at + push.slots_step);
    uint tokens = uint(clamp(slots_int(at + 2u * push.slots_step), 0, int(push.places)));
    return Slot(source, target, source < push.rows, target < push.rows, push.places - tokens);
}
