// The streaming linear kernel.
