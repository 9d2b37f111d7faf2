//! Seeded orders: NumPy's and torch's draws, and keyed permutations.
