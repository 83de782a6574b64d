"""Plans: what a launcher does, recorded once and then run from C++.

A launcher is a pure function of its arguments. Run on `Shadow` tensors, whose sizes and addresses are `Symbol`s, it
leaves integer arithmetic, guards, allocations and launches on a `Tape`. `csrc/runtime` runs that for later arguments
on which the guards hold. A launcher that does anything else is *refused*, and is simply called each time.
"""
