"""Every number that decides a verdict. docs/reference/tolerances.md lists them.

A script carries this file, so it imports nothing.
"""

# The compiled run may be this many times as far from the reference as eager is.
MULTIPLIER = 3.0
# A large output in half precision gets less: Inductor rounds less often than eager does there, and
# with many elements one run measures eager's noise well.
LARGE_HALF_MULTIPLIER = 2.0
LARGE_TENSOR = 1000
# A kernel's result counts as large sooner, because its rounding errors are nearly independent.
# So many elements also suffice to tell that a cast was left out.
LARGE_KERNEL_RESULT = 64
# A single element gets this much more room than the RMSE, since a maximum varies more than a mean.
WORST_ELEMENT_FACTOR = 8 / 3
# The relative error that float32 is allowed even where eager has none.
FLOAT32_FLOOR = 1e-5
# The true value counts as zero if its RMS is this far below the noise.
ZERO_BESIDE_NOISE = 1e-3

# Masks are filled with -1e4 or beyond, and beside such values any error in the other elements looks
# small. So elements from this magnitude up are measured apart, if the gap to the others is as wide
# as this.
FILL_MAGNITUDE = 8192.0
FILL_GAP = 100.0
# Rounding takes no more than these shares of the elements across a cut to infinity, or to another
# integer.
MOST_CROSSINGS = 0.05
MOST_FLIPS = 0.5

# A value that uses more than this share of its limit gets further samples of noise, up to so many.
CLOSE_MARGIN = 0.8
MOST_SAMPLES = 8
# How many rounding steps of float32 a long sum or a fast approximation may lose.
MOST_STEPS = 16

# An error beyond this share of the RMS is more than rounding gives a well-conditioned model.
MOST_NOISE_IN_FLOAT32 = 0.01
MOST_NOISE_IN_HALF = 0.1
# The share of Inductor's generated kernels that must be checked where end to end sees little.
LEAST_COVERAGE = 0.9

# Two evaluations in float64 agree if their RMSE is within this share of the RMS. That is a few
# rounding steps of float32, in which Inductor folds some constants.
AGREEMENT = 1e-6
# Beyond that, a rewrite's error must be this many times what rounding gives.
REWRITE_MULTIPLIER = 10.0
# Two evaluations of a graph hold the same value if they are this close, even if one is in float32.
SAME_VALUE = 1e-4
