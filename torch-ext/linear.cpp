// Binding: linear.
