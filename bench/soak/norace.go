//go:build !race

package soak

const raceMemoryFactor = 1
