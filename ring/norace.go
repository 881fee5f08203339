//go:build !race

package ring

func raceRelease(uintptr) {}
func raceAcquire(uintptr) {}
