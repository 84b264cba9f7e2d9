package qemu

const consoleArgs = "console=ttyAMA0"

// emulatedClockArgs is empty, because the architected timer states its own rate.
func emulatedClockArgs() string { return "" }
