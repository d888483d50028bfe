"""Other projects' kernels. Each is optional, and is imported only when a row needs it."""
