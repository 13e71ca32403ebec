// Reports the first bad index to the host, which raises it when the result is read. For another
// kind of fault, the op's `fault` says what the two numbers mean.
// The kernel binds INOUT(_, fault) to the builder's fault() and has push.fault_code.
void report_index(int index, uint length) {
    uint at = push.fault_offset;
    if (atomicCompSwap(fault_words[at], 0u, push.fault_code) == 0u) {
        fault_words[at + 1u] = uint(index);
        fault_words[at + 2u] = length;
    }
}
