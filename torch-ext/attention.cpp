// Binding: attention.
