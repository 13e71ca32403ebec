"""`lapilli profile`: what each line of a script costs, and the traps that it falls into."""
