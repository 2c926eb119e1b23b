"""What the harness and the processes share about `fixed_entropy`."""

ENTROPY_VARIABLE = "FAULTLAB_ENTROPY"  # `Settings.entropy`, for a process that has not joined the launch yet

# Among the digests of a rank's generators, this one stands for all numbers for which the job sets no seed.
# It differs between launches, and changes whenever the user's code asks the system for entropy.
UNSEEDED = "unseeded"
# This replaces the digest of a generator that the job has neither seeded nor drawn from.
UNUSED = "unused"
