//go:build race

package soak

// raceMemoryFactor is the race detector's resident memory per byte of program memory.
const raceMemoryFactor = 10
