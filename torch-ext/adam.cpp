// The binding of the CPU AdamW step.
