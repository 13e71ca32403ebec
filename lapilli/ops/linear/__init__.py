"""Matrix products, and the GEMM that convolutions use too."""
