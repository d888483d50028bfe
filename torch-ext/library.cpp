// Binding: library.
