"""Functions of each element, copies, and the strided kernel that other families copy with."""
