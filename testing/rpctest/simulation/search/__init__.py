"""Many runs of one test: trying seeds, then shrinking and explaining a failure."""
