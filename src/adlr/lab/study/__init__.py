"""Many runs: which to make, where to make them, and the folder that keeps them."""
