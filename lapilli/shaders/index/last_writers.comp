// Of the writes that go to one place, keeps the last, whatever order the invocations run in.
// `table` is a hash table of 1 + the number of a write, which starts as zeros and is at most half
// full. The first dispatch enters each write, and the second, which has `kept`, looks each up.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, count, slot_bits, places_offset, table_offset, kept_offset;
} push;

#include "include/elements.glsl"
INPUT(0, places)
INOUT(1, table)
OUTPUT(2, kept)

const uint NOWHERE = 0x80000000u;

void main() {
    if (INVOCATION >= push.count) return;
    uint place = places_bits(INVOCATION), mine = INVOCATION + 1u, holder = 0u;
    uint slot = place * 0x9E3779B1u;
    slot = (slot ^ slot >> 15) * 0x85EBCA6Bu >> 32u - push.slot_bits;
    while (place != NOWHERE) {
        holder = kept_present ? table_bits(slot) : atomicCompSwap(table_words[push.table_offset + slot], 0u, mine);
        if (holder == 0u || places_bits(holder - 1u) == place) break;
        slot = slot + 1u & (1u << push.slot_bits) - 1u;
    }
    if (kept_present) kept_put(INVOCATION, holder == mine ? place : NOWHERE);
    else if (holder != 0u) atomicMax(table_words[push.table_offset + slot], mine);
}
