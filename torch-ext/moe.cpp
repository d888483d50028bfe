// Binding: moe.
