// Asks the runtime what the device can do.
